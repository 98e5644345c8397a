"""Code for the host driver: Inductor's C++ kernels, each launched as an operator."""

from types import SimpleNamespace
from typing import Any

import torch

from torch_npu._inductor import _launch
from torch_npu._inductor._replay_code import replay_code
from torch_npu._torch_private.inductor import (
    CppScheduling,
    IndentedBuffer,
    Placeholder,
    PythonWrapperCodegen,
    SubgraphPythonWrapperCodegen,
    V,
    config,
    extra_random_decomps,
    fast_random_decomps,
)

_ARGUMENT_LISTS = ("inputs", "outputs", "integers", "reals")


def mark_miscompiled_as_fallback(node: torch.fx.Node) -> None:
    """Leaves to the device's operators what the generator gets right only for the device "cpu"."""
    if node.target in (torch.ops.aten.argmax.default, torch.ops.aten.argmin.default):
        dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        if dim is None:  # It would count the elements in the order of memory.
            node.meta["should_fallback"] = True


def correct_decompositions() -> None:
    """Inductor's `bernoulli(x, p)` gives booleans on every device but the CPU."""
    theirs = extra_random_decomps[torch.ops.aten.bernoulli.p]

    def bernoulli(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        drawn = theirs(x, *args, **kwargs)
        return drawn.to(x.dtype) if x.device.type == "npu" else drawn

    extra_random_decomps[torch.ops.aten.bernoulli.p] = bernoulli
    fast_random_decomps.cache_clear()


def _list_for(c_type: str) -> str:
    """The argument of the operator that carries a kernel's parameter."""
    if c_type.endswith("*"):
        return "inputs" if c_type.startswith("const ") else "outputs"
    return "reals" if c_type.endswith(("float", "double")) else "integers"


def _entry_point(c_types: list[str]) -> str:
    """Gives every kernel the one signature that csrc/ops/host/generated.h can call."""
    lists = [_list_for(each) for each in c_types]
    arguments = ", ".join(
        f"static_cast<{c_type}>({name}[{lists[:position].count(name)}])"
        for position, (c_type, name) in enumerate(zip(c_types, lists, strict=True))
    )
    return (
        f'extern "C" __attribute__((visibility("default"))) void {_launch.ENTRY_POINT}(\n'
        "    const void* const* inputs, void* const* outputs,\n"
        "    const int64_t* integers, const double* reals)\n"
        f"{{\n    {Placeholder.KERNEL_NAME!s}({arguments});\n}}\n"
    )


class Scheduling(CppScheduling):
    """Inductor's C++ generator, with an entry point for each kernel."""

    def codegen_node(self, node: Any) -> None:
        # Inductor infers types by the rules of CUDA's generator on a device that it does not know.
        with config.patch(cuda_backend="cpp"):
            super().codegen_node(node)

    def flush(self) -> None:
        with config.patch(cuda_backend="cpp"):
            super().flush()

    def define_kernel(self, src_code: str, nodes: Any, kernel_args: Any = None) -> Any:
        c_types = (kernel_args or self.kernel_group.args).cpp_argdefs()[2]
        source = src_code + _entry_point(c_types)
        return super().define_kernel(source, nodes, kernel_args)

    def ready_to_flush(self) -> bool:
        # Consecutive loops share a kernel, which must not reach into another stream's part.
        has_streams = V.graph.scheduler._has_multi_stream_nodes()
        return bool(has_streams or super().ready_to_flush())


class _WrapperBase(PythonWrapperCodegen):
    """What a graph and its subgraphs have in common."""

    _uses_streams = False

    def make_allocation(self, name: str, device: torch.device, *rest: Any, **more: Any) -> str:
        line: str = super().make_allocation(name, device, *rest, **more)
        # Inductor counts on a device guard, which it writes only for GPUs.
        return line.replace("device='npu'", f"device='{device}'")

    def generate_kernel_call(self, kernel_name: str, call_args: Any, **details: Any) -> None:
        if (details.get("device") or V.graph.get_current_device_or_throw()).type != "npu":
            super().generate_kernel_call(kernel_name, call_args, **details)
            return
        lists: dict[str, list[str]] = {name: [] for name in _ARGUMENT_LISTS}
        for argument, c_type in zip(call_args, details["arg_types"], strict=True):
            lists[_list_for(c_type)].append(str(argument))
        arguments = ", ".join(f"[{', '.join(each)}]" for each in lists.values())
        self.writeline(f"npu_launch.operator({kernel_name}, {kernel_name!r})({arguments})")

    def codegen_cuda_stream_enter(self, stream_idx: int) -> Any:
        if not self._uses_streams:
            self._uses_streams = True
            self.writeline("side_stream = npu_launch.SideStream()")
        if stream_idx != 0:  # That is the caller's.
            index = V.graph.scheduler.stream_idx_to_user_obj_idx[stream_idx]
            self.writeline(f"side_stream.enter({index})")
        return SimpleNamespace(stream_idx=stream_idx)

    def codegen_cuda_stream_exit(self) -> None:
        self.writeline("side_stream.close()")

    def generate_return(self, output_refs: list[str]) -> None:
        if self._uses_streams:
            self.wrapper_call.writeline("side_stream.close()")
        super().generate_return(output_refs)


class Wrapper(_WrapperBase):
    """Writes the Python module of a whole graph."""

    def write_header(self) -> None:
        super().write_header()
        self.imports.writeline("from torch_npu._inductor import _launch as npu_launch")

    def generate_end(self, result: IndentedBuffer) -> None:
        if self._uses_streams:
            result.writeline("call = npu_launch.restoring_stream(call)")
        result.splice(replay_code())


class SubgraphWrapper(_WrapperBase, SubgraphPythonWrapperCodegen):
    """Writes the function of a branch or of a loop's body."""
