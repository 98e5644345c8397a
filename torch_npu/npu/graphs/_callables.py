"""Functions and modules whose forward and backward passes are each one replay."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torch_npu._errors import ErrCode, graph_error
from torch_npu._torch_private import (
    TreeSpec,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
    treespec_pprint,
)
from torch_npu.npu import utils
from torch_npu.npu.graphs._capture import NPUGraph, Pool, capture_stream, graph, graph_pool_handle


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"a {value.dtype} tensor of size {list(value.shape)} on {value.device}"


def _differentiable(values: Sequence[Any]) -> list[Tensor]:
    return [each for each in values if isinstance(each, Tensor) and each.requires_grad]


def _check_module(module: torch.nn.Module) -> None:
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        raise ValueError(
            "A module must have no hooks when it is graphed, or they would run twice. Register "
            "them afterwards." + graph_error(ErrCode.PARAM)
        )
    if _differentiable(list(module.buffers())):
        raise ValueError(
            "Only the parameters of a graphed module may require grad, not its buffers."
            + graph_error(ErrCode.PARAM)
        )


class _GraphedCallable:
    """One callable's two graphs, and the tensors at the addresses that they read and write."""

    def __init__(self, function: Callable[..., Any], samples: object, allow_unused: bool) -> None:
        if not isinstance(samples, tuple | list):
            raise TypeError(
                f"The sample arguments of a callable must be a tuple, but got {_describe(samples)}."
                + graph_error(ErrCode.TYPE)
            )
        leaves, self.argument_tree = tree_flatten(tuple(samples))
        for leaf in leaves:
            if not isinstance(leaf, Tensor) or leaf.device.type != "npu":
                raise TypeError(
                    f"sample_args may hold only NPU tensors, but got {_describe(leaf)}."
                    + graph_error(ErrCode.TYPE)
                )
        self.function = function
        self.allow_unused = allow_unused
        self.arguments = [
            each.detach().clone().requires_grad_(each.requires_grad) for each in leaves
        ]
        self.parameters: list[Tensor] = []
        self.buffers: list[Tensor] = []
        if isinstance(function, torch.nn.Module):
            _check_module(function)
            self.parameters = list(function.parameters())
            self.buffers = [each.detach() for each in function.buffers()]
        self.sources = [*self.arguments, *self.parameters]
        # These keep the recorded memory, also if a parameter is given other data later.
        self.inputs = [each.detach() for each in self.sources]
        self.has_gradient = [each.requires_grad for each in self.sources]
        self.forward_graph, self.backward_graph = NPUGraph(), NPUGraph()
        self.calls = 0

    def _run(self) -> tuple[list[Any], TreeSpec]:
        arguments = tree_unflatten(self.arguments, self.argument_tree)
        return tree_flatten(self.function(*arguments))

    def _gradients(
        self, outputs: list[Tensor], grad_outputs: list[Tensor]
    ) -> Sequence[Tensor | None]:
        sources = _differentiable(self.sources)
        return torch.autograd.grad(outputs, sources, grad_outputs, allow_unused=self.allow_unused)

    def warm_up(self) -> None:
        if outputs := _differentiable(self._run()[0]):
            self._gradients(outputs, [torch.zeros_like(each) for each in outputs])

    def capture_forward(self, pool: Pool) -> None:
        with graph(self.forward_graph, pool):
            self.outputs, self.output_tree = self._run()

    def capture_backward(self, pool: Pool) -> None:
        outputs = _differentiable(self.outputs)
        self.output_gradients = [
            torch.zeros_like(each) if _differentiable([each]) else None for each in self.outputs
        ]
        if outputs:
            grad_outputs = [each for each in self.output_gradients if each is not None]
            with graph(self.backward_graph, pool):
                found = iter(self._gradients(outputs, grad_outputs))
            self.input_gradients = [next(found) if has else None for has in self.has_gradient]
        self.outputs = tree_map_only(Tensor, Tensor.detach, self.outputs)

    def __call__(self, *arguments: Any) -> Any:
        leaves, tree = tree_flatten(arguments)
        if tree != self.argument_tree:
            raise TypeError(
                "A graphed callable takes arguments like its samples, "
                f"{treespec_pprint(self.argument_tree)}, but got "
                f"{treespec_pprint(tree)}." + graph_error(ErrCode.TYPE)
            )
        given = [*leaves, *self.parameters]
        for value, recorded, has_gradient in zip(
            given, self.inputs, self.has_gradient, strict=True
        ):
            if not isinstance(value, Tensor) or (value.shape, value.dtype, value.device) != (
                recorded.shape,
                recorded.dtype,
                recorded.device,
            ):
                raise ValueError(
                    f"A graphed callable was captured with {_describe(recorded)}, but got "
                    f"{_describe(value)}." + graph_error(ErrCode.VALUE)
                )
            if value.requires_grad and not has_gradient and torch.is_grad_enabled():
                raise ValueError(
                    f"A graphed callable got {_describe(value)} that requires grad, but was "
                    "captured with one that did not." + graph_error(ErrCode.VALUE)
                )
        return tree_unflatten(_Replay.apply(self, *given), self.output_tree)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: _GraphedCallable, *inputs: Tensor) -> tuple[Any, ...]:
        for recorded, value in zip(graphed.inputs, inputs, strict=True):
            if recorded.data_ptr() != value.data_ptr():
                recorded.copy_(value)
        graphed.forward_graph.replay()
        graphed.calls += 1
        ctx.graphed, ctx.call = graphed, graphed.calls
        outputs = [each.detach() if isinstance(each, Tensor) else each for each in graphed.outputs]
        ctx.mark_non_differentiable(
            *(
                output
                for output, gradient in zip(outputs, graphed.output_gradients, strict=True)
                if gradient is None and isinstance(output, Tensor)
            )
        )
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        graphed: _GraphedCallable = ctx.graphed
        if ctx.call != graphed.calls:
            raise RuntimeError(
                "A graphed callable keeps the activations of its latest call only, and for one "
                "backward pass. Run backward once, before calling it again."
                + graph_error(ErrCode.UNAVAIL)
            )
        graphed.calls += 1  # The backward graph reuses their memory.
        for recorded, gradient in zip(graphed.output_gradients, gradients, strict=True):
            if recorded is not None:
                recorded.copy_(gradient)
        graphed.backward_graph.replay()
        # Autograd makes an unshared tensor a `.grad`, which replays would overwrite. So those of
        # parameters stay shared. An argument's may reach a leaf as a fresh view, so it is copied.
        found, count = graphed.input_gradients, len(graphed.arguments)
        return (
            None,
            *(each if each is None else each.clone() for each in found[:count]),
            *found[count:],
        )


