"""The device module, also known as `torch.npu`."""

import importlib as _importlib
import typing as _typing

from torch_npu._C import in_bad_fork as _is_in_bad_fork  # noqa: F401  (PyTorch looks for it)
from torch_npu.npu import memory as memory
from torch_npu.npu._autocast import (
    get_amp_supported_dtype,
    get_autocast_dtype,
    is_autocast_enabled,
    set_autocast_dtype,
    set_autocast_enabled,
)
from torch_npu.npu._debugging import cpu_fallback_counts
from torch_npu.npu._mstx import mstx
from torch_npu.npu._npurt import npurt
from torch_npu.npu._properties import (
    can_device_access_peer,
    get_device_capability,
    get_device_name,
    get_device_properties,
    mem_get_info,
    utilization,
)
from torch_npu.npu._recovery import (
    _get_uce_addr,  # noqa: F401  (recovery code of Ascend projects reads it)
    check_uce_in_memory,
    restart_device,
    stop_device,
)
from torch_npu.npu._runtime import (
    _lazy_call,  # noqa: F401  (DeepSpeed calls it)
    device_count,
    init,
    is_available,
    is_initialized,
)
from torch_npu.npu._runtime_options import (
    are_compatible_impl_enabled,
    config,
    conv,
    is_jit_compile_false,
    matmul,
    set_compile_mode,
    set_deterministic_level,
    set_option,
    use_compatible_impl,
)
from torch_npu.npu._tensor_types import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
)
from torch_npu.npu.memory import (
    MemPool,
    NPUPluggableAllocator,
    caching_allocator_alloc,
    caching_allocator_delete,
    change_current_allocator,
    empty_cache,
    empty_virt_addr_cache,
    get_allocator_backend,
    get_per_process_memory_fraction,
    host_empty_cache,
    host_memory_stats,
    host_memory_stats_as_nested_dict,
    ipc_collect,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_snapshot,
    memory_stats,
    memory_stats_as_nested_dict,
    memory_summary,
    reset_accumulated_host_memory_stats,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_host_memory_stats,
    reset_peak_memory_stats,
    set_per_process_memory_fraction,
    use_mem_pool,
)
from torch_npu.npu.random import (
    _default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_npu.npu.streams import (
    Event,
    ExternalStream,
    Stream,
    SyncLaunchStream,
    is_current_stream_capturing,
)
from torch_npu.npu.utils import (
    StreamContext,
    clear_npu_overflow_flag,
    current_blas_handle,
    current_device,
    current_stream,
    default_stream,
    device,
    device_of,
    finalize_dump,
    get_npu_overflow_flag,
    get_sync_debug_mode,
    init_dump,
    is_bf16_supported,
    obfuscation_calculate,
    obfuscation_finalize,
    obfuscation_initialize,
    set_device,
    set_dump,
    set_op_timeout_ms,
    set_stream,
    set_sync_debug_mode,
    stream,
    stress_detect,
    synchronize,
)

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "Event",
    "ExternalStream",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "MemPool",
    "NPUPluggableAllocator",
    "ShortTensor",
    "Stream",
    "StreamContext",
    "SyncLaunchStream",
    "are_compatible_impl_enabled",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "can_device_access_peer",
    "change_current_allocator",
    "check_uce_in_memory",
    "clear_npu_overflow_flag",
    "config",
    "conv",
    "cpu_fallback_counts",
    "current_blas_handle",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "empty_virt_addr_cache",
    "finalize_dump",
    "get_allocator_backend",
    "get_amp_supported_dtype",
    "get_autocast_dtype",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_npu_overflow_flag",
    "get_per_process_memory_fraction",
    "get_rng_state",
    "get_rng_state_all",
    "get_sync_debug_mode",
    "host_empty_cache",
    "host_memory_stats",
    "host_memory_stats_as_nested_dict",
    "init",
    "init_dump",
    "initial_seed",
    "ipc_collect",
    "is_autocast_enabled",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "is_jit_compile_false",
    "manual_seed",
    "manual_seed_all",
    "matmul",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_snapshot",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "mstx",
    "npurt",
    "obfuscation_calculate",
    "obfuscation_finalize",
    "obfuscation_initialize",
    "reset_accumulated_host_memory_stats",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_host_memory_stats",
    "reset_peak_memory_stats",
    "restart_device",
    "seed",
    "seed_all",
    "set_autocast_dtype",
    "set_autocast_enabled",
    "set_compile_mode",
    "set_deterministic_level",
    "set_device",
    "set_dump",
    "set_op_timeout_ms",
    "set_option",
    "set_per_process_memory_fraction",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "stop_device",
    "stream",
    "stress_detect",
    "synchronize",
    "use_compatible_impl",
    "use_mem_pool",
    "utilization",
]

_lazy_init = init  # PyTorch calls it before the first tensor is made.

# Imported at first use, to keep `import torch` short.
_GRAPH_NAMES = (
    "ExternalEvent",
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "make_graphed_callables",
)


if not _typing.TYPE_CHECKING:  # A type checker would accept every name.

    def __getattr__(name):
        # Activation checkpointing replays a device's random state only if this is true.
        if name == "_initialized":
            return is_initialized()
        if name in ("amp", "graphs"):
            return _importlib.import_module(f"{__name__}.{name}")
        if name in _GRAPH_NAMES:
            return getattr(__getattr__("graphs"), name)
        if name == "default_generators":
            return _default_generators()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
