"""Train a small Llama-style model with FSDP2 on synthetic text.

    torchrun --nproc_per_node=8 examples/train_fsdp2.py                 # npu devices, hccl
    torchrun --nproc_per_node=8 examples/train_fsdp2.py --device cpu    # CPU tensors, Gloo
    python examples/train_fsdp2.py --device cpu                         # one process, no FSDP

The weights and the global batch depend only on the seed, so all three show the same losses.

With `--checkpoints FOLDER` it saves as it goes, and a later run with the same options resumes from
there, on any number of ranks. If the launcher allows restarts, it also saves every step to memory,
and under `torch_npu_run` the healthy ranks keep their processes through a failure.

`torch-npu selftest` ends with a few steps of this file.
"""

import argparse
import contextlib
import itertools
import json
import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

if TYPE_CHECKING:
    from torch_npu.distributed.checkpoint import CheckpointFolder, MemoryCheckpoint

    Checkpoints = CheckpointFolder | MemoryCheckpoint

VOCABULARY = 256
BACKENDS = {"npu": "hccl", "cpu": "gloo"}
# The options that decide the losses, which a resumed run must share with its checkpoint.
RECIPE = ("layers", "dim", "heads", "seq_len", "batch_size", "lr", "seed")

# torchrun sets these.
DISTRIBUTED = "RANK" in os.environ
RANK = int(os.environ.get("RANK", "0"))
LOCAL_RANK = int(os.environ.get("LOCAL_RANK", "0"))
WORLD_SIZE = int(os.environ["WORLD_SIZE"]) if DISTRIBUTED else 1


class Rotary(nn.Module):
    """Rotary position embedding."""

    cos: Tensor
    sin: Tensor

    def __init__(self, head_dim: int, seq_len: int) -> None:
        super().__init__()
        frequencies = 10_000.0 ** (-torch.arange(0, head_dim, 2) / head_dim)
        angles = torch.outer(torch.arange(seq_len), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * self.cos + torch.cat((-second, first), dim=-1) * self.sin


class Attention(nn.Module):
    """Causal self-attention with rotary positions."""

    def __init__(self, dim: int, heads: int, seq_len: int) -> None:
        super().__init__()
        self.heads = heads
        self.rotary = Rotary(dim // heads, seq_len)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, seq_len, _ = x.shape
        q, k, v = self.qkv(x).view(batch, seq_len, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(
            self.rotary(q), self.rotary(k), v, is_causal=True
        )
        output: Tensor = self.out(y.transpose(1, 2).flatten(2))
        return output


class SwiGLU(nn.Module):
    """The gated feed-forward layer."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.gate_and_up = nn.Linear(dim, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_and_up(x).chunk(2, dim=-1)
        output: Tensor = self.down(functional.silu(gate) * up)
        return output


class Block(nn.Module):
    """Attention and feed-forward, each with a norm before it and a residual around it."""

    def __init__(self, dim: int, heads: int, seq_len: int) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.RMSNorm(dim, eps=1e-5), Attention(dim, heads, seq_len))
        self.feed_forward = nn.Sequential(nn.RMSNorm(dim, eps=1e-5), SwiGLU(dim, 3 * dim))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        output: Tensor = x + self.feed_forward(x)
        return output


class Llama(nn.Module):
    """A decoder that predicts each next token."""

    def __init__(self, layers: int, dim: int, heads: int, seq_len: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, dim)
        self.blocks = nn.Sequential(*(Block(dim, heads, seq_len) for _ in range(layers)))
        self.norm = nn.RMSNorm(dim, eps=1e-5)
        self.head = nn.Linear(dim, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.norm(self.blocks(self.embedding(tokens))))
        return logits


def global_batches(size: int, seq_len: int, seed: int) -> Iterator[Tensor]:
    """Yield text in which every token has two possible successors: the best loss is ln 2."""
    generator = torch.Generator().manual_seed(seed)
    successors = torch.randint(VOCABULARY, (VOCABULARY, 2), generator=generator)
    while True:
        tokens = [torch.randint(VOCABULARY, (size,), generator=generator)]
        for choice in torch.randint(2, (seq_len, size), generator=generator):
            tokens.append(successors[tokens[-1], choice])
        yield torch.stack(tokens, dim=1)


def build_model(args: argparse.Namespace, device: torch.device) -> Llama:
    """Make the model on `device`, sharded with FSDP2 under torchrun."""
    # Initialised on the CPU, so that every kind of device starts from the same weights.
    torch.manual_seed(args.seed)
    model = Llama(args.layers, args.dim, args.heads, args.seq_len)
    if not DISTRIBUTED:
        return model.to(device)
    # The default mesh would be on the current accelerator, even with --device cpu.
    mesh = init_device_mesh(device.type, (WORLD_SIZE,))
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    if args.prefetch:
        prefetch(model, args.prefetch)
    return model


def prefetch(model: Any, depth: int) -> None:
    """Gather `depth` blocks ahead, with asynchronous calls in place of FSDP2's side streams."""
    model._set_unshard_async_op(True)
    blocks = list(model.blocks)
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :][:depth])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][:depth])


