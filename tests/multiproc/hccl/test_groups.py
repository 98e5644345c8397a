"""Making, configuring and destroying groups."""

import contextlib
import gc
import os
import random
import re
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from programs import eventually

from multiproc.harness import run_ranks
from multiproc.reference import assert_group_works
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu.distributed import all_gather_into_tensor_uneven

NPU = torch.device("npu")


def backend_of(group):
    return group._get_backend(NPU)


def options_with(**config):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = config
    return options


@pytest.mark.parametrize("nodes", ["aaaa", "aabb"])
def test_subgroups_speak_in_global_ranks(nodes):
    def body(me):
        for members in ([0, 1], [1, 3], [2], [0, 2, 3]):
            group = dist.new_group(members)
            data = torch.tensor([me.rank], device="npu")
            if me.rank not in members:
                with pytest.warns(UserWarning, match="outside the group"):
                    assert all_gather_into_tensor_uneven(data, data, group=group) is None
                continue
            assert_group_works(group)
            dist.broadcast(data, members[-1], group)
            assert data.item() == members[-1]
        group = dist.new_group([2, 3])
        me.meet("healthy")
        if me.rank >= 2:
            with pytest.raises(dist.DistBackendError, match=r"rank 3 called all_reduce\(3 x"):
                dist.all_reduce(torch.ones(me.rank, device="npu"), group=group)

    run_ranks(body, 4, nodes=nodes)


