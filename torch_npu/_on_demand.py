"""Loads the fused operators and their DTensor strategies when they are first wanted.

Defining them takes longer than `import torch` may be held up.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

from torch_npu._absent import missing_attribute

_DTENSOR = "torch.distributed.tensor"
_STRATEGIES = "torch_npu.distributed.dtensor"


def install() -> None:
    # A namespace is a module, so Python asks this function before the namespace's own lookup.
    vars(torch.ops.npu)["__getattr__"] = _define_operators
    if _DTENSOR in sys.modules:
        importlib.import_module(_STRATEGIES)
    else:
        sys.meta_path.insert(0, _DTensorFinder())


def attribute(name: str) -> Any:
    """The names of `torch_npu` that it does not import."""
    if name in ("ops", "optim"):
        return importlib.import_module(f"torch_npu.{name}")
    if name.startswith("npu_"):
        importlib.import_module("torch_npu.ops")
        if hasattr(torch.ops.npu, name):
            return getattr(torch.ops.npu, name)
    raise missing_attribute("torch_npu", name)


def _define_operators(name: str) -> Any:
    if name.startswith(("npu_", "set_op_")) or (name.startswith("_") and not name.startswith("__")):
        importlib.import_module("torch_npu.ops")
    raise AttributeError(name)  # On to the namespace's lookup.


class _DTensorFinder:
    """Finds DTensor's package as the other finders do, with a loader that adds the strategies."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _DTENSOR:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _DTensorLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _DTensorLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        importlib.import_module(_STRATEGIES)
