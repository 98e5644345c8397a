"""Time a transformer's training step on the host driver, beside the same step on CPU tensors."""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.outcome import against
from benchmarks.turns import median_seconds
from torch_npu.cli import _options

LIMITS = {64: 1.35, 256: 1.10}  # By width.
BATCH, LENGTH, VOCABULARY, LAYERS, HEADS = 8, 64, 512, 2, 4
CHECKED_STEPS = 5


def training_step(width: int, device: str) -> Callable[[], float]:
    torch.manual_seed(0)
    blocks = [
        nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0, "gelu", batch_first=True)
        for _ in range(LAYERS)
    ]
    ends = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
    model = nn.Sequential(ends[0], *blocks, ends[1]).to(device)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH)).to(device)
    # Stated, because the default differs between the two devices.
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def median_ms(width: int, rounds: int) -> dict[str, float]:
    steps = {device: training_step(width, device) for device in ("cpu", "npu")}
    for _ in range(CHECKED_STEPS):
        torch.testing.assert_close(steps["npu"](), steps["cpu"](), rtol=1e-3, atol=0)
    return {device: 1000 * each for device, each in median_seconds(steps, rounds).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=_options.positive_int, default=100, help="default: 100")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{BATCH * LENGTH} tokens a step, one thread, median of {args.rounds}")
    for width, limit in LIMITS.items():
        ms = median_ms(width, args.rounds)
        ratio = ms["npu"] / ms["cpu"]
        print(
            f"width {width:3}: cpu {ms['cpu']:6.1f} ms, npu {ms['npu']:6.1f} ms, {ratio:.2f} times",
            against(f"limit {limit:.2f}", ratio <= limit),
        )


if __name__ == "__main__":
    main()
