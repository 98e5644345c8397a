"""`torch_npu_run` and the `etcd-v3` rendezvous, built on torch elastic."""

from collections.abc import Callable
from typing import Any


def _etcd_v3_handler() -> Callable[[Any], Any]:
    """The entry point. Every torchrun loads it, so etcd's client is imported only when chosen."""

    def create(parameters: Any) -> Any:
        from torch_npu_launcher.etcd._torchrun import TorchrunHandler

        return TorchrunHandler(parameters)

    return create
