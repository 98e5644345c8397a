"""Whole models on the double follow the CPU, with the CPU fallback disabled."""

import copy
import json
import sys

import pytest
import torch
from multiproc.harness import run_ranks
from programs import CHECKOUT, run, torchrun
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import torch_npu
from ops.cann.workloads import (
    MAX_NORM,
    OPTIMIZERS,
    WITH_DROPOUT,
    WORKLOADS,
    batch_for,
    build,
    moved,
    train_step,
)

pytestmark = [pytest.mark.cann_only, pytest.mark.usefixtures("on_the_card")]
NO_FALLBACK = {"TORCH_NPU_FALLBACK_CPU_DISABLE": "1"}


def train(model, batch, optimizer="foreach AdamW", autocast=None, steps=4):
    """The loss and the norm of the gradients at each step, on the model's device."""
    device = next(model.parameters()).device
    batch, optimizer = moved(batch, device), OPTIMIZERS[optimizer](model.parameters())
    scaler = torch.amp.GradScaler(device.type, enabled=autocast == torch.float16, init_scale=256)
    history = []
    for _ in range(steps):
        loss, norm = train_step(model, batch, optimizer, scaler, autocast)
        history.append([loss.item(), getattr(norm, "full_tensor", norm.detach)().item()])
    return torch.tensor(history)


def assert_follows(found, expected, tolerance, norm_factor=3):
    torch.testing.assert_close(found[:, 0], expected[:, 0], rtol=tolerance, atol=0)
    torch.testing.assert_close(found[:, 1], expected[:, 1], rtol=norm_factor * tolerance, atol=0)
    assert found[-1, 0] < found[0, 0] * (1 - 2 * tolerance), "standing still would pass too"
    assert found[0, 1] > MAX_NORM, "nothing was clipped"


# The dtype of the weights, that of autocast, and the tolerance of a loss.
PRECISIONS = {
    "fp32": (torch.float32, None, 1e-4),
    "fp16 autocast": (torch.float32, torch.float16, 1e-2),
    "bf16": (torch.bfloat16, None, 2e-2),
    "bf16 autocast": (torch.float32, torch.bfloat16, 2e-2),
}
# Each model meets three optimizers, and each optimizer meets each precision.
RUNS = [
    (name, precision, list(OPTIMIZERS)[(row + 2 * column) % len(OPTIMIZERS)])
    for row, name in enumerate(WORKLOADS)
    for column, precision in enumerate(["fp32", "fp16 autocast", "bf16"])
]


@pytest.mark.parametrize(
    ("name", "precision", "optimizer"), [*RUNS, ("llama", "bf16 autocast", "foreach AdamW")]
)
def test_training_follows_the_cpu(name, precision, optimizer, monkeypatch):
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", precision != "fp32")  # It keeps 10 bits.
    dtype, autocast, tolerance = PRECISIONS[precision]
    model, batch = build(name).to(dtype), batch_for(name, "npu", dtype)
    twin = copy.deepcopy(model).npu()
    found = train(twin, batch, optimizer, autocast)
    # The CPU's fused SGD leaves most weights in bf16 as they were.
    expected = train(model, batch, optimizer.replace("fused SGD", "foreach SGD"), autocast)
    # Rounding decides which elements pass ReLU and pooling, and so moves ResNet's gradients.
    assert_follows(found, expected, tolerance, norm_factor=15 if name == "resnet" else 3)
    # No loss shows batch norm's running statistics. They follow a bias whose gradient is only
    # rounding, which Adam makes a whole step of.
    for ours, theirs in zip(twin.buffers(), model.buffers(), strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=tolerance, atol=2e-3 + 3 * tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("attention", "padded"), [("sdpa", False), ("eager", True)])
def test_llamas_other_kinds_of_attention(attention, padded, precision):
    dtype, _, tolerance = PRECISIONS[precision]
    model = build("llama", attn_implementation=attention).to(dtype)
    batch = batch_for("llama", "cpu", padded=padded)
    found = train(copy.deepcopy(model).npu(), batch)
    assert_follows(found, train(model, batch), tolerance)


@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_training_with_dropout(name):
    """The CPU would drop other elements."""
    batch = batch_for(name, "npu")
    found = train(build(name, dropout=True).npu(), batch, steps=2)
    assert found.isfinite().all()
    without = train(build(name), batch, steps=1)
    assert not torch.allclose(found[0], without[0], rtol=1e-4), "nothing was dropped"


def test_llama_is_initialised_on_the_device():
    with torch.device("npu"):
        weight = build("llama").lm_head.weight
    assert weight.is_npu and weight.cpu().std().item() == pytest.approx(0.02, rel=0.1)


def test_llama_sharded_unevenly_with_mixed_precision():
    model, batch = build("llama"), batch_for("llama", "cpu")

    def body(_):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in *model.model.layers, model:
            fully_shard(module, mp_policy=policy)
        return train(model, batch)

    for found in run_ranks(body, 2, env=NO_FALLBACK):
        assert_follows(found, train(copy.deepcopy(model), batch), 2e-2)


@pytest.mark.parametrize(
    ("ranks", "sizes"),
    [
        (2, "--steps=8 --layers=2 --dim=32 --seq-len=16 --batch-size=4"),
        pytest.param(8, "", marks=pytest.mark.long),
    ],
)
def test_the_fsdp2_example(ranks, sizes, tmp_path):
    example = [CHECKOUT / "examples" / "train_fsdp2.py", *sizes.split(), "--report"]
    sharded, plain = tmp_path / "npu.json", tmp_path / "cpu.json"
    outcome = run(torchrun(ranks, *example, sharded), NO_FALLBACK)
    run([sys.executable, *example, plain, "--device=cpu"])
    losses, expected = (json.loads(each.read_text())["losses"] for each in (sharded, plain))
    assert losses == pytest.approx(expected, abs=1e-4, rel=0)
    assert "cann double refused" not in outcome.stderr


@pytest.mark.long
def test_distilgpt2_sends_nothing_to_the_cpu():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").npu().train()
    before = torch_npu.npu.cpu_fallback_counts()
    assert train(model, batch_for("gpt2", "npu"), steps=1).isfinite().all()
    assert torch_npu.npu.cpu_fallback_counts() == before
