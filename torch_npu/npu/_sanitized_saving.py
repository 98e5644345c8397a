"""Shows the sanitizer that `torch.save` and pickling read a storage."""

import functools
from typing import Any

import torch


@functools.cache
def install() -> None:
    """Before the CPU's own tagger, which has priority 10."""
    torch.serialization.register_package(9, _check_read, lambda storage, location: None)


def _check_read(storage: Any) -> str | None:
    if storage.device.type == "cpu":
        # csrc/ops/common/pinned_checks.cpp takes this operator for a read.
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).resolve_neg()
    return None  # The CPU's tagger names the device.
