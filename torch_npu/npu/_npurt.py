"""The calls of the vendor's runtime that programs make themselves, as with `torch.cuda.cudart`."""

import mmap
from types import SimpleNamespace

from torch_npu._C import _memory
from torch_npu.npu._runtime import init

_MAPPED, _PINNED = 0x2, 0x10000000
# CANN's codes.
_SUCCESS, _INVALID, _ALREADY_REGISTERED, _NOT_REGISTERED = 0, 107000, 507910, 507911


def npurt() -> SimpleNamespace:
    """`npuHostRegister` and `npuHostUnregister`, which return 0 or one of CANN's error codes."""
    init()
    return SimpleNamespace(npuHostRegister=_register, npuHostUnregister=_unregister)


def _register(address: int, size: int, flags: int) -> int:
    """Pins host memory where it lies. `address` is the start of a page."""
    is_range = 0 < address < address + size < 2**64 and address % mmap.PAGESIZE == 0
    if not is_range or flags not in (_MAPPED, _PINNED, _MAPPED | _PINNED):
        return _INVALID
    return _SUCCESS if _memory.register_host(address, size) else _ALREADY_REGISTERED


def _unregister(address: int) -> int:
    """Waits for the copies that use the memory, and unpins it."""
    if not 0 < address < 2**64:
        return _INVALID
    return _SUCCESS if _memory.unregister_host(address) else _NOT_REGISTERED
