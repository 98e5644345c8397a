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

pytestmark = pytest.mark.cann_only
NO_FALLBACK = {"TORCH_NPU_FALLBACK_CPU_DISABLE": "1"}


@pytest.fixture(autouse=True)
def no_fallback(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")


def small_llama(attention="sdpa"):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=61, pad_token_id=0, attn_implementation=attention, **sizes, **heads)
    )


def train(model, device, *, padded=False, steps=6, autocast=None, **adamw):
    """The loss and the norm of the gradients at each step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, **adamw)
    scaler = torch.amp.GradScaler(device, enabled=autocast == torch.float16, init_scale=256)
    tokens = torch.randint(1, 61, (4, 12), generator=torch.Generator().manual_seed(1))
    batch = {"input_ids": tokens, "labels": tokens}
    if padded:
        mask = (torch.arange(12) < torch.tensor([[12], [9], [5], [12]])).long()
        batch.update(attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
    history = []
    for _ in range(steps):
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = model(**{name: each.to(device) for name, each in batch.items()}).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        history.append([loss.item(), getattr(norm, "full_tensor", norm.detach)().item()])
    return torch.tensor(history)


def assert_follows(found, expected, tolerance):
    torch.testing.assert_close(found[:, 0], expected[:, 0], rtol=tolerance, atol=0)
    torch.testing.assert_close(found[:, 1], expected[:, 1], rtol=3 * tolerance, atol=0)
    assert found[-1, 0] < found[0, 0] - 0.5
    assert found[0, 1] > 0.5, "nothing was clipped"


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize(
    ("attention", "options"),
    [
        ("sdpa", {}),
        ("sdpa", {"padded": True, "fused": True}),
        ("eager", {"padded": True, "foreach": False}),
    ],
)
def test_llama(dtype, tolerance, attention, options):
    model = small_llama(attention).to(dtype)
    found = train(copy.deepcopy(model).npu(), "npu", **options)
    assert_follows(found, train(model, "cpu", **options), tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_llama_with_autocast(dtype):
    found = train(small_llama().npu(), "npu", autocast=dtype)
    assert_follows(found, train(small_llama(), "cpu"), 3e-2)


def test_llama_is_initialised_and_generates_on_the_device():
    with torch.device("npu"):
        model = small_llama()
    assert model.lm_head.weight.cpu().std().item() == pytest.approx(0.02, rel=0.1)
    prompt, mask = torch.tensor([[0, 6, 7]]), torch.tensor([[0, 1, 1]])
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    found = model.generate(prompt.npu(), attention_mask=mask.npu(), **options)
    assert found.tolist() == model.cpu().generate(prompt, attention_mask=mask, **options).tolist()


def test_llama_sharded_unevenly_with_mixed_precision():
    model = small_llama()

    def body(_):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in *model.model.layers, model:
            fully_shard(module, mp_policy=policy)
        return train(model, "npu")

    for found in run_ranks(body, 2, env=NO_FALLBACK):
        assert_follows(found, train(copy.deepcopy(model), "cpu"), 3e-2)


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
    assert train(model, "npu", padded=True, steps=1).isfinite().all()
    assert torch_npu.npu.cpu_fallback_counts() == before
