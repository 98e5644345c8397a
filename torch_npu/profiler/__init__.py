"""Profiles in the layout of Huawei's package, recorded by `torch.profiler`."""

from torch.profiler import ProfilerAction, ProfilerActivity

from torch_npu.profiler._config import AiCMetrics, ExportType, HostSystem, ProfilerLevel
from torch_npu.profiler._config import ExperimentalConfig as _ExperimentalConfig
from torch_npu.profiler._handler import tensorboard_trace_handler
from torch_npu.profiler.profiler import analyse, profile, schedule, supported_activities

__all__ = [
    "AiCMetrics",
    "ExportType",
    "HostSystem",
    "ProfilerAction",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "analyse",
    "profile",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]