@contextlib.contextmanager
def open_checkpoints(args: argparse.Namespace) -> Iterator["Checkpoints | None"]:
    """Open the folder of `--checkpoints`, and the memory before it, as far as they are wanted."""
    if not (args.checkpoints or args.recovery):
        yield None
        return
    # Not at the top, so that `--device cpu` otherwise runs on PyTorch alone.
    from torch_npu.distributed.checkpoint import CheckpointFolder, MemoryCheckpoint

    folder = CheckpointFolder(args.checkpoints, keep=2) if args.checkpoints else None
    with folder or contextlib.nullcontext():
        if not args.recovery:
            yield folder
            return
        with MemoryCheckpoint(folder) as memory:
            yield memory


def training_state(
    args: argparse.Namespace, model: Llama, optimizer: torch.optim.Optimizer
) -> dict[str, Any]:
    """What a checkpoint holds."""
    weights, moments = get_state_dict(model, optimizer)
    recipe = {name: getattr(args, name) for name in RECIPE}
    return {"model": weights, "optimizer": moments, "recipe": recipe}


def resume(
    args: argparse.Namespace,
    model: Llama,
    optimizer: torch.optim.Optimizer,
    checkpoints: "Checkpoints",
) -> int:
    """Load the newest checkpoint, if there is one, and return the number of steps done."""
    if checkpoints.latest() is None:
        return 0
    saved: dict[str, Any] = {"recipe": dict.fromkeys(RECIPE)}
    checkpoints.load(saved)
    for name, value in saved["recipe"].items():
        if value != getattr(args, name):
            raise SystemExit(
                f"error: {args.checkpoints} was saved with --{name.replace('_', '-')} {value}, "
                f"not {getattr(args, name)}"
            )
    state = training_state(args, model, optimizer)
    step = checkpoints.load(state)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    log(f"Resumed after step {step}")
    return step


def save(
    args: argparse.Namespace,
    model: Llama,
    optimizer: torch.optim.Optimizer,
    checkpoints: Any,
    step: int,
) -> None:
    """Save every step to memory, and now and then one to the folder."""
    is_due = bool(args.checkpoints) and (step % args.save_every == 0 or step == args.steps)
    if args.recovery:
        checkpoints.save(training_state(args, model, optimizer), step, write_through=is_due)
    elif is_due:
        checkpoints.save(training_state(args, model, optimizer), step, blocking=False)


def train_step(model: Llama, optimizer: torch.optim.Optimizer, tokens: Tensor) -> float:
    """Train on this rank's share of a batch and return the mean loss over all ranks."""
    logits = model(tokens[:, :-1])
    loss = functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean_loss = loss.detach() / WORLD_SIZE
    if DISTRIBUTED:
        dist.all_reduce(mean_loss)
    # item() waits for the device, so the step is over when this returns.
    return mean_loss.item()


def peak_memory_bytes(device: torch.device) -> int:
    """The device's peak of allocated memory, or on the CPU the process's peak RSS."""
    if device.type == "npu":
        return int(torch.npu.max_memory_allocated())  # type: ignore[attr-defined]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def log(message: str) -> None:
    """Print on rank 0 only."""
    if RANK == 0:
        print(message, flush=True)