def _install(graphed: _GraphedCallable) -> Callable[..., Any]:
    module = graphed.function
    if not isinstance(module, torch.nn.Module):
        return graphed
    eager, was_training = module.forward, module.training

    def forward(*arguments: Any, **keywords: Any) -> Any:
        return (graphed if module.training == was_training else eager)(*arguments, **keywords)

    module.forward = forward
    return module


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool = None,
) -> Any:
    """Graphs a function or module, or a tuple of them in the order in which they will run.

    `sample_args` is a tuple of tensors, or one such tuple for each callable. A module is changed
    in place, and runs eagerly when its `training` flag is not what it was here. The outputs are
    the graph's own tensors, which the next call overwrites.
    """
    if torch.is_autocast_enabled("npu") and torch.is_autocast_cache_enabled():
        raise RuntimeError(
            "A graph would keep reading the weights that autocast has cached. Use "
            "torch.autocast with cache_enabled=False." + graph_error(ErrCode.NOT_SUPPORT)
        )
    is_single = not isinstance(callables, tuple | list)
    functions, samples = ([callables], [sample_args]) if is_single else (callables, sample_args)
    if len(functions) != len(samples):
        raise ValueError(
            f"{len(functions)} callables need as many tuples of sample arguments, but got "
            f"{len(samples)}." + graph_error(ErrCode.PARAM)
        )
    all_graphed = [
        _GraphedCallable(function, arguments, allow_unused_input)
        for function, arguments in zip(functions, samples, strict=True)
    ]
    pool = graph_pool_handle() if pool is None else pool
    utils.synchronize()
    with (
        contextlib.ExitStack() as after,
        torch.enable_grad(),
        utils.stream(capture_stream(utils.current_device())),
    ):
        # Also after an error, which frees the arguments that the warm-up still reads.
        after.callback(utils.synchronize)
        for graphed in all_graphed:
            for _ in range(num_warmup_iters):
                graphed.warm_up()
        # In the order of a training step, since each graph reuses what earlier ones have freed.
        for graphed in all_graphed:
            graphed.capture_forward(pool)
        for graphed in reversed(all_graphed):
            graphed.capture_backward(pool)
    results = tuple(_install(graphed) for graphed in all_graphed)
    return results[0] if is_single else results
