"""Fine-tune a Hugging Face language model on a text file, with FSDP2 and tensor parallelism.

    pip install transformers
    torchrun --nproc_per_node=6 examples/finetune_hf.py --tp 3 --text notes.txt --output tuned
    python examples/finetune_hf.py --device cpu --text notes.txt      # one process, same losses

Groups of `--tp` ranks split each layer's matrices, and FSDP2 shards the parts across the groups.
The model must be laid out as Llama is. The default one has 3 key heads, hence `--tp 3`.
"""

import argparse
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from torch_npu.distributed.fsdp import fully_shard

STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}

# torchrun sets these.
RANK = int(os.environ.get("RANK", "0"))
RANKS = int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ else 1


def log(message: str) -> None:
    """Print on rank 0 only."""
    if RANK == 0:
        print(message, flush=True)


def load_model(name: str) -> Any:
    """Load the whole model on the CPU, in float32."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def tensor_parallel_plan(config: Any, ways: int) -> dict[str, Any]:
    """The model's own plan, for those parts of a layer that can be split this many ways."""
    own_plan = config.base_model_tp_plan or {}
    plan: dict[str, Any] = {}
    for part, size in (("self_attn", "num_key_value_heads"), ("mlp", "intermediate_size")):
        styles = {path: style for path, style in own_plan.items() if f".{part}." in path}
        if not styles or not set(styles.values()) <= set(STYLES):
            log(f"{part} stays whole: the model has no plan that splits it by columns and rows")
        elif getattr(config, size) % ways:
            log(f"{part} stays whole: --tp {ways} does not divide {size}={getattr(config, size)}")
        else:
            plan |= {path: STYLES[style]() for path, style in styles.items()}
    if not plan:
        raise SystemExit(f"error: no part of this model can be split by --tp {ways}")
    return plan


def split(model: Any, mesh: DeviceMesh) -> None:
    """Apply tensor parallelism, then FSDP2."""
    if not hasattr(model.base_model, "layers"):
        raise SystemExit(f"error: {type(model).__name__} is not laid out as Llama is")
    if mesh["tensor"].size() > 1:
        plan = tensor_parallel_plan(model.config, mesh["tensor"].size())
        # Every rank has loaded the same weights, so none need be sent.
        parallelize_module(model.base_model, mesh["tensor"], plan, src_data_rank=None)
    for module in (*model.base_model.layers, model):
        fully_shard(module, mesh=mesh["data"])


def read_tokens(args: argparse.Namespace, tokenizer: Any) -> Tensor:
    """Tokenize the text file."""
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"error: cannot read {args.text} as UTF-8 text: {error}") from None
    tokens = tokenizer(text, verbose=False)["input_ids"]
    if len(tokens) < args.seq_len:
        raise SystemExit(
            f"error: {args.text} has {len(tokens)} tokens, fewer than --seq-len {args.seq_len}"
        )
    return torch.tensor(tokens)


def global_batches(args: argparse.Namespace, tokens: Tensor) -> Iterator[Tensor]:
    """Yield random passages, the same on all ranks."""
    generator = torch.Generator().manual_seed(args.seed)
    passages = tokens.unfold(0, args.seq_len, 1)
    while True:
        yield passages[torch.randint(len(passages), (args.batch_size,), generator=generator)]


def train(args: argparse.Namespace, model: Any, tokens: Tensor) -> list[float]:
    """Take the optimizer steps, and return each one's mean loss."""
    group, groups = RANK // args.tp, RANKS // args.tp
    torch.manual_seed(args.seed + group)  # The ranks of a group must draw the same dropout masks.
    # A foreach step cannot mix split parameters with those that tensor parallelism left whole.
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=args.lr, foreach=False)
    losses = []
    for step, batch in zip(range(1, args.steps + 1), global_batches(args, tokens), strict=False):
        start = time.perf_counter()
        share = batch.chunk(groups)[group].to(args.device)
        loss = model(input_ids=share, labels=share, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean_loss = loss.detach() / RANKS
        if RANKS > 1:
            dist.all_reduce(mean_loss)
        losses.append(mean_loss.item())
        speed = batch.numel() / (time.perf_counter() - start)
        log(f"step {step:3}/{args.steps}  loss {losses[-1]:.4f}  {speed:8,.0f} tokens/s")
    return losses


def save(args: argparse.Namespace, model: Any, tokenizer: Any) -> None:
    """Gather the weights on rank 0, and save them in Hugging Face's format."""
    on_rank_0 = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=on_rank_0)
    if RANK == 0:
        whole = load_model(args.model)  # It has the ties between weights that gathering loses.
        whole.load_state_dict(weights)
        whole.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
        log(f"Saved the model in {args.output}")


def parse_args() -> argparse.Namespace:
    """Read the options, and check them against the job's size."""
    parser = argparse.ArgumentParser(
        description="Fine-tune a Hugging Face language model with FSDP2 and tensor parallelism.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    licence = Path(__file__).resolve().parents[1] / "LICENSE"
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="name or folder")
    parser.add_argument("--text", type=Path, default=licence, help="UTF-8 text to learn")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="save the tuned model here")
    parser.add_argument("--device", choices=("npu", "cpu"), default="npu", help="where to train")
    parser.add_argument("--tp", type=int, default=1, help="ranks that split each matrix")
    parser.add_argument("--steps", type=int, default=10, help="optimizer steps")
    parser.add_argument("--seq-len", type=int, default=64, help="tokens per sequence")
    parser.add_argument("--batch-size", type=int, default=4, help="sequences over all ranks")
    parser.add_argument("--lr", type=float, default=1e-4, help="learning rate")
    parser.add_argument("--seed", type=int, default=0, help="seed of the data's order")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the losses as JSON")
    args = parser.parse_args()

    for name, least in (("tp", 1), ("steps", 1), ("seq_len", 2), ("batch_size", 1), ("lr", 0)):
        if not getattr(args, name) >= least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if RANKS % args.tp:
        parser.error(f"--tp {args.tp} must divide the number of ranks, {RANKS}")
    if args.batch_size % (RANKS // args.tp):
        parser.error(f"--batch-size must be a multiple of ranks / --tp, {RANKS // args.tp}")
    if args.output and args.output.exists() and (args.output.is_file() or os.listdir(args.output)):
        parser.error(f"--output {args.output} must be a new or empty folder")
    if args.report and RANK == 0 and (args.report.is_dir() or not args.report.parent.is_dir()):
        parser.error(f"--report {args.report} must name a file in an existing folder")
    return args


def main() -> None:
    """Load, split, train and save the model."""
    args = parse_args()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens, model = read_tokens(args, tokenizer), load_model(args.model)
    log(f"Tuning {model.num_parameters():,} parameters on {len(tokens):,} tokens")
    if RANKS > 1:
        if args.device == "npu":
            torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("hccl" if args.device == "npu" else "gloo")
        shape = (RANKS // args.tp, args.tp)
        split(model, init_device_mesh(args.device, shape, mesh_dim_names=("data", "tensor")))
        log(f"FSDP2 over {shape[0]} groups of {shape[1]} ranks, on {dist.get_backend()}")
    else:
        model.to(args.device)

    losses = train(args, model, tokens)
    if args.report and RANK == 0:
        args.report.write_text(json.dumps({"losses": losses}, indent=2) + "\n")
    if args.output:
        save(args, model, tokenizer)
    if RANKS > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