def train(
    args: argparse.Namespace, device: torch.device, checkpoints: "Checkpoints | None"
) -> None:
    """Take the steps that remain, and write the report if one is asked for."""
    model = build_model(args, device)
    # The default for foreach depends on the device; this way all devices do the same work.
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=True)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    layout = f"{WORLD_SIZE} ranks, FSDP2 over {dist.get_backend()}" if DISTRIBUTED else "1 process"
    log(f"Training {parameters:,} parameters on {device.type} ({layout})")
    done = resume(args, model, optimizer, checkpoints) if checkpoints else 0
    batches = itertools.islice(global_batches(args.batch_size, args.seq_len, args.seed), done, None)

    memory_label = "peak memory" if device.type == "npu" else "peak RSS"
    losses, seconds = [], []
    for step in range(done + 1, args.steps + 1):
        tokens = next(batches).chunk(WORLD_SIZE)[RANK]
        start = time.perf_counter()
        losses.append(train_step(model, optimizer, tokens.to(device)))
        seconds.append(time.perf_counter() - start)
        if step in (done + 1, args.steps) or step % args.log_every == 0:
            log(
                f"step {step:3}/{args.steps}  loss {losses[-1]:.4f}"
                f"  {args.batch_size * args.seq_len / seconds[-1]:8,.0f} tokens/s"
                f"  {memory_label} {peak_memory_bytes(device) / 2**20:.1f} MiB"
            )
        if checkpoints:
            save(args, model, optimizer, checkpoints, step)

    if args.report and RANK == 0:
        report = {
            "device": device.type,
            "world_size": WORLD_SIZE,
            "first_step": done + 1,
            "tokens_per_step": args.batch_size * args.seq_len,
            "parameters": parameters,
            "losses": losses,
            "step_seconds": seconds,
            "peak_memory_bytes": peak_memory_bytes(device),
        }
        if device.type == "npu":
            report["memory_stats"] = torch.npu.memory_stats()  # type: ignore[attr-defined]
        args.report.write_text(json.dumps(report, indent=2) + "\n")


def parse_args(options: list[str] | None = None) -> argparse.Namespace:
    """Read the options, and check them against the job's size."""
    parser = argparse.ArgumentParser(
        description="Train a small Llama-style model with FSDP2 on synthetic text.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--device", choices=BACKENDS, default="npu", help="where to train")
    parser.add_argument("--steps", type=int, default=40, help="optimizer steps")
    parser.add_argument("--layers", type=int, default=4, help="transformer blocks")
    parser.add_argument("--dim", type=int, default=128, help="model width")
    parser.add_argument("--heads", type=int, default=4, help="attention heads")
    parser.add_argument("--seq-len", type=int, default=32, help="tokens per sequence")
    parser.add_argument("--batch-size", type=int, default=16, help="sequences over all ranks")
    parser.add_argument("--lr", type=float, default=2e-3, help="learning rate")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights and the data")
    parser.add_argument("--log-every", type=int, default=5, help="steps between progress lines")
    parser.add_argument(
        "--prefetch", type=int, default=0, help="blocks to gather ahead; 0 leaves it to FSDP2"
    )
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save and resume here")
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument(
        "--recovery",
        action=argparse.BooleanOptionalAction,
        default=os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0",
        help="save every step to memory, and keep this process through another's failure",
    )
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="write losses, times and peak memory as JSON"
    )
    args = parser.parse_args(options)

    sizes = ("layers", "dim", "heads", "seq_len", "batch_size")
    for name in (*sizes, "lr", "steps", "log_every", "save_every"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, not {getattr(args, name)}")
    if args.prefetch < 0:
        parser.error(f"--prefetch must not be negative, but is {args.prefetch}")
    if args.checkpoints and args.checkpoints.exists() and not args.checkpoints.is_dir():
        parser.error(f"--checkpoints {args.checkpoints} must name a folder")
    if args.batch_size % WORLD_SIZE:
        parser.error(f"--batch-size {args.batch_size} must be a multiple of the {WORLD_SIZE} ranks")
    if args.dim % (2 * args.heads):
        parser.error(f"--dim {args.dim} must be a multiple of twice --heads ({2 * args.heads})")
    if args.report and RANK == 0 and (args.report.is_dir() or not args.report.parent.is_dir()):
        parser.error(f"--report {args.report} must name a file in an existing folder")
    if args.device == "npu" and not hasattr(torch, "npu"):
        parser.error("PyTorch has no npu device: install torch_npu, or pass --device cpu")
    return args


def join_and_train(args: argparse.Namespace) -> None:
    """Join the job, if there is one, and train. A recovery calls this again."""
    on_npu = args.device == "npu"
    device = torch.device("npu", LOCAL_RANK) if on_npu else torch.device("cpu")
    if on_npu:
        torch.npu.set_device(device)  # type: ignore[attr-defined]
    if DISTRIBUTED:
        dist.init_process_group(BACKENDS[args.device], device_id=device if on_npu else None)
    with open_checkpoints(args) as checkpoints:
        train(args, device, checkpoints)
    if DISTRIBUTED:
        dist.destroy_process_group()


def main() -> None:
    """Train, through failures if that is wanted."""
    args = parse_args()
    if args.recovery:
        from torch_npu.distributed.recovery import restartable

        restartable(join_and_train)(args)
    else:
        join_and_train(args)


if __name__ == "__main__":
    main()
