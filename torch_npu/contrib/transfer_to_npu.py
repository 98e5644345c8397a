"""Importing this makes a program that was written for CUDA and NCCL use `npu` and `hccl`.

It patches PyTorch for the whole process, so import it before anything that uses PyTorch.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel

from torch_npu import _driver, npu
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._inductor import _dynamo  # noqa: F401  (its tables must hold PyTorch's functions)
from torch_npu._torch_private import _jit_get_all_schemas
from torch_npu._torch_private.default_device import DeviceContext, _device_constructors
from torch_npu._warnings import warn
from torch_npu.contrib import _environment, _rewriting
from torch_npu.distributed import is_hccl_available
from torch_npu.npu import _properties, _runtime, amp, graphs

__all__: list[str] = []

# Programs ask for the capability to learn whether there is bfloat16.
_CAPABILITY = (8, 0)
_DESERIALIZER_PRIORITY = 18  # Ahead of CUDA's own.


def _wrap(
    owner: object, names: str, wrap: Callable[[Any], Any] = _rewriting.with_npu_devices
) -> None:
    for name in names.split():
        if hasattr(owner, name):
            setattr(owner, name, wrap(getattr(owner, name)))


def _assign(owner: object, **values: object) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def _redirect_device_module() -> None:
    _runtime.device_types.add("cuda")
    _properties.default_capability = _CAPABILITY
    memory_tools = (
        "_record_memory_history",
        "_snapshot",
        "_dump_snapshot",
        "_set_allocator_settings",
    )
    for theirs, ours, names in (
        (torch.cuda, npu, [*npu.__all__, "default_generators"]),
        (torch.cuda.random, npu, npu.__all__),
        (torch.cuda.memory, npu, npu.__all__),
        (torch.cuda.memory, npu.memory, memory_tools),
        (torch.cuda.amp, amp, amp.__all__),
        (
            torch.cuda.nvtx,
            npu.mstx,
            ("mark", "range_push", "range_pop", "range_start", "range_end"),
        ),
    ):
        for name in names:
            if hasattr(theirs, name) and hasattr(ours, name):
                setattr(theirs, name, getattr(ours, name))
    _assign(torch.cuda.nvtx, range=_nvtx_range)
    for module in torch.cuda, torch.cuda.graphs:
        _assign(
            module,
            CUDAGraph=graphs.NPUGraph,
            graph=_cuda_graph,
            graph_pool_handle=graphs.graph_pool_handle,
            is_current_stream_capturing=graphs.is_current_stream_capturing,
            make_graphed_callables=graphs.make_graphed_callables,
        )
    # CUDA's parameters have other names.
    _assign(
        torch.cuda,
        get_device_name=lambda device=None: npu.get_device_name(device),
        get_device_properties=lambda device=None: npu.get_device_properties(device),
        can_device_access_peer=lambda device, peer_device: npu.can_device_access_peer(
            device, peer_device
        ),
    )


def _cuda_graph(
    cuda_graph: graphs.NPUGraph,
    pool: tuple[int, int] | None = None,
    stream: torch.Stream | None = None,
    capture_error_mode: str = "global",
) -> graphs.graph:
    return graphs.graph(cuda_graph, pool, stream, capture_error_mode=capture_error_mode)


def _nvtx_range(
    message: str, *arguments: object, **options: object
) -> contextlib.AbstractContextManager[None]:
    return npu.mstx.annotate(message.format(*arguments, **options))


def _redirect_tensors() -> None:
    # Asked first, so that PyTorch remembers the functions that `with torch.device(...)` will see.
    names = {function.__name__ for function in _device_constructors()}
    for schema in _jit_get_all_schemas():
        if schema.name.startswith("aten::") and any(
            each.name == "device" for each in schema.arguments
        ):
            names.add(schema.name.removeprefix("aten::"))
    names = {name for name in names if not name.startswith("_")} - {"device", "Generator"}
    _wrap(torch, " ".join(names))
    _wrap(torch.Tensor, " ".join(names | {"new", "new_tensor", "type"}))
    _wrap(torch.fft, "fftfreq rfftfreq")
    _wrap(torch, "Generator Event Stream", _rewriting.class_with_npu_devices)
    _wrap(torch, "get_device_module set_default_device")
    _wrap(torch.accelerator, "current_stream set_device_index synchronize")
    _wrap(DeviceContext, "__init__")

    def cuda(
        self: torch.Tensor,
        device: _runtime.Device = None,
        non_blocking: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        index = _runtime.given_index(device)
        target = torch.device("npu") if index == -1 else torch.device("npu", index)
        return self.to(target, non_blocking=non_blocking, **options)

    _assign(torch.Tensor, cuda=cuda, is_cuda=property(lambda self: self.device.type == "npu"))


def _redirect_checkpoints() -> None:
    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        return torch.serialization.default_restore_location(storage, _rewriting.to_npu(location))

    torch.serialization.register_package(_DESERIALIZER_PRIORITY, lambda storage: None, restore)
    _wrap(torch, "load", _rewriting.with_npu_locations)
    for kind in (torch.UntypedStorage, torch.TypedStorage):
        _assign(kind, cuda=_rewriting.with_npu_devices(kind.npu))  # type: ignore[union-attr]


def _redirect_mixed_precision() -> None:
    _wrap(torch.autocast, "__init__")
    _wrap(torch.amp, "custom_fwd custom_bwd")
    _wrap(torch, "get_autocast_dtype set_autocast_dtype")
    is_enabled = _rewriting.with_npu_devices(torch.is_autocast_enabled)
    _assign(
        torch,
        is_autocast_enabled=lambda device_type="npu": is_enabled(device_type),
        get_autocast_gpu_dtype=npu.get_autocast_dtype,
    )
    for scaler in (torch.amp.GradScaler, ShardedGradScaler):
        _wrap(scaler, "__init__", _defaulting_to_npu)


def _defaulting_to_npu(initialize: Callable[..., None]) -> Callable[..., None]:
    def on_npu(self: object, device: str = "npu", *arguments: Any, **options: Any) -> None:
        initialize(self, _rewriting.to_npu(device), *arguments, **options)

    return on_npu


def _redirect_distributed() -> None:
    for module in (dist, dist.distributed_c10d):
        _wrap(module, "init_process_group", lambda function: _rewriting.with_hccl(function, 0))
        _wrap(module, "new_group", lambda function: _rewriting.with_hccl(function, 2))
        _wrap(module, "broadcast_object_list send_object_list recv_object_list")
    # Only the public names: PyTorch's own module would take them for the real thing.
    _assign(dist, is_nccl_available=is_hccl_available, ProcessGroupNCCL=ProcessGroupHCCL)
    _wrap(dist.ProcessGroup, "_get_backend")
    for kind in (DeviceMesh, DistributedDataParallel, FullyShardedDataParallel, PipelineStage):
        _wrap(kind, "__init__")


def _redirect_profilers() -> None:
    _wrap(torch.profiler.profile, "__init__", _rewriting.with_npu_activities)
    _wrap(torch.autograd.profiler.profile, "__init__", _rewriting.with_npu_activities)


def _turn_off_torchscript() -> None:
    """It cannot compile the wrappers, and would not rewrite the device names in a script."""
    _assign(torch.jit, script=lambda obj, *arguments, **options: obj, script_method=lambda fn: fn)


_driver.driver_name()  # Raises if there is no `npu` to move to.
_environment.install()
_redirect_device_module()
_redirect_tensors()
_redirect_checkpoints()
_redirect_mixed_precision()
_redirect_distributed()
_redirect_profilers()
_turn_off_torchscript()
if os.environ.get("RANK", "0") == "0":
    warn(
        "transfer_to_npu: `cuda` now means `npu`, `nccl` means `hccl`, and torch.jit.script has no "
        "effect.",
        ImportWarning,
    )
