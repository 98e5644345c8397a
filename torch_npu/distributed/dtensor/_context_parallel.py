"""Under context parallelism, refuses the attention that would not go round the ring.

This is imported whenever PyTorch's context parallelism is, and acts once that is first turned on.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private.context_parallel import ring
from torch_npu.distributed.dtensor._sdpa import check_ring, is_context_parallel

_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "npu")}


def _refuse_fusion_attention(*arguments: object) -> None:
    raise NotImplementedError(
        "Under context parallelism, npu_fusion_attention would see only this rank's part of the "
        "sequence. Use scaled_dot_product_attention." + dist_error(ErrCode.NOT_SUPPORT)
    )


def _check_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    *others: object,
    **options: object,
) -> None:
    if isinstance(query, DTensor):
        # Such a call may be composed of other operators, and never reach the ring.
        check_ring(query, attn_mask, dropout_p)
    elif torch.nn.functional.scaled_dot_product_attention in ring._replaced_functions:
        raise NotImplementedError(
            "context_parallel replaces F.scaled_dot_product_attention, and this call bypassed "
            "that, so it would see only this rank's part of the sequence. Look the function up in "
            "torch.nn.functional at each call." + dist_error(ErrCode.NOT_SUPPORT)
        )


def _guard(op: str, key: str, check: Callable[..., None]) -> None:
    kernel: Any = torch.library.get_kernel(op, key)

    def guarded(keys: torch.DispatchKeySet, *arguments: Any, **options: Any) -> Any:
        if is_context_parallel():
            check(*arguments, **options)
        return kernel.call_boxed(keys, *arguments, **options)

    library = _libraries[op.partition("::")[0]]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(op, guarded, key, with_keyset=True, allow_override=True)


@functools.cache
def _guard_attention() -> None:
    # In the kernel, since a graph that was compiled earlier calls nothing above that.
    for key in "PrivateUse1", "CPU":
        _guard("npu::_attention", key, _refuse_fusion_attention)
    for key in "AutogradPrivateUse1", "PrivateUse1":
        _guard("aten::scaled_dot_product_attention", key, _check_sdpa)


def _with_guards(enable: Callable[[], None]) -> Callable[[], None]:
    @functools.wraps(enable)
    def enable_with_guards() -> None:
        _guard_attention()
        enable()

    return enable_with_guards


# Every way to turn it on ends here.
ring._enable_cp_dtensor_dispatcher = _with_guards(ring._enable_cp_dtensor_dispatcher)
