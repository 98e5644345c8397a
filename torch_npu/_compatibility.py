"""Checks, on import, that the extension can be loaded. Under another torch it would crash."""

import importlib.util
import pkgutil

import torch

import torch_npu
from torch_npu.version import __version__

if torch.__version__.partition("+")[0] != __version__:
    raise ImportError(
        f"torch-npu {__version__} was built for torch {__version__}, but torch "
        f"{torch.__version__} is installed. Run `pip install torch=={__version__}`, rebuild this "
        "package with `pip install --no-build-isolation .`, or remove it with "
        "`pip uninstall torch-npu`."
    )


def _finds_extension() -> bool:
    # The folder of type stubs is found too, but has no origin.
    spec = importlib.util.find_spec("torch_npu._C")
    return spec is not None and spec.origin is not None


if not _finds_extension():
    # Python was started in a checkout, whose sources hide the installed package.
    torch_npu.__path__[:] = pkgutil.extend_path(torch_npu.__path__, "torch_npu")
    if not _finds_extension():
        raise ImportError("torch_npu has not been built. Run `pip install .` in the checkout.")
