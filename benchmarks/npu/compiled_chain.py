"""Time an elementwise chain, eager and compiled on the host driver, and compiled on the CPU.

Also a small model's inference and training step, compiled with and without "reduce-overhead".
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.outcome import against
from benchmarks.turns import median_seconds
from torch_npu.cli import _options

FASTER_THAN_EAGER, OF_COMPILED_CPU = 2.0, 1.2
SIZES = (2**14, 2**18, 2**20, 2**22)


def chain(x: Tensor, y: Tensor) -> Tensor:
    z = (x * y + 1.5).relu() - x
    return (z * z + y).abs() * 0.5 + z


def median_us(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    seconds = median_seconds(calls, rounds, repeat_first=True)
    return {name: 1e6 * each for name, each in seconds.items()}


def time_chain(rounds: int) -> None:
    compiled = torch.compile(chain, dynamic=False)
    for size in SIZES:
        on_cpu = torch.randn(size), torch.randn(size)
        on_npu = on_cpu[0].to("npu"), on_cpu[1].to("npu")
        torch.testing.assert_close(compiled(*on_npu).cpu(), chain(*on_cpu))
        calls: dict[str, Callable[[], object]] = {
            "eager": partial(chain, *on_npu),
            "compiled": partial(compiled, *on_npu),
            "cpu": partial(compiled, *on_cpu),
        }
        us = median_us(calls, rounds)
        gain, ratio = us["eager"] / us["compiled"], us["compiled"] / us["cpu"]
        print(
            f"{size:8} floats: eager {us['eager']:6.0f} us, compiled {us['compiled']:5.0f} us, "
            f"compiled on the CPU {us['cpu']:5.0f} us; {gain:.1f} times as fast as eager",
            against(f"floor {FASTER_THAN_EAGER}", gain >= FASTER_THAN_EAGER),
            f"and {ratio:.2f} times the CPU's time",
            against(f"limit {OF_COMPILED_CPU}", ratio <= OF_COMPILED_CPU),
        )


def time_model(rounds: int) -> None:
    layers = [layer for _ in range(16) for layer in (nn.Linear(32, 32), nn.ReLU())]
    model, x = nn.Sequential(*layers).to("npu"), torch.randn(8, 32, device="npu")
    versions: dict[str, Callable[[Tensor], Tensor]] = {
        "eager": model,
        "compiled": torch.compile(model),
        "reduce-overhead": torch.compile(model, mode="reduce-overhead"),
    }

    def infer(version: Callable[[Tensor], Tensor]) -> None:
        with torch.no_grad():
            version(x)

    def train(version: Callable[[Tensor], Tensor]) -> None:
        model.zero_grad()
        torch.autograd.backward(version(x).sum())

    for step in (infer, train):
        us = median_us({name: partial(step, each) for name, each in versions.items()}, rounds)
        print(f"16 layers, {step.__name__}:", ", ".join(f"{k} {v:.0f} us" for k, v in us.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=_options.positive_int, default=100, help="default: 100")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"One thread, median of {args.rounds}")
    time_chain(args.rounds)
    time_model(args.rounds)


if __name__ == "__main__":
    main()
