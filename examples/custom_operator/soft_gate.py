"""A custom C++ operator with autograd, a fake kernel and a sharding strategy, under torch.compile.

torchrun --nproc_per_node=2 soft_gate.py build/libsoft_gate.so
"""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import register_sharding

import torch_npu

torch.ops.load_library(sys.argv[1])
soft_gate = torch.ops.example.soft_gate.default


def fake(x: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    """The result's shape and dtype, for torch.compile."""
    return x.new_empty(x.shape)


def save(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    """Keep the inputs for the backward pass."""
    ctx.save_for_backward(*inputs)


def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of both inputs."""
    x, gate = ctx.saved_tensors
    return soft_gate(gradient, gate), gradient * x / (1 + gate.abs()) ** 2


torch.library.register_fake(soft_gate, fake)
torch.library.register_autograd(soft_gate, backward, setup_context=save)


@register_sharding(soft_gate)  # type: ignore[untyped-decorator]
def placements(x: Any, gate: Any) -> list[tuple[list[Any], list[Any]]]:
    """Pairs of the result's and the inputs' placements with which no rank needs another's data."""
    return [([each], [each, each]) for each in (Replicate(), *map(Shard, range(x.ndim)))]


def block(x: torch.Tensor, gate: torch.Tensor) -> Any:
    """A residual block around the operator."""
    return soft_gate(x, gate) + x


def main() -> None:
    """Run the block compiled and sharded, and compare it with plain PyTorch."""
    torch_npu.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    mesh = init_device_mesh("npu", (dist.get_world_size(),))
    torch.manual_seed(0)
    x, gate = whole = [torch.randn(8, 16, requires_grad=True) for _ in range(2)]
    expected = x * torch.nn.functional.softsign(gate) + x
    expected.sum().backward()

    sharded = [
        distribute_tensor(each.detach(), mesh, [Shard(0)]).requires_grad_() for each in whole
    ]
    result = torch.compile(block, fullgraph=True)(*sharded)
    result.sum().backward()
    found: list[Any] = [result, *(each.grad for each in sharded)]
    torch.testing.assert_close(
        [each.full_tensor().cpu() for each in found], [expected, x.grad, gate.grad]
    )
    if dist.get_rank() == 0:
        print(f"The result is {result.placements}, and it and its gradients match the CPU's.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
