"""Words for the findings that cost time. Refusals and races bring their own."""

from torch_npu._check.log import Occurrences

UPLOAD = "a copy to the device"

_READ_LESS = "Keep the value on the device, and read it only every so many steps."
_ORDER_STREAMS = "To order two streams, use wait_stream() or wait_event(), which the host passes."
_INDEXING = (
    "indexing with a mask, or with indices on the CPU",
    "Use torch.where or masked_fill in place of a mask, and keep indices on the device.",
)
_SYNCHRONIZATIONS = {
    "aten::_local_scalar_dense": (
        "item(), or a tensor used as a number or a condition",
        _READ_LESS,
    ),
    "aten::equal": ("torch.equal", _READ_LESS),
    "aten::index": _INDEXING,
    "aten::_index_put_impl_": _INDEXING,
    "aten::repeat_interleave": ("repeat_interleave", "Pass output_size."),
    UPLOAD: (
        "a blocking copy to the device",
        "Make the tensor once, or copy from pinned memory with non_blocking=True.",
    ),
    "a copy to the host": (
        "a blocking copy to the host",
        "Copy with non_blocking=True, and synchronize only where the values are read.",
    ),
    "barrier": ("a barrier", "Remove it: the step's collectives keep the ranks together."),
}


def explain(found: Occurrences) -> tuple[str, str]:
    """What happens, and what to do about it."""
    if found.kind == "fallback":
        return (
            f"{found.text} has no kernel on a card, so each call would wait for the stream and "
            "copy its tensors to the CPU and back.",
            "Use one that docs/reference/cann-operator-list.md lists, or keep this one out of "
            "the step.",
        )
    if found.kind == "float64":
        return (
            f"{found.subject} computes in float64, which a card's AI cores do not have.",
            "Use float32, or do this on the CPU. NumPy arrays are float64 unless told otherwise.",
        )
    if found.kind != "synchronization":
        return found.text, found.remedy
    if found.subject in _SYNCHRONIZATIONS:
        cause, remedy = _SYNCHRONIZATIONS[found.subject]
    elif found.subject.startswith("aten::_fused_"):
        cause = "a fused optimizer that reads its learning rate or the scaler's overflow flag"
        remedy = "Give the learning rate as a number, and train in bfloat16, which needs no scaler."
    elif "::" in found.subject:
        cause = f"{found.subject}, whose result depends on the data"
        remedy = "Use an operator whose result has a fixed size, such as torch.where."
    else:
        cause, remedy = found.subject, _ORDER_STREAMS
    return f"The host stops until the device has caught up, because of {cause}.", remedy
