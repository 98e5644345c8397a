"""Collectives in traces, and a slow rank found in them."""

import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from profiler.traces import end_of, events_of, report_on, run_trace
from programs import be_late, eventually
from torch.profiler import ProfilerActivity

import torch_npu
from multiproc.harness import run_ranks
from torch_npu.distributed.watchdog import status

BOTH = [ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]
SLOW, DELAY = 2, 0.3


def problems(report):
    """On the cann driver, a thread that loses its core in a launch places that collective late."""
    is_cann = torch_npu.driver_name() == "cann"
    return [each for each in report["problems"] if not (is_cann and "clock fits" in each)]


def come_last(me):
    """Lets the others wait in their next collective for DELAY, however loaded the machine is."""

    def others_are_ahead():
        ranks = status()["ranks"]
        counts = [each["groups"][0]["queues"][0]["enqueued"] for each in ranks]
        return counts.pop(me.rank) < min(counts)

    eventually(others_are_ahead, "the others to make their call")
    be_late(DELAY)


@pytest.mark.both_drivers
def test_a_planted_slow_rank_is_found(tmp_path):
    def body(me):
        from torch_npu import profiler

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16).npu())
        with profiler.profile(
            schedule=profiler.schedule(wait=1, warmup=1, active=2, repeat=1),
            on_trace_ready=profiler.tensorboard_trace_handler(tmp_path, f"rank{me.rank}"),
        ) as profile:
            for step in range(4):
                loss = model(torch.ones(4, 16, device="npu")).sum()
                if step >= 2:
                    me.meet(f"step {step}")
                    if me.rank == SLOW:
                        come_last(me)
                loss.backward()
                loss.item()
                profile.step()
        profile.export_chrome_trace(tmp_path / f"copy{me.rank}.json.gz")

    run_ranks(body, 3)
    report = report_on(tmp_path, "--output", tmp_path / "merged.json")

    assert problems(report) == []
    assert report["causes"][0]["rank"] == SLOW
    assert [(row["step"], row["rank"]) for row in report["steps"]] == [
        (step, rank) for step in (2, 3) for rank in range(3)
    ]
    for row in report["steps"]:
        parts = [row[f"{part}_ms"] for part in ("compute", "transfer", "waiting", "idle")]
        assert sum(parts) == pytest.approx(row["total_ms"], abs=0.01) and row["compute_ms"] > 0
        if row["rank"] == SLOW:
            assert row["idle_ms"] >= 1000 * DELAY
        else:
            assert row["waiting_for"][0]["rank"] == SLOW and row["waiting_ms"] > 100 * DELAY
    assert f"rank {SLOW} caused" in run_trace(tmp_path)[1]
    waits = events_of(tmp_path / "merged.json", "waiting")
    assert max(waits, key=lambda each: each["dur"])["name"] == f"waiting for rank {SLOW}"

    from torch_npu.profiler import analyse

    analyse(tmp_path)
    output = next(tmp_path.glob("rank0*")) / "ASCEND_PROFILER_OUTPUT"
    (call,) = json.loads((output / "communication.json").read_text())["step3"][
        "collective"
    ].values()
    assert call["Communication Time Info"]["Wait Time(ms)"] > 100 * DELAY
    links = json.loads((output / "communication_matrix.json").read_text())["step3"]["collective"]
    size = {"Transit Size(MB)": pytest.approx(4 * 16 * 17 / 1e6)}
    assert links == {"all_reduce-total@0": {"0-1": size, "0-2": size}}


