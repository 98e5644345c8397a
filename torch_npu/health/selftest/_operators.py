"""Checks each operator that has a kernel on a card against the CPU. It runs on either driver."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from torch_npu import _C
from torch_npu._torch_private import tree_leaves, tree_map
from torch_npu.health.selftest._samples import FLOATS, SAMPLES, OnHost, Sample, TensorMaker

# Of the largest element. The CPU and a card round at different places.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_DRAWS = 20_000


class _Mismatch(Exception):
    pass


def check_operators() -> list[tuple[str, str | None]]:
    """Each native overload with what is wrong with it, or None. Uses the current device."""
    importlib.import_module("torch_npu.ops")
    with torch.random.fork_rng([torch.accelerator.current_device_index()], device_type="npu"):
        return [(name, _problem_of(name)) for name in _C.native_operators()]


def _problem_of(name: str) -> str | None:
    family = name.partition("::")[2].partition(".")[0].removesuffix("_")
    before = _C.cpu_fallback_counts()
    try:
        if family in _OTHER_CHECKS:
            for dtype in FLOATS:
                _OTHER_CHECKS[family](dtype)
        else:
            _check_samples(name, family)
    except _Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    after = _C.cpu_fallback_counts()
    on_cpu = [each for each in after if after[each] != before.get(each)]
    return f"{', '.join(on_cpu)} ran on the CPU" if on_cpu else None


def _check_samples(name: str, family: str) -> None:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    dtypes, make = SAMPLES.get(family, ((), None))
    checked = 0
    for dtype in dtypes:
        assert make is not None
        for sample in make(TensorMaker(dtype)):
            if not _fits(op._schema, sample):
                continue
            try:
                expected = _run(op, sample, "cpu")
            except RuntimeError:
                if op._schema.arguments[0].is_write:
                    continue  # The result has another size or dtype than `self`.
                raise
            # On a card, layer norm keeps its statistics in fp32.
            _compare(
                _run(op, sample, "npu"), expected, sample, dtype, family != "native_layer_norm"
            )
            checked += 1
    if not checked:
        raise _Mismatch("no sample fits it")


def _fits(schema: torch.FunctionSchema, sample: Sample) -> bool:
    parameters = [each for each in schema.arguments if not each.is_out]
    if len(sample) > len(parameters):
        return False
    for parameter, value in zip(parameters, sample, strict=False):
        kind = str(parameter.type).removeprefix("Optional[")
        is_tensor = isinstance(value, Tensor | OnHost)
        wanted = kind.startswith("Tensor"), kind.startswith("List")
        if value is None:
            if not isinstance(parameter.type, torch.OptionalType):
                return False
        elif wanted != (is_tensor, isinstance(value, list)):
            return False
    return all(each.has_default_value() for each in parameters[len(sample) :])


def _moved(value: Any, device: str) -> Any:
    """A copy with the same strides and offset."""
    if isinstance(value, OnHost):
        return value.tensor
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    if not isinstance(value, Tensor):
        return value
    whole = value.new_empty(0).set_(value.untyped_storage()).to(device, copy=True)
    return whole.as_strided(value.shape, value.stride(), value.storage_offset())


def _run(op: Any, sample: Sample, device: str) -> list[Any]:
    """The results, and the arguments as the operator has left them."""
    names = [each.name for each in op._schema.arguments]
    arguments = {name: _moved(value, device) for name, value in zip(names, sample, strict=False)}
    if outputs := [each.name for each in op._schema.arguments if each.is_out]:
        plain = {name: _moved(value, "cpu") for name, value in zip(names, sample, strict=False)}
        results = tree_leaves(op.overloadpacket(**plain))
        for name, result in zip(outputs, results, strict=True):
            arguments[name] = result.new_empty(0, device=device)
    return tree_leaves((op(**arguments), arguments))


def _compare(
    found: list[Any], expected: list[Any], sample: Any, dtype: torch.dtype, check_dtype: bool = True
) -> None:
    for mine, theirs in zip(found, expected, strict=True):
        if not isinstance(theirs, Tensor):
            is_close = mine == theirs
            problem = None if is_close else f"Got {mine!r} and not {theirs!r}."
        else:
            problem = _difference(mine.cpu(), theirs, dtype, check_dtype)
        if problem:
            shown = tree_map(_outline, sample)
            raise _Mismatch(f"differs from the CPU for {shown}: {' '.join(problem.split())}")


def _difference(mine: Tensor, theirs: Tensor, dtype: torch.dtype, check_dtype: bool) -> str | None:
    slack = 0.0
    if theirs.is_floating_point() and theirs.numel() > 0:
        largest = theirs.detach().nan_to_num(0, 0, 0).abs().max().item()
        slack = max(_TOLERANCES.get(each, 0) for each in (dtype, theirs.dtype)) * max(largest, 1)
    try:
        torch.testing.assert_close(
            mine, theirs, rtol=0, atol=slack, equal_nan=True, check_dtype=check_dtype
        )
    except AssertionError as error:
        return str(error)
    return None


def _outline(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _check_attention(dtype: torch.dtype, backward: bool) -> None:
    r = TensorMaker(dtype)
    blind = r.mask(2, 1, 5, 7).index_fill_(2, torch.tensor(3), False)
    for query, options in (
        (r(2, 4, 5, 16), {}),
        (r(2, 5, 4, 16).transpose(1, 2), {"is_causal": True, "scale": 0.3}),
        (r(2, 4, 5, 16), {"attn_mask": blind}),
    ):
        inputs, grad = (query, r(2, 2, 7, 16), r(2, 2, 7, 16)), r(*query.shape)
        results = []
        for device in "npu", "cpu":
            leaves = [_moved(each, device).requires_grad_() for each in inputs]
            moved = {name: _moved(value, device) for name, value in options.items()}
            q, k, v = leaves
            out = scaled_dot_product_attention(q, k, v, enable_gqa=True, **moved)
            results.append(torch.autograd.grad(out, leaves, grad.to(device)) if backward else [out])
        _compare(list(results[0]), list(results[1]), (inputs, options), dtype)


def _check_draws(
    dtype: torch.dtype, draw: Callable[[Tensor], Tensor], mean: float, deviation: float
) -> None:
    """A device has its own random numbers, so only their statistics and their seed can be held."""

    def drawn(seed: int | None) -> Tensor:
        if seed is not None:
            torch.get_device_module("npu").manual_seed(seed)
        return draw(torch.ones(_DRAWS, dtype=dtype, device="npu")).cpu().float()

    first, second, again = drawn(1), drawn(None), drawn(1)
    if not torch.equal(first, again) or torch.equal(first, second):
        raise _Mismatch(f"its {dtype} numbers do not follow the seed")
    found = first.mean().item(), first.std().item()
    if not max(abs(found[0] - mean), abs(found[1] - deviation)) < deviation / 20:
        raise _Mismatch(
            f"its {dtype} numbers have mean and deviation {found}, not {mean, deviation}"
        )


def _dropped(ones: Tensor) -> Tensor:
    result, mask = torch.native_dropout(ones, 0.2, True)
    if not torch.equal(result.cpu() != 0, mask.cpu()):
        raise _Mismatch("its mask is not that of its result")
    return result


_OTHER_CHECKS: dict[str, Callable[[torch.dtype], None]] = {
    "normal": lambda dtype: _check_draws(dtype, lambda x: x.normal_(1, 2), 1, 2),
    "uniform": lambda dtype: _check_draws(dtype, lambda x: x.uniform_(-1, 3), 1, 4 / 12**0.5),
    "bernoulli": lambda dtype: _check_draws(dtype, lambda x: x.bernoulli_(0.2), 0.2, 0.4),
    "native_dropout": lambda dtype: _check_draws(dtype, _dropped, 1, 0.5),
    "_scaled_dot_product_fused_attention_overrideable": functools.partial(
        _check_attention, backward=False
    ),
    "_scaled_dot_product_fused_attention_overrideable_backward": functools.partial(
        _check_attention, backward=True
    ),
}
