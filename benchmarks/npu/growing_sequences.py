"""Show how much memory the allocator reserves while sequences grow, with and without expandable
segments.

Each step's tensors are a little larger than any cached block, which is the worst case for a cache.
The figures count bytes, so they do not depend on the machine's speed or load.
"""

import argparse
import gc
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from torch_npu import npu
from torch_npu.cli import _options

VOCABULARY = 2048
HEADS = 4
SETTINGS = (
    "expandable_segments:False",
    "expandable_segments:True",
    "expandable_segments:True,segment_size_mb:20",  # The pieces that a card gets.
)


def train(args: argparse.Namespace) -> None:
    """A transformer with AdamW, on ever longer batches."""
    layers = (
        nn.TransformerEncoderLayer(args.dim, HEADS, 4 * args.dim, 0.0, "gelu", batch_first=True)
        for _ in range(args.layers)
    )
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, args.dim), *layers, nn.Linear(args.dim, VOCABULARY)
    ).to("npu")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, args.steps + 1):
        length = max(1, args.longest * step // args.steps)
        tokens = torch.randint(VOCABULARY, (args.batch, length), device="npu")
        functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def decode(args: argparse.Namespace) -> None:
    """Attention over keys and values that grow by concatenation, as `generate` keeps them."""
    batch, layers = 4 * args.batch, 4 * args.layers
    chunk = torch.randn(batch, HEADS, 16, args.dim // HEADS, device="npu")
    caches = [(chunk, chunk)] * layers
    for _ in range(args.longest // chunk.shape[2] - 1):
        for layer in range(layers):
            keys, values = (torch.cat((old, chunk), dim=2) for old in caches[layer])
            caches[layer] = keys, values
            functional.scaled_dot_product_attention(chunk[:, :, -1:], keys, values)


def peaks(
    workload: Callable[[argparse.Namespace], None], args: argparse.Namespace, settings: str
) -> tuple[float, float]:
    """The peaks of allocated and of reserved memory, in MiB."""
    npu.memory._set_allocator_settings(settings)
    gc.collect()
    npu.empty_cache()
    npu.reset_peak_memory_stats()
    torch.manual_seed(0)
    workload(args)
    return npu.max_memory_allocated() / 2**20, npu.max_memory_reserved() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    number = _options.positive_int
    parser.add_argument("--longest", type=number, default=512, help="tokens in the last sequence")
    parser.add_argument("--steps", type=number, default=12, help="training steps")
    parser.add_argument("--batch", type=number, default=12, help="sequences in a training batch")
    parser.add_argument("--layers", type=number, default=4, help="layers in training")
    parser.add_argument("--dim", type=int, choices=(64, 128, 256, 512), default=256, help="width")
    args = parser.parse_args()

    print(f"workload  {'settings':43}  allocated MiB  reserved MiB  ratio")
    # Outermost, because a setting stays until it is named again.
    for settings in SETTINGS:
        for workload in (train, decode):
            allocated, reserved = peaks(workload, args, settings)
            print(
                f"{workload.__name__:8}  {settings:43}  {allocated:13.0f}  {reserved:12.0f}"
                f"  {reserved / allocated:5.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
