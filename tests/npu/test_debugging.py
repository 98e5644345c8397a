"""Sync debug mode, the operator timeout, overflow checks and mstx."""

import threading

import pytest
import torch
from multiproc.harness import run_ranks

import torch_npu
from torch_npu.npu import mstx, utils


def ones(*size, **options):
    return torch.ones(*size, device="npu", **options)


@pytest.fixture
def sync_mode():
    yield torch.npu.set_sync_debug_mode
    torch.npu.set_sync_debug_mode(0)


@pytest.mark.filterwarnings("ignore:Sync debug mode")
@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: torch.ones(2).npu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: torch.equal(x, x),
        lambda x: torch.npu.current_stream().synchronize(),
    ],
)
def test_sync_debug_mode_finds_a_wait(sync_mode, waits):
    sync_mode(" Error")
    assert torch.npu.get_sync_debug_mode() == 2
    with pytest.raises(RuntimeError, match=r"(?s)called a synchronizing NPU operation.*ERR00100"):
        waits(ones(2))
    sync_mode(1)
    with pytest.warns(UserWarning, match="called a synchronizing NPU operation"):
        waits(ones(2))


@pytest.mark.filterwarnings("ignore:Sync debug mode")
def test_a_training_step_needs_no_wait(sync_mode):
    model = torch.nn.TransformerEncoderLayer(8, 2, 8, device="npu")
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(3, 2, 8).pin_memory()
    sync_mode("error")
    output = model(batch.to("npu", non_blocking=True))
    output[ones(2, dtype=torch.long)].repeat_interleave(
        ones(2).long(), 0, output_size=2
    ).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    with pytest.raises(RuntimeError, match="synchronizing"):
        output.tolist()


@pytest.mark.parametrize(("mode", "code"), [("loud", 1), (1.0, 1), (3, 3), (-1, 3)])
def test_an_unknown_sync_debug_mode_is_refused(mode, code):
    with pytest.raises(RuntimeError, match=rf"(?s)'warn' or 'error'.*ERR0000{code}"):
        torch.npu.set_sync_debug_mode(mode)


def test_an_operator_that_outlasts_the_timeout_fails():
    matrix = ones(1500, 1500)  # 7 GFLOP, far beyond a millisecond on one core.
    try:
        torch.npu.set_op_timeout_ms(1)
        with pytest.raises(
            RuntimeError, match=r"(?s)aten::mm ran for \d+ ms.* allows 1 ms.*ERR01011"
        ):
            matrix @ matrix
        torch.ops.npu.set_op_timeout_ms(600_000)
        assert (matrix[0] @ matrix[0]).item() == 1500
    finally:
        torch.npu.set_op_timeout_ms(0)
    for bad, error in [(-1, ValueError), (2**32, ValueError), (1.5, TypeError), ("9", TypeError)]:
        with pytest.raises(error, match="The timeout must be"):
            torch.npu.set_op_timeout_ms(bad)


def test_overflow_gives_infinity_by_default():
    large = ones(4, dtype=torch.float16) * 60000
    assert utils.is_support_inf_nan()
    values = [large, large * 2, large * 2 * 0, 1.0, float("-inf")]
    assert list(map(utils.npu_check_overflow, values)) == [False, True, True, False, True]
    with pytest.raises(RuntimeError, match="ERR00002"):
        utils.npu_check_overflow(1)
    with pytest.raises(RuntimeError, match=r"(?s)npu_check_overflow.*ERR00007"):
        torch.npu.get_npu_overflow_flag()
    with pytest.warns(UserWarning, match="no flag to clear"):
        torch.npu.clear_npu_overflow_flag()


@pytest.mark.both_drivers
def test_clearing_the_overflow_flag_covers_work_that_is_still_queued():
    def body(me):
        large, square = ones(1, dtype=torch.float16) * 60000, ones(400, 400)
        assert (large * 2).item() == 65504 and torch.npu.get_npu_overflow_flag()
        square @ square
        large * 2
        torch.npu.clear_npu_overflow_flag()
        return torch.npu.get_npu_overflow_flag()

    assert run_ranks(body, 1, env={"INF_NAN_MODE_FORCE_DISABLE": "1"}) == [False]


@pytest.mark.both_drivers
def test_saturating_mode_keeps_a_flag_that_the_scaler_shares_between_ranks():
    def body(me):
        large = ones(1, dtype=torch.float16) * 60000
        if torch_npu.driver_name() == "host":  # The double saturates a given infinity too.
            large.masked_fill(large > 0, float("-inf")).exp()
        assert not utils.is_support_inf_nan() and not torch.npu.get_npu_overflow_flag()
        assert (large * 2).item() == (large.float() * 2).half().item() == 65504
        assert (large * 0 / 0).item() == 0
        assert torch.npu.get_npu_overflow_flag() and torch.npu.get_npu_overflow_flag()
        assert utils.npu_check_overflow(0.0) and not utils.npu_check_overflow(0.0)

        with pytest.raises(RuntimeError, match="PyTorch's GradScaler cannot find overflow"):
            torch.amp.GradScaler("npu").scale(ones(1))
        assert torch.amp.GradScaler("cpu", 2.0).scale(torch.ones(1)).item() == 2
        return [train(me, torch.npu.amp.GradScaler(8.0)), train(me, sharded_scaler())]

    def sharded_scaler():
        from torch_npu.npu.amp.sharded_grad_scaler import ShardedGradScaler

        return ShardedGradScaler(8.0)

    def train(me, scaler):
        weight = ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1)
        for factor in (1e5 if me.rank == 1 else 1, 1):
            optimizer.zero_grad()
            scaler.scale(weight.half().float() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weight.item(), scaler.get_scale()

    env = {"INF_NAN_MODE_ENABLE": "0", "INF_NAN_MODE_FORCE_DISABLE": "1"}
    assert run_ranks(body, 2, env=env) == [[(0, 4)] * 2] * 2


def test_mstx_ranges_hold_their_operators_in_a_profile():
    @mstx.mstx_range("decorated")
    def negate():
        return -ones(1)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        started = mstx.range_start("started", torch.npu.current_stream())
        assert [mstx.range_push("outer"), mstx.range_push("inner")] == [0, 1]
        mstx.mark("here", domain="data")
        assert [mstx.range_pop(), mstx.range_pop()] == [1, 0]
        negate(), negate()
        mstx.range_end(started)
    parents = [(each.name, each.cpu_parent.name) for each in profile.events() if each.cpu_parent]
    assert {("outer", "started"), ("inner", "outer"), ("data: here", "inner")} <= set(parents)
    assert parents.count(("aten::neg", "decorated")) == 2


def test_each_thread_pushes_its_own_ranges():
    depths = [mstx.range_push("main")]
    thread = threading.Thread(
        target=lambda: depths.extend([mstx.range_push("a"), mstx.range_pop()])
    )
    thread.start()
    thread.join()
    assert [*depths, mstx.range_pop()] == [0] * 4


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (lambda: mstx.range_start(""), 0),
        (lambda: mstx.range_start("a", stream=1), 0),
        (lambda: mstx.range_push(None), -1),
        (lambda: mstx.range_push("a", domain=[]), -1),
        (mstx.range_pop, -1),
        (lambda: mstx.range_end([]), None),
        (lambda: mstx.annotate(3)(lambda: "ran")(), "ran"),
    ],
)
def test_mstx_only_warns_of_bad_arguments(call, result):
    with pytest.warns(UserWarning, match="mstx"):
        assert call() == result
