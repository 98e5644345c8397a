"""Registers the device with Inductor."""

from typing import Any, NoReturn

from torch_npu._errors import ErrCode, pta_error
from torch_npu._inductor import _flex_attention, _kernels, _operators, _passes
from torch_npu._inductor._options import check_backend, generates_kernels
from torch_npu._torch_private.inductor import (
    BaseScheduling,
    DeviceOpOverrides,
    PythonWrapperCodegen,
    Scheduler,
    V,
    config,
    register_backend_for_device,
    register_device_op_overrides,
)


class _Scheduling(BaseScheduling):
    """Chooses late, since strict mode may be set until the device starts."""

    def __new__(cls, scheduler: Scheduler | None) -> Any:
        return (_kernels.Scheduling if generates_kernels() else _operators.Scheduling)(scheduler)


def _keep_loop_order() -> None:
    """The C++ generator cannot follow these. Inductor leaves them out only for the device "cpu"."""
    settings = config.patch(
        loop_ordering_after_fusion=False,
        loop_reindexing_after_fusion=False,
        loop_index_inversion_in_fusion=False,
    )
    V.debug._stack.enter_context(settings)  # Inductor unwinds it when it leaves this graph.


class _PythonWrapper(PythonWrapperCodegen):
    @staticmethod
    def create(is_subgraph: bool, *context: Any, **more: Any) -> PythonWrapperCodegen:
        check_backend()
        if is_subgraph:
            return _kernels.SubgraphWrapper(*context, **more)
        _keep_loop_order()
        return _kernels.Wrapper() if generates_kernels() else _operators.Wrapper()


class _UnsupportedWrapper(PythonWrapperCodegen):
    @staticmethod
    def create(*context: Any, **more: Any) -> NoReturn:
        raise NotImplementedError(
            "Graphs with npu tensors have only Inductor's Python wrapper, so cpp_wrapper, "
            "fx_wrapper and AOTInductor are not supported." + pta_error(ErrCode.NOT_SUPPORT)
        )


class _DeviceOpOverrides(DeviceOpOverrides):
    def set_device(self, device_idx: int) -> str:
        return f"torch.npu.set_device({device_idx})"

    def device_guard(self, device_idx: int) -> str:
        return f"torch.npu.device({device_idx})"

    def synchronize(self) -> str:
        return "torch.npu.synchronize()"


def _set_defaults(**values: object) -> None:
    """An assignment would hold for this thread only, and replace what the user has set."""
    for name, value in values.items():
        config._config[name].default = value  # type: ignore[attr-defined]
        setattr(config, name, getattr(config, name))  # Inductor keeps a digest of its settings.


register_backend_for_device(
    "npu",
    _Scheduling,
    _PythonWrapper,
    _UnsupportedWrapper,
    _UnsupportedWrapper,
    _passes.PreLoweringPass(),
)
register_device_op_overrides("npu", _DeviceOpOverrides())
_kernels.correct_decompositions()
_flex_attention.register()
# Inductor reads these before it calls anything that a device can register.
_set_defaults(
    pre_grad_custom_pass=_passes.PreGradPass(),
    joint_custom_post_pass=_passes.JointGraphPass(),
)
if not generates_kernels():
    # Both would put nodes in a graph that only a code generator can run.
    _set_defaults(fallback_random=True, pattern_matcher=False)
