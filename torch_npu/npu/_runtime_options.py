"""The options that Ascend scripts set. All but determinism are hints for a card's kernels."""

from collections.abc import Mapping

import torch

from torch_npu import _C
from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn

_ON_OFF = ("enable", "disable")
# What each option accepts. An empty tuple accepts anything.
_OPTIONS: dict[str, tuple[str, ...]] = {
    "ACL_AICORE_NUM": (),
    "ACL_DEBUG_DIR": (),
    "ACL_OPTYPELIST_FOR_IMPLMODE": (),
    "ACL_OP_COMPILER_CACHE_DIR": (),
    "ACL_OP_COMPILER_CACHE_MODE": (*_ON_OFF, "force"),
    "ACL_OP_DEBUG_LEVEL": ("0", "1", "2", "3", "4"),
    "ACL_OP_SELECT_IMPL_MODE": ("high_performance", "high_precision"),
    "ACL_PRECISION_MODE": (),
    "ALLOW_CONV_HF32": _ON_OFF,
    "ALLOW_INTERNAL_FORMAT": _ON_OFF,
    "ALLOW_MATMUL_HF32": _ON_OFF,
    "JITCOMPILE": _ON_OFF,
    "MM_BMM_ND_ENABLE": _ON_OFF,
    "NPU_FUZZY_COMPILE_BLACKLIST": (),
}
_values = {"ALLOW_CONV_HF32": "enable"}


def set_option(option: Mapping[str, object]) -> None:
    """Sets options such as ALLOW_MATMUL_HF32. An unknown name warns, and a bad value raises."""
    if not isinstance(option, Mapping):
        raise TypeError(f"Expected a dict, but got {option!r}." + pta_error(ErrCode.TYPE))
    checked = {}
    for given_name, given_value in option.items():
        name, value = str(given_name).strip().upper(), str(given_value).strip().lower()
        if name not in _OPTIONS:
            warn(f"The NPU option {given_name!r} is unknown, and has no effect.")
        elif _OPTIONS[name] and value not in _OPTIONS[name]:
            raise ValueError(
                f"{given_name}={given_value!r} is not valid. Set it to one of "
                f"{', '.join(_OPTIONS[name])}." + pta_error(ErrCode.VALUE)
            )
        checked[name] = value
    _values.update(checked)
    _C.allow_hf32(matmul.allow_hf32, conv.allow_hf32)


class _BooleanOption:
    """An option as a boolean attribute."""

    def __init__(self, option: str) -> None:
        self._option = option

    def __get__(self, owner: object, kind: object = None) -> bool:
        return _values.get(self._option) == "enable"

    def __set__(self, owner: object, is_on: bool) -> None:
        set_option({self._option: "enable" if is_on else "disable"})


class _Config:
    __slots__ = ()
    allow_internal_format = _BooleanOption("ALLOW_INTERNAL_FORMAT")


class _Matmul:
    __slots__ = ()
    allow_hf32 = _BooleanOption("ALLOW_MATMUL_HF32")


class _Conv:
    __slots__ = ()
    allow_hf32 = _BooleanOption("ALLOW_CONV_HF32")


config, matmul, conv = _Config(), _Matmul(), _Conv()


def set_compile_mode(jit_compile: bool = False) -> None:
    """Notes whether operators are to be compiled just in time, which has no effect here."""
    set_option({"jitCompile": "enable" if jit_compile else "disable"})


def is_jit_compile_false() -> bool:
    """True unless `set_compile_mode` or `set_option` has asked for compilation just in time."""
    return _values.get("JITCOMPILE") != "enable"


def use_compatible_impl(is_enable: bool) -> None:
    """Asks for PyTorch's own behaviour of operators, which is the only one here."""
    _values["COMPATIBLE_IMPL"] = "enable" if is_enable else "disable"


def are_compatible_impl_enabled() -> bool:
    """What `use_compatible_impl` has set, or else TORCH_NPU_USE_COMPATIBLE_IMPL."""
    if "COMPATIBLE_IMPL" in _values:
        return _values["COMPATIBLE_IMPL"] == "enable"
    return _C.flag("TORCH_NPU_USE_COMPATIBLE_IMPL")


def set_deterministic_level(level: int) -> None:
    """Levels 1 and 2 turn on `torch.use_deterministic_algorithms`, and 0 turns it off."""
    if level not in (0, 1, 2):
        raise ValueError(
            f"The level must be 0, 1 or 2, but got {level!r}." + pta_error(ErrCode.VALUE)
        )
    torch.use_deterministic_algorithms(level > 0)
