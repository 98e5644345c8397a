"""The `npu_backend` option, and what a graph is compiled to."""

import os

from torch_npu import _C
from torch_npu._driver import chosen
from torch_npu._errors import ErrCode, pta_error
from torch_npu._torch_private.inductor_config import Config, _ConfigEntry, config
from torch_npu._warnings import warn

_VARIABLE = "TORCHINDUCTOR_NPU_BACKEND"
_VENDOR_GENERATORS = {
    "ascendc": "Huawei's Ascend C code generator",
    "mlir": "Huawei's MLIR compiler",
    "dvm": "Huawei's DVM kernel library",
}

# `torch.compile` refuses an option that is not in this table.
config._config["npu_backend"] = _ConfigEntry(  # type: ignore[attr-defined]
    Config(default=""), "npu_backend"
)
config.npu_backend = ""  # type: ignore[attr-defined]


def generates_kernels() -> bool:
    """Whether C++ kernels may touch device memory. If not, a graph calls the device's operators."""
    is_strict = _C.is_strict() if _C.is_initialized() else _C.flag("TORCH_NPU_HOST_STRICT")
    return chosen().name != "cann" and not is_strict


def wanted_backend() -> tuple[str, str]:
    """The name, and the setting that gave it."""
    if option := str(config.npu_backend).strip():  # type: ignore[attr-defined]
        return option.lower(), f"The option npu_backend={option!r}"
    value = os.environ.get(_VARIABLE, "").strip()
    return value.lower() or "default", f"{_VARIABLE}={value!r}"


def check_backend() -> None:
    """Refuses a code generator that this package does not have."""
    name, setting = wanted_backend()
    if name in _VENDOR_GENERATORS:
        raise NotImplementedError(
            f"{setting} asks for {_VENDOR_GENERATORS[name]}, which this package does not have. "
            "Remove it, or set it to 'default'." + pta_error(ErrCode.NOT_SUPPORT)
        )
    if name == "triton":  # Upstream's other name for its default.
        warn(
            f"{setting} selects the default backend, which does not use Triton here.", stacklevel=1
        )
    elif name != "default":
        raise ValueError(
            f"{setting} is not valid. Remove it, or set it to 'default'." + pta_error(ErrCode.VALUE)
        )
