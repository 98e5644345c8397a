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
