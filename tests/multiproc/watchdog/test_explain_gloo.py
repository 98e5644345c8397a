"""`torch-npu explain` on dumps that PyTorch's own recorder wrote."""

import json
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

from multiproc.harness import run_ranks
from torch_npu.cli import main


def test_gloo_dumps_name_the_rank_that_never_came(tmp_path, capsys):
    def job(me):
        def dump(name, data):
            (tmp_path / f"{name}_trace_{me.rank}").write_bytes(data)

        me.init("gloo")
        data = torch.ones(6)
        dist.all_gather_single(torch.ones(18), data)
        dist.gather(data, [torch.ones(6) for _ in range(3)] if me.rank == 0 else None)
        dist.scatter(data, [torch.ones(6) for _ in range(3)] if me.rank == 0 else None)
        dist.barrier()
        if me.rank != 1:
            options = dist.AllreduceOptions()
            options.timeout = timedelta(seconds=0.5)
            with pytest.raises(RuntimeError):
                dist.group.WORLD.allreduce([data], options).wait()
        me.meet("failed")
        dump("pickle", _dump_fr_trace())
        dump("json", _dump_fr_trace_json())

    run_ranks(job, 3, init=False)
    assert main(["explain", "--json", str(tmp_path)]) == 0
    from_json, from_pickle = json.loads(capsys.readouterr().out)["reports"]
    for report in from_json, from_pickle:
        assert (report["kind"], report["culprit_ranks"]) == ("stalled", [1])
        assert "all_reduce #5" in report["summary"]
    assert " in job" in from_pickle["report"]


def test_a_missing_dump_of_the_highest_rank_is_noticed(tmp_path, capsys):
    def job(me):
        me.init("gloo")
        dist.new_group([0, 1])  # Gloo's dumps then list its members, and not the job's.
        dist.barrier()
        if me.rank < 2:
            options = dist.AllreduceOptions()
            options.timeout = timedelta(seconds=0.5)
            with pytest.raises(RuntimeError):
                dist.group.WORLD.allreduce([torch.ones(6)], options).wait()
            (tmp_path / f"trace_{me.rank}").write_bytes(_dump_fr_trace())
        me.meet("failed")

    run_ranks(job, 3, init=False)
    assert main(["explain", str(tmp_path)]) == 0
    assert "a rank above 1 that left none may be the culprit" in capsys.readouterr().out
    assert main(["explain", "--json", "--world-size=3", str(tmp_path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["kind"], report["culprit_ranks"]) == ("unreachable", [2])
    assert report["notes"] == ["There is no file from rank 2."]


def test_a_rank_that_never_made_a_call_is_named(tmp_path, capsys):
    def job(me):
        me.init("gloo")
        if me.rank == 0:
            options = dist.AllreduceOptions()
            options.timeout = timedelta(seconds=0.2)
            with pytest.raises(RuntimeError):
                dist.group.WORLD.allreduce([torch.ones(6)], options).wait()
        me.meet("failed")
        (tmp_path / f"trace_{me.rank}").write_bytes(_dump_fr_trace())

    run_ranks(job, 2, init=False)
    assert main(["explain", str(tmp_path)]) == 0
    assert capsys.readouterr().out.startswith("stalled: culprit rank 1 ")
