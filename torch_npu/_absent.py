"""Upstream names that this package lacks. They stay undefined, since programs probe for them."""

from torch_npu.utils._error_code import ErrCode, pta_error

_REASONS = {
    "this release has no graph capture": (
        "ExternalEvent NPUGraph graph graph_pool_handle make_graphed_callables "
        "graph_task_group_begin graph_task_group_end graph_task_update_begin graph_task_update_end"
    ),
    "this release has no hardware self-test": "stress_detect",
    "this release cannot recover a device": "check_uce_in_memory stop_device restart_device",
    "this release has no check for silent corruption": "matmul_checksum",
    "this release has no NPU profiler; torch.profiler records the operators": "profiler",
}


def missing_attribute(module: str, name: str) -> AttributeError:
    message = f"module {module!r} has no attribute {name!r}"
    for reason, names in _REASONS.items():
        if name in names.split():
            message += f": {reason}." + pta_error(ErrCode.NOT_SUPPORT)
    return AttributeError(message)
