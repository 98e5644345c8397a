"""PyTorch's `context_parallel`, with errors for the attention that cannot go round the ring."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import experimental
from torch.overrides import TorchFunctionMode

from torch_npu.utils._error_code import ErrCode, dist_error

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p")


@contextlib.contextmanager
def context_parallel(
    mesh: DeviceMesh,
    *,
    buffers: list[torch.Tensor] | None = None,
    buffer_seq_dims: list[int] | None = None,
    no_restore_buffers: set[torch.Tensor] | None = None,
) -> Iterator[None]:
    """Splits `buffers` by sequence, in place, and runs attention over all ranks' parts.

    The block must hold both the forward and the backward pass.
    """
    if not buffers:
        raise ValueError(
            "context_parallel needs the tensors to split, as buffers=[...]."
            + dist_error(ErrCode.PARAM)
        )
    split = experimental.context_parallel(
        mesh,
        buffers=buffers,
        buffer_seq_dims=buffer_seq_dims,
        no_restore_buffers=no_restore_buffers,
    )
    with split, _RefuseOtherAttention():
        yield


class _RefuseOtherAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name.startswith("npu_fusion_attention"):
            raise NotImplementedError(
                "Under context_parallel, npu_fusion_attention would see only this rank's part of "
                "the sequence. Use scaled_dot_product_attention." + dist_error(ErrCode.NOT_SUPPORT)
            )
        if name == "scaled_dot_product_attention":
            # Such a call may be composed of other operators, and never reach the ring.
            given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
            if given.get("attn_mask") is not None or given.get("dropout_p"):
                raise NotImplementedError(
                    "Context parallel attention takes no attn_mask and no dropout. Use "
                    "is_causal=True and dropout_p=0." + dist_error(ErrCode.NOT_SUPPORT)
                )
        return func(*args, **kwargs)
