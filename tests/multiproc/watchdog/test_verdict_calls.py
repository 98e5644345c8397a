"""Which call a verdict names, and at which of the user's lines."""

import contextlib
import functools
import io
import json
import runpy
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import typing_extensions
from programs import quiet_period, stall_until_killed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

import torch_npu
from multiproc.harness import run_ranks
from multiproc.verdicts import error_of, gist, ones, set_timeout
from torch_npu._C._distributed_c10d import _dump_hccl_trace_json
from torch_npu.cli import main
from torch_npu.distributed import watchdog


def recorded():
    return json.loads(_dump_hccl_trace_json())["entries"]


def sites_of(call):
    before = len(recorded())
    call()
    torch.npu.synchronize()
    return {
        (frame["filename"], frame["line"])
        for entry in recorded()[before:]
        for frame in entry["frames"]
    }


def place_of(function, offset=0):
    return function.__code__.co_filename, function.__code__.co_firstlineno + offset


def public_calls(rank):
    peer, world = 1 - rank, dist.group.WORLD
    one, two, parts = ones(2), ones(4), [ones(2), ones(2)]
    at_root = parts if rank == 0 else None
    swap = [dist.P2POp(dist.isend, one, peer), dist.P2POp(dist.irecv, two[:2], peer)]
    mesh = DeviceMesh.from_group(world, "npu")
    managed = contextlib.contextmanager(lambda: (yield))()
    return [
        lambda: dist.all_reduce(one),
        lambda: dist.all_reduce_coalesced(parts),
        lambda: dist.broadcast(one, 0),
        lambda: dist.reduce(one, 0),
        lambda: dist.all_gather(parts, one),
        lambda: dist.all_gather_single(two, one),
        lambda: dist.all_gather_into_tensor(two, one),
        lambda: dist.distributed_c10d._all_gather_base(two, one),
        lambda: dist.reduce_scatter(one, parts),
        lambda: dist.reduce_scatter_single(one, two),
        lambda: dist.reduce_scatter_tensor(one, two),
        lambda: dist.distributed_c10d._reduce_scatter_base(one, two),
        lambda: dist.gather(one, at_root),
        lambda: dist.scatter(one, at_root),
        lambda: dist.all_to_all(parts, [ones(2), ones(2)]),
        lambda: dist.all_to_all_single(two, ones(4)),
        lambda: dist.barrier(),
        lambda: dist.batch_isend_irecv(swap),
        lambda: (dist.send if rank else dist.recv)(one, peer),
        lambda: (dist.isend if rank else dist.irecv)(one, peer).wait(),
        lambda: (dist.send_object_list if rank else dist.recv_object_list)([1], peer),
        lambda: dist.all_gather_object([1, 2], 1),
        lambda: dist.gather_object(1, at_root and [1, 2]),
        lambda: dist.broadcast_object_list([1]),
        lambda: dist.scatter_object_list([1], [1, 2]),
        lambda: torch_npu.distributed.all_gather_into_tensor_uneven(two, one),
        lambda: torch_npu.distributed.reduce_scatter_tensor_uneven(one, two),
        lambda: functional.all_reduce(one, "sum", world).wait(),
        lambda: functional.broadcast(one, 0, world).wait(),
        lambda: functional.all_gather_tensor(one, 0, world).wait(),
        lambda: functional.reduce_scatter_tensor(two, "sum", 0, world).wait(),
        lambda: functional.all_to_all_single(two, None, None, world).wait(),
        lambda: DTensor.from_local(one, mesh, [Partial()]).full_tensor(),
        lambda: managed(dist.all_reduce)(one),
        lambda: functools.singledispatch(dist.all_reduce)(one),
        lambda: getattr(warnings, "deprecated", typing_extensions.deprecated)("")(dist.barrier)(),
    ]


def test_every_call_is_placed_at_the_users_line(tmp_path):
    # A user's files may be named like the ones that are passed over.
    own = [tmp_path / name for name in ("contextlib.py", "typing_extensions.py", "torch/nn.py")]
    (tmp_path / "torch").mkdir()
    for file in own:
        file.write_text("import torch\ntorch.distributed.barrier()\n")

    def body(me):
        warnings.simplefilter("ignore")
        for call in public_calls(me.rank):
            assert sites_of(call) == {place_of(call)}, place_of(call)
        for file in own:
            assert sites_of(functools.partial(runpy.run_path, str(file))) == {(str(file), 2)}

        model = torch.nn.Identity()
        model.forward = dist.all_reduce
        for _ in range(40):
            model = torch.nn.Sequential(model)
        call = lambda: model(ones())  # noqa: E731
        assert sites_of(call) == {place_of(call)}

        with ThreadPoolExecutor() as pool:
            ((file, _),) = sites_of(lambda: pool.submit(dist.barrier).result())
        assert "/torch/distributed/" in file

    run_ranks(body, 2)


@pytest.mark.long
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_collective_is_placed_in_the_users_function(backend):
    def body(me):
        def step(data):
            return functional.all_reduce(data, "sum", dist.group.WORLD)

        compiled = torch.compile(step, backend=backend, fullgraph=True)
        (site,) = sites_of(lambda: compiled(ones()))
        assert site in (place_of(step), place_of(step, 1))

    run_ranks(body, 1)


def test_the_last_known_call_is_not_that_of_a_destroyed_group(env):
    def body(me):
        old = dist.new_group()
        dist.broadcast(ones(), 0, old)
        dist.destroy_process_group(old)
        quiet_period(0.1)  # More than a call takes, so that an age that stood still would show.
        dist.all_reduce(ones())
        line = sys._getframe().f_lineno - 1
        torch.npu.synchronize()
        quiet_period(0.1)
        me.meet("healthy")
        if me.rank == 1:
            stall_until_killed()
        set_timeout(0.5)
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            assert main(["status", "--json"]) == 0
        jobs = {job["job"]: job for job in json.loads(shown.getvalue())["jobs"]}
        assert jobs[watchdog.status()["job"]]["ranks"][1]["operation"] == "all_reduce"
        return error_of(dist.barrier), line

    error, line = run_ranks(body, 2, env=env, killed=[1])[0]
    assert gist(error) == ("stalled", [1])
    assert f"last known call was all_reduce(4 x float32, SUM) at <dynamic-code>:{line} " in error


def test_a_stall_deep_in_torch_shows_the_users_frame(env):
    def train():
        model = torch.nn.Identity()
        model.forward = time.sleep  # A helper's frame would be the user's innermost one.
        for _ in range(20):
            model = torch.nn.Sequential(model)
        model(3600)

    def body(me):
        me.meet("healthy")
        set_timeout(1)
        return train() if me.rank == 1 else error_of(dist.barrier)

    assert " in train\n" in run_ranks(body, 2, env=env, killed=[1])[0]
