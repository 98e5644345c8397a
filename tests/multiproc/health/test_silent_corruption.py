"""The checks for silent corruption catch a flipped bit, name its rank, and are otherwise quiet."""

import logging
import math
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from programs import eventually
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import torch_npu
from multiproc.harness import run_ranks
from torch_npu.health.corruption import _rules, _settings

STEPS = 16
# The model's step has five matrix products.
LATE_FLIP = f"bitflip:device=1,after={5 * 12}"


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("torch_npu.silent_check").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


def trainer(me, wrap, dtype=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)).npu()
    if wrap == "fsdp2":
        for module in (model[0], model[2], model):
            fully_shard(module)
    elif wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(me.rank)

    def step(learns=True):
        inputs = torch.randn(8, 16).npu()
        with torch.autocast("npu", dtype, enabled=dtype is not None):
            loss = (model(inputs).float() - inputs).square().mean()
        loss.backward()
        if learns:
            optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize(("wrap", "dtype"), [("ddp", None), ("fsdp2", torch.bfloat16)])
def test_a_spike_names_its_rank_and_then_all_ranks_check_their_products(wrap, dtype):
    def body(me):
        log, step = Log(), trainer(me, wrap, dtype)
        for _ in range(12):
            step()
        assert log.lines == []
        wanted = "two different results" if me.rank == 1 else "Checking matrix products"

        def all_have_logged_it():
            step(learns=False)  # Or every rank's weights would be ruined.
            is_done = torch.tensor(int(any(wanted in line for line in log.lines)), device="npu")
            dist.all_reduce(is_done, dist.ReduceOp.MIN)
            return is_done.item()

        eventually(all_have_logged_it, lambda: f"{wanted!r} in {log.lines}")
        step(learns=False)
        return log.lines

    env = {
        "TORCH_NPU_FAULTS": LATE_FLIP + ",rate=0.3",
        "NPU_ASD_CONFIG": "Enable: True, with_checksum:true, strikes_num:1",
    }
    healthy, faulty = run_ranks(body, 2, env=env)
    assert healthy == ["Checking matrix products for 5 minutes."]
    assert re.match(r"Gradient spike on rank 1 \(npu:1 on .* reached", faulty[0])
    assert faulty[1].startswith("Suspected silent data corruption on rank 1 ")
    assert faulty[3].startswith("Silent data corruption on rank 1 ") and "addmm" in faulty[3]


def test_the_older_check_raises_from_backward_on_the_faulty_rank():
    def body(me):
        log, step = Log(), trainer(me, None)
        try:
            for _ in range(STEPS):
                step()
        except RuntimeError as error:
            return str(error)
        return log.lines

    healthy, error = run_ranks(body, 2, env={"TORCH_NPU_FAULTS": LATE_FLIP, "NPU_ASD_ENABLE": 2})
    assert healthy == [] and re.search(r"corruption on rank 1 .* backward pass 13\.", error)


@pytest.mark.both_drivers
def test_healthy_training_raises_no_alarm_and_a_hooked_activation_is_watched():
    def body(me):
        log = Log()
        for dtype in (None, torch.bfloat16):
            step = trainer(me, None, dtype)
            for _ in range(STEPS):
                step()
        # Loss scaling overflows by design.
        model, scaler = nn.Linear(8, 8).npu(), torch.amp.GradScaler("npu", 2.0**30)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for number in range(24):
            with torch.autocast("npu", torch.float16):
                loss = checkpoint(model, torch.randn(4, 8).npu(), use_reentrant=False).float().sum()
            loss = scaler.scale(loss)
            torch_npu.utils.set_asd_loss_scale(scaler.get_scale() if number > 3 else 1.0)
            loss.backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert log.lines == [] and scaler.get_scale() < 2.0**20

        def backward(factor):
            activation = torch.ones(4, device="npu", requires_grad=True) * 1
            torch_npu.utils.register_asd_hook(activation, model.weight)
            (activation * factor).sum().backward()

        torch_npu.utils.set_asd_loss_scale(1e6)
        backward(1e7)
        assert log.lines == []
        torch_npu.utils.set_asd_loss_scale()
        with pytest.raises(RuntimeError, match=r"hooked activation 1 reached 1e.07"):
            backward(1e7)
        with pytest.raises(ValueError, match="positive"):
            torch_npu.utils.set_asd_loss_scale(0)

    env = {"NPU_ASD_ENABLE": 3, "NPU_ASD_CONFIG": "enable:true,grad_sample_interval:1"}
    run_ranks(body, 1, env={**env, "TORCH_NPU_FALLBACK_CPU_DISABLE": 1}, init=False)


