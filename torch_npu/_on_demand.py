"""Loads the fused operators, their DTensor strategies and `torch.compile`'s parts when wanted.

Defining them takes longer than `import torch` may be held up.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

# A module of PyTorch's, and ours that is imported right after it.
_EXTENSIONS = {
    "torch.distributed.checkpoint.state_dict_saver": "torch_npu.distributed.hccl._async_save",
    "torch.distributed.tensor": "torch_npu.distributed.dtensor",
    "torch.distributed.tensor.experimental": "torch_npu.distributed.dtensor._context_parallel",
    "torch.nn.attention.flex_attention": "torch_npu.ops._attention.flex",
    "torch.nn.attention.varlen": "torch_npu.ops._attention.varlen",
    "torch._inductor.config": "torch_npu._inductor._options",
    "torch._dynamo": "torch_npu._inductor._dynamo",
    "torch._inductor.compile_fx": "torch_npu._inductor._backend",
}


def install() -> None:
    """Hooks into the lookup of `torch.ops.npu`, and into the import of PyTorch's parts."""
    # A namespace is a module, so Python asks this function before the namespace's own lookup.
    vars(torch.ops.npu)["__getattr__"] = _define_operators
    loaded = [ours for theirs, ours in _EXTENSIONS.items() if theirs in sys.modules]
    sys.meta_path.insert(0, _Finder())
    for name in loaded:
        importlib.import_module(name)


def attribute(name: str) -> Any:
    """The names of `torch_npu` that it does not import."""
    if name in ("ops", "optim", "profiler", "utils", "_inductor"):
        return importlib.import_module(f"torch_npu.{name}")
    if name == "matmul_checksum":
        return importlib.import_module("torch_npu.health.corruption._checksum").matmul_checksum
    if name.startswith("npu_"):
        importlib.import_module("torch_npu.ops")
        if hasattr(torch.ops.npu, name):
            return getattr(torch.ops.npu, name)
    raise AttributeError(f"module 'torch_npu' has no attribute {name!r}")


def _define_operators(name: str) -> Any:
    if name.startswith(("npu_", "set_op_")) or (name.startswith("_") and not name.startswith("__")):
        importlib.import_module("torch_npu.ops")
    raise AttributeError(name)  # On to the namespace's lookup.


class _Finder:
    """Finds those modules as the other finders do, with a loader that also imports ours."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _EXTENSIONS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        importlib.import_module(_EXTENSIONS[module.__spec__.name])
