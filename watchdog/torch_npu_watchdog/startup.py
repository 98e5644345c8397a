"""Installs the hooks once torch has been imported. A .pth file loads it if the variable is set.

PyTorch's entry point is not enough. Huawei's torch_npu turns that off if it is imported first, and
replaces a function that the hooks wrap.
"""

import importlib.util
import sys
from typing import Any

from torch_npu_watchdog.rank import ending


class _TorchFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in ("torch", "torch_npu"):
            return None
        place = sys.meta_path.index(self)
        del sys.meta_path[place]
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(place, self)  # The caller may only be asking whether it is there.
        if spec is not None and spec.loader is not None:
            run = spec.loader.exec_module

            def run_and_install(module: Any) -> None:
                run(module)
                from torch_npu_watchdog.recorder import hooks

                hooks.install()

            spec.loader.exec_module = run_and_install
        return spec


sys.meta_path.insert(0, _TorchFinder())
ending.install()
