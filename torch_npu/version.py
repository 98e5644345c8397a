"""The version, which is that of the torch this package was built against."""

import importlib.metadata

try:
    __version__ = importlib.metadata.version("torch-npu")
except importlib.metadata.PackageNotFoundError:
    raise ImportError("torch_npu is not installed. Run `pip install .` in the checkout.") from None
