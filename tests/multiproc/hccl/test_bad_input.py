"""A bad call raises before anything is enqueued, and the group stays usable."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp, ReduceOp
from torch.nn.parallel import DistributedDataParallel

from multiproc.harness import run_ranks
from multiproc.reference import assert_group_works
from torch_npu.distributed import all_gather_into_tensor_uneven, reduce_scatter_tensor_uneven


def npu(*size, dtype=None, device="npu"):
    return torch.ones(size, dtype=dtype, device=device)


def freed():
    tensor = npu(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def expanded():
    return npu(4).expand(4, 4)


def batch(*tensors):
    return dist.batch_isend_irecv([P2POp(dist.isend, tensor, 1) for tensor in tensors])


BAD_CALLS = [
    (
        lambda: dist.all_reduce(torch.ones(2)),
        r"CPU tensor.*\.npu\(\).*cpu:gloo,npu:hccl(?s:.*)ERR02002",
    ),
    (lambda: dist.all_reduce(torch.ones(2).to_sparse()), r"sparse.*to_dense(?s:.*)ERR02002"),
    (lambda: dist.all_gather_single(npu(4), torch.ones(2)), "on the NPU, but one is on cpu"),
    (lambda: dist.all_gather_single(npu(4, device="npu:5"), npu(2)), "one device.*npu:0 and npu:5"),
    (lambda: dist.all_reduce(npu(2, device="npu:5")), "uses npu:0 .* npu:5.*set_device"),
    (lambda: dist.recv(expanded(), 1), r"must not be expanded(?s:.*)ERR02002"),
    (lambda: dist.all_reduce(expanded()), "must not be expanded"),
    (lambda: dist.all_gather([npu(4, 4), expanded()], npu(4, 4)), "must not be expanded"),
    (
        lambda: reduce_scatter_tensor_uneven(
            npu(1, dtype=torch.cfloat).conj(), npu(2, dtype=torch.cfloat)
        ),
        "resolve_conj",
    ),
    (lambda: dist.all_reduce(npu(1, dtype=torch.cfloat).conj().imag), "resolve_neg"),
    (lambda: dist.irecv(npu(1, dtype=torch.cfloat).conj().imag, 1), "resolve_neg"),
    (lambda: dist.group.WORLD.allreduce([npu(2, dtype=torch.cfloat).conj()]), "resolve_conj"),
    (lambda: dist.all_reduce(freed()), "storage has been freed"),
    (lambda: dist.all_gather_single(npu(6), npu(2)), "2 elements in the input and 3 in the output"),
    (lambda: dist.all_gather_single(npu(5), npu(2)), "cannot be split equally"),
    (lambda: dist.all_gather_single(npu(4, dtype=torch.int32), npu(2)), "float32 and int32"),
    (lambda: dist.all_gather([npu(2)], npu(2)), "one tensor for each of the 2 ranks"),
    (lambda: dist.reduce_scatter_single(npu(3), npu(4)), "do not fit"),
    (lambda: dist.gather(npu(2), [npu(2), npu(3)], 0), "must have 2 elements"),
    (lambda: dist.scatter(npu(2), [npu(2), npu(3)], 0), "must have 2 elements"),
    (lambda: dist.all_to_all_single(npu(3, 2), npu(3, 2)), "cannot be split equally"),
    (lambda: dist.all_to_all_single(npu(4), npu(4), [2, 2], [2, 1]), "must add up to 4"),
    (lambda: dist.all_to_all_single(npu(4), npu(4), [2, 2], [5, -1]), "must not be negative"),
    (lambda: dist.all_to_all_single(npu(4), npu(4), [4], [4]), "one split size for each"),
    (lambda: all_gather_into_tensor_uneven(npu(5), npu(2), [2, 2]), "must add up to 5"),
    (lambda: reduce_scatter_tensor_uneven(npu(2), npu(5), [3, 2]), "do not fit"),
    (lambda: dist.broadcast(npu(2), 2), r"root must be .* 0 to 1, but is 2(?s:.*)ERR02003"),
    (lambda: dist.reduce(npu(2), -1), "root must be"),
    (lambda: dist.isend(npu(2), 2), "peer must be"),
    (lambda: dist.irecv(npu(2), -3), "peer must be"),
    (lambda: dist.isend(npu(2), 0), "to itself only in a batch"),
    (lambda: dist.batch_isend_irecv([P2POp(dist.isend, npu(2), 0)]), "matching receive"),
    (lambda: dist.recv(npu(2)), r"any source(?s:.*)ERR02007"),
    (lambda: dist.all_reduce(npu(2, dtype=torch.int32), ReduceOp.BAND), r"BAND(?s:.*)ERR02007"),
    (
        lambda: dist.all_reduce(npu(2, dtype=torch.int32), ReduceOp.AVG),
        "AVG is not supported for int32",
    ),
    (lambda: dist.all_reduce(npu(2).to(torch.float8_e5m2)), "SUM is not supported for float8_e5m2"),
    (
        lambda: dist.reduce_scatter_single(
            npu(1, dtype=torch.cfloat), npu(2, dtype=torch.cfloat), ReduceOp.MAX
        ),
        "MAX is not supported for complex64",
    ),
    (lambda: dist.group.WORLD.allreduce([npu(2), npu(2)]), "one tensor per call"),
    # The good first half of these must not be sent either.
    (lambda: batch(npu(2), freed()), "storage has been freed"),
    (lambda: batch(npu(2), torch.ones(2)), "CPU tensor"),
    (lambda: batch(npu(2), npu(2).to_sparse()), "sparse one"),
    (lambda: batch(npu(2), npu(2, device="npu:5")), "one device"),
]


def test_bad_calls_on_one_rank_leave_the_group_usable():
    def body(me):
        for call, message in BAD_CALLS:
            assert_group_works()
            if me.rank == 0:
                with pytest.raises(RuntimeError, match=message) as caught:
                    call()
                assert caught.type is not dist.DistBackendError  # That means a failed group.
        data = torch.full((3,), me.rank + 4, device="npu")
        dist.recv(data, 0) if me.rank else dist.send(data, 1)
        assert data.tolist() == [4, 4, 4]

    run_ranks(body, 2)


@pytest.mark.parametrize("backend", ["hccl", "cpu:gloo,npu:hccl", "gloo"])
def test_sparse_tensors_on_the_device_are_refused_in_any_group(backend):
    def body(me):
        torch.npu.set_device(me.rank)
        me.init(backend)
        calls = [
            dist.all_reduce,
            lambda tensor: dist.broadcast(tensor, 0),
            lambda tensor: dist.all_gather([npu(2, 2), npu(2, 2)], tensor),
            lambda tensor: dist.isend(tensor, 1 - me.rank),
        ]
        for call in calls:
            for tensor in npu(2, 2).to_sparse(), npu(2, 2).to_sparse_csr():
                with pytest.raises(RuntimeError, match=r"sparse one.*to_dense(?s:.*)ERR02002"):
                    call(tensor)
        if backend != "hccl":
            dist.all_reduce(on_cpu := torch.ones(2).to_sparse())
            assert on_cpu.to_dense().tolist() == [2, 2]
        if backend != "gloo":
            assert_group_works()
            model = DistributedDataParallel(torch.nn.Embedding(4, 2, sparse=True, device="npu"))
            with pytest.raises(RuntimeError, match="sparse=False"):
                model(npu(1, dtype=torch.long)).sum().backward()

    run_ranks(body, 2, init=False)


def test_lazy_views_are_read_by_their_values_on_both_devices():
    def body(me):
        torch.npu.set_device(me.rank)
        me.init("cpu:gloo,npu:hccl")
        for device in "cpu", "npu":
            negated = torch.tensor([(me.rank + 1) * 1j], device=device).conj().imag
            dist.all_gather_single(both := torch.zeros(2, device=device), negated)
            dist.recv(both[1:], 0) if me.rank else dist.send(negated, 1)
            assert both.tolist() == [-1, -1 if me.rank else -2]

    run_ranks(body, 2, init=False)


@pytest.mark.parametrize("first_call", ["collective", "transfer"])
def test_two_ranks_on_one_device(first_call):
    def body(me):
        data = npu(2, device="npu:3")
        with pytest.raises(
            dist.DistBackendError, match=r"ranks 0, 1 are both on device 3.*set_device"
        ):
            if first_call == "collective":
                dist.all_reduce(data)
            else:
                dist.recv(data, 0) if me.rank else dist.send(data, 1)
            data.cpu()

    run_ranks(body, 2)


def test_ranks_that_each_see_one_device_are_on_different_ones():
    def body(me):
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = str(me.rank + 2)
        me.init()
        assert_group_works()
        assert torch.npu.device_count() == 1

    run_ranks(body, 2, init=False)


def test_a_malformed_setting_names_the_variable():
    def body(me):
        torch.npu.set_device(me.rank)
        os.environ["MULTI_STREAM_MEMORY_REUSE"] = "4"
        with pytest.raises(
            RuntimeError, match=r"MULTI_STREAM_MEMORY_REUSE='4'.*0 to 3(?s:.*)ERR00003"
        ):
            me.init()
        os.environ["MULTI_STREAM_MEMORY_REUSE"] = " 2\r"
        me.init()
        assert_group_works()

    run_ranks(body, 2, init=False)


def test_a_forked_child_cannot_use_the_group_and_does_not_harm_it():
    def body(me):
        data = npu(2)
        work = dist.all_reduce(data, async_op=True)
        child = os.fork()
        if child == 0:
            status = 1
            try:
                for call in (lambda: dist.all_reduce(data), dist.barrier, work.wait):
                    with pytest.raises(RuntimeError, match="spawn"):
                        call()
                dist.destroy_process_group()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        work.wait()
        assert data.tolist() == [2, 2]
        assert_group_works()

    run_ranks(body, 2)


def test_a_bad_call_in_a_coalescing_block_sends_none_of_it():
    def body(me):
        backend = dist.group.WORLD._get_backend(torch.device("npu"))
        for bad, phrase in (freed(), "freed"), (torch.ones(2), "CPU tensor"):
            if me.rank == 0:
                backend._group_start()
                dist.broadcast(npu(2), 0)
                dist.broadcast(bad, 0)
                with pytest.raises(RuntimeError, match="barrier cannot be part"):
                    dist.barrier()
                with pytest.raises(RuntimeError, match=phrase):
                    backend._group_end()
            assert_group_works()

    run_ranks(body, 2)