@pytest.mark.both_drivers
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_matmul_checksum_tells_damage_from_rounding_and_repairs_it(dtype):
    torch.manual_seed(0)
    for left, right in [((17, 64), (64, 33)), ((2, 3, 8, 40), (40, 5)), ((0, 4), (4, 4))]:
        for make in (torch.randn, torch.rand, lambda size: torch.full(size, 0.3)):
            a, b = make(left).to("npu", dtype), make(right).to("npu", dtype)
            right_result = a @ b
            for c in (right_result.clone(), (a.cpu().double() @ b.cpu().double()).to(a)):
                verdict = torch_npu.matmul_checksum(a, b, c)
                assert (verdict.dtype, verdict.dim(), verdict.is_npu) == (torch.bool, 0, True)
                assert not verdict
            for damage in (30.0, 6e4, 1e38, math.inf, math.nan) if a.numel() else ():
                c = right_result.clone()
                c.view(-1)[7:8] += torch.tensor([damage]).to(c)
                assert torch_npu.matmul_checksum(a, b, c) and torch.equal(c, right_result)
    a = torch.tensor([[math.nan, 1], [math.inf, 1]]).to("npu", dtype)
    assert not torch_npu.matmul_checksum(a, a, a @ a)
    with pytest.raises(TypeError, match=r"(?s)b is on cpu.*ERR00001"):
        torch_npu.matmul_checksum(a, a.cpu(), a)
    with pytest.raises(TypeError, match="the same for all three"):
        torch_npu.matmul_checksum(a, a, a.long())
    with pytest.raises(ValueError, match="their product"):
        torch_npu.matmul_checksum(a, a, a[:1])


def test_matmul_checksum_catches_a_flipped_bit():
    def body(me):
        a = torch.randn(64, 64, dtype=torch.bfloat16).npu()
        return [bool(torch_npu.matmul_checksum(a, a, a @ a)) for _ in range(6)]

    verdicts = run_ranks(body, 1, env={"TORCH_NPU_FAULTS": "bitflip:device=0,after=3"}, init=False)
    assert verdicts == [[False] * 3 + [True] * 3]


def test_the_rule_for_spikes_and_the_counting_of_strikes(caplog):
    config = _settings.Config(cooldown=1, strikes_num=2, strikes_window=10)
    rule = _rules.SpikeRule(config, _rules.StrikeCounter(config, escalate := mock.Mock()))

    def says(peak, minute=0):
        caplog.clear()
        with mock.patch.object(_rules.time, "monotonic", return_value=minute * 60):
            rule.judge(_rules.Sample("weight", 1, torch.device("npu", 0), peak))
        return " ".join(caplog.messages)

    assert not any(map(says, [1] * 10 + [0, 999, 1]))
    assert "where 1 is usual. Strike 1 of 2" in says(1001)
    assert not says(math.nan, minute=0.5)
    assert not says(1001, minute=2)  # No further from the one before.
    assert "Strike 1 of 2" in says(math.inf, minute=11) and not escalate.called
    assert "Suspected" in says(1e30, minute=13) and escalate.call_count == 1


def test_the_older_rule_warns_before_it_calls_a_fault(caplog):
    rule = _rules.ThresholdRule(_settings.Limits(1, upper=(1e6, 1e4), jump=(100, 10)))

    def levels(peak):
        caplog.clear()
        rule.judge(_rules.Sample("weight", 1, torch.device("npu", 0), peak))
        return [record.levelname for record in caplog.records]

    assert not any(map(levels, [1e-9] + [1] * 9 + [9]))
    found = [levels(peak) for peak in (100, 2e4, math.nan, 900, 2e4, 1.1e6)]
    assert found == [["WARNING"], ["ERROR"], [], [], ["WARNING"], ["ERROR"]]


def test_settings_as_people_type_them():
    def config(text):
        with mock.patch.dict(os.environ, NPU_ASD_CONFIG=text):
            return _settings.read_config()

    typed = " ENABLE : True ,cooldown:0.5,upper_thresh1:1e8,strikes_num:4.0,\r\n"
    assert config(typed) == _settings.Config(True, cooldown=0.5, upper_thresh1=1e8, strikes_num=4)
    for text in ("strikes_num:2.5", "cooldown:-1", "cooldown:nan", "cooldown:", "colldown:1"):
        with pytest.warns(UserWarning, match=text.partition(":")[0]):
            assert config(text) == _settings.Config()
    for text in ("enable:maybe", "enable=true", "true", "enable:true;cooldown:1"):
        with pytest.raises(RuntimeError, match="NPU_ASD_CONFIG="):
            config(text)
    given = {"NPU_ASD_ENABLE": " 2", "NPU_ASD_UPPER_THRESH": "50, 5", "NPU_ASD_SIGMA_THRESH": "7"}
    with mock.patch.dict(os.environ, given), pytest.warns(UserWarning, match="SIGMA_THRESH"):
        assert _settings.read_limits() == _settings.Limits(2, (50, 5), (100_000, 5_000))
