"""What Dynamo must know to trace the device's streams, and control flow under its autocast."""

from types import SimpleNamespace
from typing import Any

import torch

from torch_npu import npu
from torch_npu._torch_private import (
    _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS,
    DispatchKey,
    _higher_order_ops,
)
from torch_npu._torch_private.dynamo import (
    DeviceInterface,
    register_interface_for_device,
    trace_rules,
)

_UNTRACED = ("_debugging", "_properties", "_runtime", "memory", "random", "streams", "utils")


class NpuInterface(DeviceInterface):
    """`torch.npu`, in the form in which Dynamo and Inductor use a device."""

    device: Any = npu.device
    Event: Any = npu.Event
    Stream: Any = npu.Stream

    current_device = staticmethod(npu.current_device)
    set_device = staticmethod(npu.set_device)
    device_count = staticmethod(npu.device_count)
    is_available = staticmethod(npu.is_available)
    stream = staticmethod(npu.stream)
    current_stream = staticmethod(npu.current_stream)
    set_stream = staticmethod(npu.set_stream)
    synchronize = staticmethod(npu.synchronize)
    is_bf16_supported = staticmethod(npu.is_bf16_supported)
    memory_allocated = staticmethod(npu.memory_allocated)

    class Worker(DeviceInterface.Worker):
        set_device = staticmethod(npu.set_device)
        current_device = staticmethod(npu.current_device)

        @staticmethod
        def get_device_properties(device: torch.types.Device = None) -> Any:
            # Inductor asks for every registered device before it starts its compiler processes,
            # so this must open none. The count only tunes Triton kernels.
            return SimpleNamespace(name="npu", multi_processor_count=1)

    @staticmethod
    def get_compute_capability(device: torch.types.Device = None) -> str:
        return ""


def _current_stream(device: Any = None) -> Any:
    if device is None:
        return torch.accelerator.current_stream()
    return torch.accelerator.current_stream(device)


def _let_autocast_into_subgraphs() -> None:
    """`torch.cond` and its kind know the autocast of PyTorch's own devices only, and raise."""
    key = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]
    _HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)  # For those defined later.
    for operator in _higher_order_ops.values():
        if not operator.has_kernel_for_dispatch_key(key):
            operator.fallthrough(key)


_let_autocast_into_subgraphs()
register_interface_for_device("npu", NpuInterface)
torch.compiler.allow_in_graph(npu.stream)
torch.compiler.substitute_in_graph(npu.current_stream)(_current_stream)
for _constant in (npu.is_available, npu.device_count, npu.is_bf16_supported):
    torch.compiler.substitute_in_graph(_constant, can_constant_fold_through=True)(_constant)
# A call into these breaks the graph where it is made. Tracing would go on as far as the extension,
# and warn about it.
for _module in _UNTRACED:
    trace_rules.add(f"torch_npu.npu.{_module}")
