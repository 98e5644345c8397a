"""An `npu` device and an `hccl` backend for PyTorch. `import torch` loads this package."""


def _autoload() -> None:
    """The entry point for `import torch`, which has imported this module by the time it calls.

    It stands above the imports because it is also called in the middle of them, when a program
    imports this package before torch.
    """


# isort: off
from torch_npu import _compatibility  # noqa: E402, F401  (must run before the extension loads)
from torch_npu import _on_demand, _registration, distributed, health, multiprocessing, npu  # noqa: E402
from torch_npu._driver import driver_name  # noqa: E402
from torch_npu._formats import Format, get_npu_format, npu_format_cast, npu_format_cast_  # noqa: E402
from torch_npu.npu.memory import erase_stream  # noqa: E402
from torch_npu.version import __version__  # noqa: E402

__all__ = [
    "Format",
    "__version__",
    "distributed",
    "driver_name",
    "erase_stream",
    "get_npu_format",
    "multiprocessing",
    "npu",
    "npu_format_cast",
    "npu_format_cast_",
]

__getattr__ = _on_demand.attribute

health._install()
_registration.register()
_registration.transfer_if_asked()