@pytest.mark.parametrize("nodes", ["aaaa", "abab"])
@pytest.mark.parametrize("backend", ["hccl", "cpu:gloo,npu:hccl"])
def test_split_group(nodes, backend):
    def body(me):
        torch.npu.set_device(me.rank)
        me.init(backend, device_id=torch.device("npu", me.rank))
        half = dist.split_group(split_ranks=[[0, 1], [2, 3]])
        assert dist.get_process_group_ranks(half) == [[0, 1], [2, 3]][me.rank // 2]
        assert_group_works(half)
        some = dist.split_group(split_ranks=[[1, 2, 3]])
        assert isinstance(some, dist.ProcessGroup) == (me.rank != 0)
        if me.rank != 0:
            assert_group_works(some)
        pair = dist.new_group([0, 3])
        if me.rank in (0, 3):
            assert_group_works(pair)

    run_ranks(body, 4, nodes=nodes, init=False)


def test_gloo_and_hccl_in_one_group():
    def body(me):
        torch.npu.set_device(me.rank)
        me.init("cpu:gloo,npu:hccl")
        on_cpu = torch.ones(2)
        dist.all_reduce(on_cpu)
        assert on_cpu.tolist() == [2, 2]
        assert_group_works()
        dist.barrier()
        assert isinstance(backend_of(dist.group.WORLD), ProcessGroupHCCL)

    run_ranks(body, 2, init=False)


def test_hccl_is_the_default_and_a_first_barrier_finds_the_ranks_device():
    def body(me):
        assert dist.is_hccl_available()
        me.init(None)
        dist.barrier()
        data = torch.ones(1, device=f"npu:{me.rank}")
        dist.all_reduce(data)
        assert data.item() == 3

    run_ranks(body, 3, init=False)


def test_the_backend_can_be_built_by_hand():
    def body(me):
        backend = ProcessGroupHCCL(me.store, me.rank, me.size, timedelta(seconds=60))
        data = torch.ones(2, device=f"npu:{me.rank}")
        work = backend.allreduce([data])
        work.wait()
        assert work.result()[0].tolist() == [2, 2]
        assert (backend.name(), backend._get_sequence_number_for_group()) == ("hccl", 1)

    run_ranks(body, 2, init=False)


def test_options_and_names():
    def body(me):
        options = options_with(group_name="experts", hccl_buffer_size=64)
        named = backend_of(dist.new_group(pg_options=options, timeout=timedelta(seconds=77)))
        assert named.options.hccl_config == {"group_name": "experts", "hccl_buffer_size": 64}
        assert named.options._timeout == timedelta(seconds=77)
        assert named.get_hccl_comm_name(me.rank, init_comm=False) == ""
        assert named.get_hccl_comm_name(me.rank) == "experts"

        world = backend_of(dist.group.WORLD)
        assert 0 != world.get_hccl_comm(me.rank) != named.get_hccl_comm(me.rank)
        name = world.get_hccl_comm_name(me.rank)
        for refused in (lambda: world.get_hccl_comm_name(-1), lambda: world._set_hccl_comm_name(""),
                        lambda: world._set_hccl_comm_name("another")):  # fmt: skip
            with pytest.raises(RuntimeError, match="ERR02003"):
                refused()

        assert (
            world.get_coll_stream_id(NPU) == world.get_p2p_stream_id(NPU, 1 - me.rank, False) == -1
        )
        dist.barrier(async_op=True).wait()
        assert world.get_coll_stream_id(NPU) == world._get_stream_id() > 0
        return name

    first, second = run_ranks(body, 2)
    assert first == second != ""


def test_bad_options():
    def body(me):
        with pytest.raises(TypeError, match=r"ProcessGroupHCCL\.Options"):
            dist.new_group(pg_options={"hccl_buffer_size": 1})
        for config, code in (
            ({"hccl_buffer_size": "big"}, "ERR02002"),
            ({"hccl_algo": 1}, "ERR02002"),
            ({"hccl_buffer_size": 1.5}, "ERR02002"),
            ({"qos_service_level": 8}, "ERR02003"),
        ):
            group = dist.new_group(pg_options=options_with(**config))
            with pytest.raises(RuntimeError, match=f"{next(iter(config))}(?s:.*){code}"):
                assert_group_works(group)
        assert_group_works(dist.new_group(pg_options=options_with(no_such_key=1)))

    run_ranks(body, 1)


def resources():
    """Counts what a group could leak."""
    gc.collect()
    process = psutil.Process()
    return {
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "mappings": sum("torch_npu" in each.path for each in process.memory_maps(grouped=False)),
        "bytes": torch.npu.memory_allocated(),
    }


def settled_resources():
    """Waits for idle workers, and for threads that end a moment after their group."""
    names = []

    def have_ended():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names[:] = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
            return not any(name.startswith(("npu-", "hccl-")) for name in names)

    eventually(have_ended, lambda: f"the groups' threads to end, among {names}")
    return resources()


@pytest.mark.parametrize("nodes", ["aaa", "aab"])
def test_groups_come_and_go_in_any_order_without_a_leak(nodes):
    def cycle(me, seed):
        me.init()
        assert_group_works()
        groups = [dist.new_group() for _ in range(3)]
        works = [dist.barrier(group, async_op=True) for group in groups]
        for group in groups:
            assert_group_works(group)
            ring = [dist.isend(torch.ones(2, device="npu"), (me.rank + 1) % 3, group),
                    dist.irecv(torch.ones(2, device="npu"), (me.rank - 1) % 3, group)]  # fmt: skip
            for work in ring:
                work.wait()
        for group in random.Random(seed * 3 + me.rank).sample(groups, 3):
            dist.destroy_process_group(group)
        dist.destroy_process_group()
        return works

    def body(me):
        torch.npu.set_device(me.rank)
        kept = cycle(me, 0)  # Work objects must not keep a destroyed group's resources either.
        before = settled_resources()
        for seed in range(1, 9):
            kept += cycle(me, seed)
        after = settled_resources()
        assert all(after[name] <= before[name] for name in before), (before, after)
        me.meet("counted")

    run_ranks(body, 3, nodes=nodes, init=False)


def test_a_group_leaves_no_keys_and_ignores_those_of_a_failed_attempt():
    def body(me):
        torch.npu.set_device(me.rank)
        me.meet("start")
        for loner in range(2):
            if me.rank == loner:
                with pytest.raises(dist.DistBackendError, match="timed out"):
                    ProcessGroupHCCL(me.store, me.rank, me.size, timedelta(seconds=0.2))
            me.meet(f"attempt {loner}")
        for attempt in range(3):
            backend = ProcessGroupHCCL(me.store, me.rank, me.size)
            backend.barrier().wait()
            me.meet(f"made {attempt}")
            left = [key for key in me.store.list_keys() if "test/" not in key]
            assert len(left) <= 1, left  # A reply to the failed attempt's greeting.
            me.meet(f"listed {attempt}")

    run_ranks(body, 2, init=False)


def test_a_destroyed_group_says_so():
    def body(me):
        backend = backend_of(dist.group.WORLD)
        dist.destroy_process_group()
        with pytest.raises(dist.DistBackendError, match="has been destroyed"):
            backend.allreduce([torch.ones(1, device="npu")])

    run_ranks(body, 1)


def test_shared_memory_is_private_and_only_the_board_has_a_name():
    def body(me):
        assert_group_works()
        modes = {}
        for path in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):  # Other threads open and close files.
                if "torch_npu" in (name := os.readlink(path)):
                    modes[name] = path.stat().st_mode
        assert modes and all(re.search("^/memfd:|/boards/", name) for name in modes)
        assert all(mode & 0o077 == 0 for mode in modes.values())
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"]

    run_ranks(body, 3, nodes="aab", env={"GLOO_SOCKET_IFNAME": ""})


def test_unused_groups_keep_no_descriptors_in_flight():
    """The kernel limits how many a user has in flight to the limit on open files."""

    def in_flight():
        texts = []
        for info in Path("/proc/self/fdinfo").iterdir():
            with contextlib.suppress(FileNotFoundError):
                texts.append(info.read_text())
        counts = re.findall(r"scm_fds: (\d+)", "".join(texts))
        assert counts
        return sum(map(int, counts))

    def body(me):
        groups = [dist.new_group(device_id=torch.device("npu", me.rank)) for _ in range(4)]
        for group in groups[:2]:
            dist.all_reduce(torch.ones(1, device="npu"), group=group)
        me.meet("made")
        count = in_flight()
        me.meet("counted")
        return count

    assert run_ranks(body, 3) == [0, 0, 0]


def test_the_options_say_which_group_it_is():
    def body(me):
        group = dist.new_group([1, 2])
        if me.rank > 0:
            options = group._get_backend(torch.device("npu")).options
            return options.global_ranks_in_group, options.group_id == group.group_name

    assert run_ranks(body, 3) == [None, ([1, 2], True), ([1, 2], True)]
