"""Checks each operator that has a kernel on a card against the CPU. It runs on either driver."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu import _C
from torch_npu._torch_private import tree_leaves
from torch_npu.health.selftest._cases import CHECKS, SAMPLES
from torch_npu.health.selftest._comparison import Mismatch, compare, moved
from torch_npu.health.selftest._samples import OnHost, Sample, TensorMaker
from torch_npu.npu import conv

# Each is tried with an overload's first sample only.
_RARE_DTYPES = torch.float64, torch.int16, torch.int8
# On a card, as on CUDA, these keep their statistics in fp32.
_WITH_STATISTICS = "native_layer_norm", "native_batch_norm", "_native_batch_norm_legit"


def check_operators() -> list[tuple[str, str | None]]:
    """Each native overload with what is wrong with it, or None. Uses the current device."""
    importlib.import_module("torch_npu.ops")
    devices = [torch.accelerator.current_device_index()]
    with torch.random.fork_rng(devices, device_type="npu"), _exact_convolutions():
        return [(name, _problem_of(name)) for name in _C.native_operators()]


@contextlib.contextmanager
def _exact_convolutions() -> Iterator[None]:
    allowed, conv.allow_hf32 = conv.allow_hf32, False
    try:
        yield
    finally:
        conv.allow_hf32 = allowed


def _problem_of(name: str) -> str | None:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    family, before = packet.removesuffix("_"), _C.cpu_fallback_counts()
    try:
        if family in CHECKS:
            dtypes, check = CHECKS[family]
            for dtype in dtypes:
                check(TensorMaker(dtype))
        if family in SAMPLES or family not in CHECKS:
            _check_samples(op, family)
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    after = _C.cpu_fallback_counts()
    on_cpu = [each for each in after if after[each] != before.get(each)]
    return f"{', '.join(on_cpu)} ran on the CPU" if on_cpu else None


def _check_samples(op: Any, family: str) -> None:
    dtypes, make = SAMPLES.get(family, ([], lambda _: None))
    has_checked = False
    for dtype in dtypes:
        for sample in make(TensorMaker(dtype)) or ():
            if not _fits(op._schema, sample) or (outputs := _outputs(op, sample)) is None:
                continue
            try:
                expected = _run(op, sample, "cpu", outputs)
            except RuntimeError:
                if op._schema.arguments[0].is_write:
                    continue  # The result has another size or dtype than `self`.
                raise
            for each in [sample] if has_checked else [sample, *_with_gaps(op, sample, outputs)]:
                found = _run(op, each, "npu", outputs)
                compare(found, expected, each, dtype, family not in _WITH_STATISTICS)
            has_checked = True
            if dtype in _RARE_DTYPES:
                break
    if not has_checked:
        raise Mismatch("no sample fits it")


def _with_gaps(op: Any, sample: Sample, outputs: dict[str, Any]) -> list[Sample]:
    """The same values in tensors that are not contiguous, unless the CPU cannot take those."""

    def spread(value: Any) -> Any:
        if isinstance(value, list):
            return [spread(each) for each in value]
        return torch.stack([value] * 3, -1)[..., 1] if isinstance(value, Tensor) else value

    spread_sample = tuple(map(spread, sample))
    try:
        found, expected = (_run(op, each, "cpu", outputs) for each in (spread_sample, sample))
        compare(found, expected, sample, torch.float32)
    except (RuntimeError, Mismatch):
        return []
    return [spread_sample]


def _fits(schema: torch.FunctionSchema, sample: Sample) -> bool:
    parameters = [each for each in schema.arguments if not each.is_out]
    return (
        len(sample) <= len(parameters)
        and all(map(_is_of_type, sample, (each.type for each in parameters)))
        and all(each.has_default_value() for each in parameters[len(sample) :])
    )


def _is_of_type(value: Any, kind: Any) -> bool:
    """It tells apart only tensors, lists, None and the rest."""
    if isinstance(kind, torch.OptionalType):
        return value is None or _is_of_type(value, kind.getElementType())
    if isinstance(kind, torch.ListType):
        member = kind.getElementType()
        return isinstance(value, list) and all(_is_of_type(each, member) for each in value)
    is_tensor = isinstance(value, Tensor | OnHost)
    return not isinstance(value, list | None) and is_tensor == isinstance(kind, torch.TensorType)


def _run(op: Any, sample: Sample, device: str, outputs: dict[str, Any]) -> list[Any]:
    """The results, and the arguments as the operator has left them."""
    arguments = {
        name: moved(value, device) for name, value in (_named(op, sample) | outputs).items()
    }
    return tree_leaves((op(**arguments), arguments))


def _named(op: Any, sample: Sample) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), sample, strict=False))


def _outputs(op: Any, sample: Sample) -> dict[str, Any] | None:
    """What to pass as `out=`. None if the CPU's kernel gets that form wrong for this sample."""
    outputs = [each for each in op._schema.arguments if each.is_out]
    if not outputs:
        return {}
    plain = {name: moved(value, "cpu") for name, value in _named(op, sample).items()}
    results = tree_leaves(op.overloadpacket(**plain))
    if isinstance(outputs[0].type, torch.ListType):
        return {outputs[0].name: [torch.zeros_like(each) for each in results]}
    # Not all of the CPU's kernels resize their outputs, and some warn as they resize a number.
    for is_sized in (False, True) if results[0].dim() > 0 else (False,):
        blanks = {
            each.name: torch.zeros_like(like) if is_sized else like.new_empty(0)
            for each, like in zip(outputs, results, strict=True)
        }
        with contextlib.suppress(RuntimeError, Mismatch):
            compare(_run(op, sample, "cpu", blanks)[: len(results)], results, sample, torch.float32)
            return blanks
    return None
