"""Time small models on the host driver: eagerly, and as the replay of a captured graph."""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.outcome import against
from benchmarks.turns import median_seconds
from torch_npu import npu
from torch_npu.cli import _options
from torch_npu.npu import graphs

FLOOR = 1.5
CHECKED_STEPS = 5
Step = Callable[[], Tensor]


def perceptron() -> tuple[nn.Module, Tensor]:
    layers = [each for _ in range(4) for each in (nn.Linear(64, 64), nn.ReLU())]
    return nn.Sequential(*layers), torch.randn(8, 64)


def transformer() -> tuple[nn.Module, Tensor]:
    layers = [nn.TransformerEncoderLayer(32, 4, 64, 0.1, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers), torch.randn(2, 8, 32)


def inference(model: nn.Module, batch: Tensor) -> Step:
    model.eval()

    def step() -> Tensor:
        with torch.no_grad():
            output: Tensor = model(batch)
        return output

    return step


def training(model: nn.Module, batch: Tensor) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True, capturable=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


class Replay:
    def __init__(self, step: Step) -> None:
        self.step = step  # It owns the tensors whose addresses the graph records.
        self.graph = graphs.NPUGraph()
        with graphs.graph(self.graph):
            self.result = step()

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.result


def median_us(
    build: Callable[[], tuple[nn.Module, Tensor]],
    task: Callable[[nn.Module, Tensor], Step],
    rounds: int,
) -> dict[str, float]:
    steps = {}
    for name in "eager", "replay":
        torch.manual_seed(0)
        model, batch = build()
        steps[name] = task(model.to("npu"), batch.to("npu"))
        steps[name]()
    steps["replay"] = Replay(steps["replay"])
    for seed in range(CHECKED_STEPS):
        results = []
        for step in steps.values():
            npu.manual_seed(seed)
            results.append(step().cpu())
        torch.testing.assert_close(*results)
    return {name: 1e6 * each for name, each in median_seconds(steps, rounds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=_options.positive_int, default=500, help="default: 500")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"one thread, median of {args.rounds}")
    for build in perceptron, transformer:
        for task in inference, training:
            us = median_us(build, task, args.rounds)
            ratio = us["eager"] / us["replay"]
            print(
                f"{build.__name__:11} {task.__name__:9}: eager {us['eager']:7.1f} us, replay "
                f"{us['replay']:7.1f} us, {ratio:.2f} times as fast",
                against(f"floor {FLOOR}", ratio >= FLOOR),
            )


if __name__ == "__main__":
    main()