@pytest.mark.both_drivers
@pytest.mark.parametrize("watchdog", ["1", "0"])
def test_collectives_lie_on_their_streams(tmp_path, watchdog):
    def body(me):
        data, other = torch.ones(6, device="npu"), 1 - me.rank
        gathered, side = torch.empty(12, device="npu"), torch.npu.Stream()
        with torch.profiler.profile(activities=BOTH, record_shapes=True) as profile:
            dist.all_reduce(data)  # On a card, this one connects first.
            dist.all_gather_into_tensor(gathered, data, async_op=True).wait()
            torch.npu.synchronize()
            with torch.npu.stream(side):
                dist.broadcast(data, 1)
            torch.npu.synchronize()
            batch = [
                dist.P2POp(dist.isend, data, other),
                dist.P2POp(dist.irecv, gathered[:6], other),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            with dist._coalescing_manager(async_ops=True) as manager:
                dist.all_reduce(data)
                dist.all_reduce(gathered)
            manager.wait()
        profile.export_chrome_trace(str(tmp_path / f"{me.rank}.json"))
        averages = {each.key: each for each in profile.key_averages()}
        assert averages["c10d::broadcast_"].device_time_total > 0
        assert averages["hccl:broadcast"].count == 1
        return side.stream_id

    sides = run_ranks(body, 2, env={"TORCH_NPU_WATCHDOG": watchdog})
    for rank, side in enumerate(sides):
        kernels = events_of(tmp_path / f"{rank}.json", "kernel")
        calls = [each for each in kernels if each["name"].startswith("hccl::")]
        assert [(e["name"][6:], e["args"]["sequence"], e["args"].get("peer")) for e in calls] == [
            ("all_reduce", 1, None),
            ("all_gather", 2, None),
            ("broadcast", 3, 1),
            ("send", 1, 1 - rank),
            ("recv", 1, 1 - rank),
            ("all_reduce", 4, None),
            ("all_reduce", 5, None),
        ]
        streams = [each["tid"] for each in calls]
        assert (streams[0], streams[2]) == (0, side) and len(set(streams)) == 5
        assert end_of(calls[5]) <= calls[6]["ts"] + 0.01
        sizes = [calls[1]["args"][f"{way} msg nelems"] for way in ("In", "Out")]
        assert sizes == [6, 12] and calls[1]["args"]["dtype"] == "Float"
    report = report_on(tmp_path)
    assert problems(report) == [] and [row["step"] for row in report["steps"]] == [None] * 2


def test_ranks_on_several_nodes_with_named_steps(tmp_path):
    def body(me):
        with torch.profiler.profile(activities=BOTH) as profile:
            for step in range(2):
                me.meet(f"step {step}")
                with torch.npu.mstx.annotate("train"):
                    if me.rank == step:
                        me.wait_for(f"in barrier {step}")
                        be_late(DELAY)
                    work = dist.barrier(async_op=True)
                    me.announce(f"in barrier {step}")
                    work.wait()
        profile.export_chrome_trace(str(tmp_path / f"{me.rank}.json"))

    run_ranks(body, 2, nodes="ab")
    trace = json.loads((tmp_path / "1.json").read_text())
    trace["baseTimeNanoseconds"] += 3600 * 10**9
    (tmp_path / "1.json").write_text(json.dumps(trace))
    report = report_on(tmp_path, "--step", "train")
    assert report["ranks"][1]["clock_ahead_ms"] == pytest.approx(3_600_000, abs=1000 * DELAY)
    waiting = [row["waiting_ms"] for row in report["steps"]]
    assert waiting[0] < waiting[1] and waiting[2] > waiting[3]


def test_a_cuda_program_profiles_the_npu():
    def body(me):
        from torch_npu.contrib import transfer_to_npu  # noqa: F401

        data = torch.ones(8, 8, device="cuda")
        for profile in (
            torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]),
            torch.profiler.profile(),
            torch.autograd.profiler.profile(use_cuda=True),
            torch.autograd.profiler.profile(use_device="cuda", use_kineto=True),
        ):
            with profile:
                data @ data
            averages = profile.key_averages()
            assert {each.key: each for each in averages}["aten::mm"].device_time_total > 0
            assert "Self NPU" in averages.table(sort_by="self_cuda_time_total")

    run_ranks(body, 1)


@pytest.mark.host_only
def test_a_profile_that_lacks_work_says_so():
    def body(me):
        source, target = torch.ones(1).pin_memory(), torch.ones(1, device="npu")
        if me.rank == 1:
            me.wait_for("launched")
            return dist.send(target, 0)
        with warnings.catch_warnings(record=True) as caught, torch.profiler.profile():
            warnings.simplefilter("always")
            dist.recv(torch.empty_like(target), 1)
            for _ in range(8200):
                target.copy_(source, non_blocking=True)
            me.announce("launched")
        return str([each.message for each in caught]) + Path("/proc/self/fd/2").read_text()

    assert "The profile lacks 8 kernels or copies" in run_ranks(body, 2, deadline=60)[0]
