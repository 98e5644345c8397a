"""Times the fused operators, forward and backward, beside PyTorch's own on the same device."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

import torch_npu

Step = Callable[[], Tensor]

# Prints the milliseconds that installing the hooks, the operators and the strategies take.
LOADING = """
import importlib, time, torch
def timed(action):
    start = time.perf_counter()
    action()
    print((time.perf_counter() - start) * 1e3)
import torch_npu._on_demand as hooks, sys
sys.meta_path.pop(0)
timed(lambda: (importlib.reload(hooks), hooks.install()))
sys.meta_path.pop(0)
timed(lambda: torch.ops.npu.npu_rms_norm)
import torch.distributed.tensor
timed(lambda: importlib.import_module("torch_npu.distributed.dtensor"))
"""


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, device="npu", requires_grad=True)


def attention(length: int, keep_prob: float) -> tuple[Step, Step]:
    q, k, v = (leaf(1, 4, length, 64) for _ in range(3))
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu_(1)
    options = {"atten_mask": mask, "sparse_mode": 2, "scale": 0.125, "keep_prob": keep_prob}
    return (
        lambda: torch_npu.npu_fusion_attention(q, k, v, 4, "BNSD", **options)[0],
        lambda: functional.scaled_dot_product_attention(q, k, v, None, 1 - keep_prob, True),
    )


def pairs(rows: int) -> Iterator[tuple[str, Step, Step]]:
    for length, keep_prob in (rows // 2, 1), (rows * 2, 1), (rows, 0.9):
        yield f"causal attention, {length}, keep {keep_prob}", *attention(length, keep_prob)

    x, gamma = leaf(rows, 1024), leaf(1024)
    yield (
        "rms_norm",
        lambda: torch_npu.npu_rms_norm(x, gamma)[0],
        lambda: functional.rms_norm(x, [1024], gamma, 1e-6),
    )

    def swiglu() -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up

    yield "swiglu", lambda: torch_npu.npu_swiglu(x), swiglu

    heads, angles = leaf(1, rows, 16, 64), torch.randn(1, rows, 1, 64, device="npu")
    yield (
        "rotary_mul",
        lambda: torch_npu.npu_rotary_mul(heads, angles, angles),
        lambda: heads * angles + torch.cat([-heads[..., 32:], heads[..., :32]], -1) * angles,
    )

    target = torch.randint(1024, [rows], device="npu")
    yield (
        "cross_entropy_loss",
        lambda: torch_npu.npu_cross_entropy_loss(x, target)[0],
        lambda: functional.cross_entropy(x, target),
    )

    experts, ends = leaf(8, 1024, 128), torch.arange(1, 9, device="npu") * rows // 8
    yield (
        "grouped_matmul",
        lambda: torch_npu.npu_grouped_matmul([x], [experts], group_list=ends, split_item=2)[0],
        lambda: torch.cat(list(map(torch.mm, x.chunk(8), experts.unbind()))),
    )


def run(step: Step) -> tuple[float, float]:
    """Milliseconds, and the MiB that were allocated at the peak."""
    torch.accelerator.reset_peak_memory_stats()
    before, start = torch.accelerator.memory_allocated(), time.perf_counter()
    result = step()
    result.backward(torch.ones_like(result))
    torch.accelerator.synchronize()
    elapsed = time.perf_counter() - start
    return elapsed * 1e3, (torch.accelerator.max_memory_allocated() - before) / 2**20


def medians(samples: Sequence[tuple[float, ...]]) -> list[float]:
    return list(map(statistics.median, zip(*samples, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ["TORCH_NPU_DRIVER"] = "host"
    torch.set_num_threads(1)

    print("| Operator | ms | PyTorch's, ms | MiB | PyTorch's, MiB |\n|---|---|---|---|---|")
    for name, fused, plain in pairs(options.rows):
        samples = [run(fused) + run(plain) for _ in range(options.repeats + 1)][1:]
        ours, our_memory, theirs, their_memory = medians(samples)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {our_memory:.0f} | {their_memory:.0f} |")

    load = functools.partial(subprocess.check_output, [sys.executable, "-c", LOADING], timeout=120)
    hooks, operators, strategies = medians([tuple(map(float, load().split())) for _ in range(3)])
    print(
        f"\nLoading, ms: hooks {hooks:.2f}, operators {operators:.0f}, strategies {strategies:.0f}"
    )


if __name__ == "__main__":
    main()
