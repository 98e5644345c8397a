"""Times the fused operators, forward and backward, beside PyTorch's own on the same device."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import torch_npu
from benchmarks.outcome import against, run_benchmark
from benchmarks.turns import median_seconds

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


class Attention(NamedTuple):
    """With 4 heads of 64."""

    length: int
    is_causal: bool = True
    dtype: torch.dtype = torch.float32
    keep_prob: float = 1

    def __str__(self) -> str:
        kind = "causal" if self.is_causal else "full"
        dropout = ", dropout" if self.keep_prob < 1 else ""
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{kind} attention, {self.length}, {dtype}{dropout}"

    def steps(self) -> tuple[Step, Step]:
        q, k, v = (leaf(1, 4, self.length, 64, dtype=self.dtype) for _ in range(3))
        options = {"scale": 0.125, "keep_prob": self.keep_prob}
        mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu_(1)
        causal = {"atten_mask": mask, "sparse_mode": 2} if self.is_causal else {}
        plain = functional.scaled_dot_product_attention
        return (
            lambda: torch_npu.npu_fusion_attention(q, k, v, 4, "BNSD", **options, **causal)[0],
            lambda: plain(q, k, v, None, 1 - self.keep_prob, self.is_causal),
        )


def leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="npu", requires_grad=True)


def attentions(rows: int) -> list[Attention]:
    return [
        Attention(rows // 4),
        Attention(rows // 2),
        Attention(rows * 2),
        Attention(rows // 2, is_causal=False),
        Attention(rows // 2, dtype=torch.bfloat16),
        Attention(rows, keep_prob=0.9),
    ]


def other_operators(rows: int) -> Iterator[tuple[str, Step, Step]]:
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


def both_passes(step: Step) -> None:
    result = step()
    result.backward(torch.ones_like(result))


def peak_mib(step: Step) -> float:
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    both_passes(step)
    return (torch.accelerator.max_memory_allocated() - before) / 2**20


def compare(name: str, fused: Step, plain: Step, rounds: int) -> float:
    """Prints a row of the table, and returns our time as a multiple of PyTorch's."""
    calls = {"ours": lambda: both_passes(fused), "theirs": lambda: both_passes(plain)}
    ours, theirs = median_seconds(calls, rounds).values()
    print(
        f"| {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f} "
        f"| {peak_mib(fused):.1f} | {peak_mib(plain):.1f} |"
    )
    return ours / theirs


def medians(samples: Sequence[tuple[float, ...]]) -> list[float]:
    return list(map(statistics.median, zip(*samples, strict=True)))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    os.environ["TORCH_NPU_DRIVER"] = "host"
    torch.set_num_threads(1)

    print("| Operator | ms | PyTorch's, ms | Ratio | MiB | PyTorch's, MiB |\n" + "|---" * 6 + "|")
    short = Attention(options.rows // 16)
    short_ratio = compare(str(short), *short.steps(), 16 * options.repeats)  # It varies more.
    worst = max(
        compare(str(each), *each.steps(), options.repeats) for each in attentions(options.rows)
    )
    for name, fused, plain in other_operators(options.rows):
        compare(name, fused, plain, options.repeats)
    print(
        f"\nFrom length {options.rows // 4}, attention takes at most {worst:.2f} times as long as "
        f"PyTorch's {against('floor 1x', worst <= 1)}\n"
        f"At length {short.length}, where a call's fixed cost counts, {short_ratio:.2f} times "
        f"{against('goal 1x', short_ratio <= 1)}"
    )

    load = functools.partial(subprocess.check_output, [sys.executable, "-c", LOADING], timeout=120)
    hooks, operators, strategies = medians([tuple(map(float, load().split())) for _ in range(3)])
    print(
        f"\nLoading, ms: hooks {hooks:.2f}, operators {operators:.0f}, strategies {strategies:.0f}"
    )
    return worst <= 1


if __name__ == "__main__":
    run_benchmark(main)
