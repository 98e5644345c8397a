"""`NpuFusedAdamW` beside PyTorch's unfused AdamW on the CPU."""

import copy

import pytest
import torch

import torch_npu


def pair(**options):
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 3)
    models = copy.deepcopy(model).npu(), model
    kinds = torch_npu.optim.NpuFusedAdamW, torch.optim.AdamW
    groups = [[{"params": [m.weight]}, {"params": [m.bias], "lr": 0.3}] for m in models]
    return models, [kind(each, **options) for kind, each in zip(kinds, groups, strict=True)]


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.arange(5.0).to(model.weight) - step).square().sum().backward()
        optimizer.step()


def assert_same(models):
    torch.testing.assert_close(*(each.state_dict() for each in models), check_device=False)


@pytest.mark.parametrize(
    "options",
    [{}, {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 1, "amsgrad": True}],
)
def test_steps_follow_adamw(options):
    models, optimizers = pair(**options)
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, range(6))
    assert_same(models)


@pytest.mark.parametrize("plain_steps", [False, True])
def test_it_resumes_from_unfused_state_and_stays_fused(plain_steps):
    models, (fused, plain) = pair()
    train(models[1], plain, range(3))
    saved = copy.deepcopy(plain.state_dict())
    for state in saved["state"].values():
        state["step"] = int(state["step"]) if plain_steps else state["step"]
    models[0].load_state_dict(models[1].state_dict())
    fused.load_state_dict(saved)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(models[0], fused, range(3, 6))
    train(models[1], plain, range(3, 6))
    assert_same(models)
    assert "aten::_fused_adamw_" in {event.name for event in profile.events()}


def test_a_grad_scaler_unscales_and_skips_overflows():
    models, (fused, plain) = pair()
    scaler = torch.amp.GradScaler("npu")
    for factor in torch.inf, 1:
        fused.zero_grad()
        loss = models[0](torch.arange(5.0).npu()).square().sum()
        scaler.scale(loss * factor).backward()
        scaler.step(fused)
        scaler.update()
    train(models[1], plain, [0])
    assert_same(models)


def test_clipping_covers_every_group():
    (model, _), (fused, _) = pair()
    model.weight.grad, model.bias.grad = torch.ones_like(model.weight), model.bias.new_ones(3)
    assert fused.clip_grad_norm_fused_(9, norm_type=1).item() == 18
    assert model.bias.grad.tolist() == pytest.approx([0.5] * 3)
