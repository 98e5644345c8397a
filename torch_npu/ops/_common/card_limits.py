"""What strict mode refuses of the fused operators. ATen's are in csrc/ops/host/strict.cpp."""

from torch import Tensor

from torch_npu import _C
from torch_npu._errors import ErrCode, ops_error

_MAX_HEADS, _MAX_HEAD_DIM, _MAX_ROTARY_DIM = 256, 768, 894


def _applies_to(tensor: Tensor) -> bool:
    return _C.is_strict() and tensor.device.type == "npu"


def _refuse(op: str, reason: str, remedy: str) -> None:
    message = f"{op}: {reason}. {remedy}."
    if _C.collects_findings():
        return _C.report_refusal(message)
    raise NotImplementedError(
        f"{message} (TORCH_NPU_HOST_STRICT=1 refuses what an Ascend 910B would.)"
        + ops_error(ErrCode.NOT_SUPPORT)
    )


def check_attention(op: str, query: Tensor, heads: int, head_dim: int) -> None:
    """Refuses too many heads, and too large ones."""
    if _applies_to(query) and (heads > _MAX_HEADS or head_dim > _MAX_HEAD_DIM):
        limit = f"{_MAX_HEADS} heads of at most {_MAX_HEAD_DIM} elements"
        _refuse(
            op,
            f"A card takes at most {limit}, but got {heads} of {head_dim}",
            "Use fewer or smaller heads",
        )


def check_rotation(op: str, x: Tensor, cosines: Tensor, sines: Tensor) -> None:
    """Refuses mixed dtypes, and too long a last dimension."""
    if not _applies_to(x):
        return
    if not x.dtype == cosines.dtype == sines.dtype:
        dtypes = f"{x.dtype}, {cosines.dtype} and {sines.dtype}"
        _refuse(op, f"A card needs one dtype, but got {dtypes}", "Convert the cosines and sines")
    if x.shape[-1] > _MAX_ROTARY_DIM:
        _refuse(
            op,
            f"A card turns at most {_MAX_ROTARY_DIM} elements, not {x.shape[-1]}",
            "Use smaller heads",
        )


def check_norm_gradient(op: str, x: Tensor) -> None:
    """Refuses an input of one dimension."""
    if _applies_to(x) and x.dim() < 2:
        _refuse(
            op,
            f"A card needs at least 2 dimensions, but got {list(x.shape)}",
            "Add one with unsqueeze(0)",
        )
