"""Every collective gives the right data, on one node and across several."""

import itertools

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import torch_npu
from multiproc.harness import run_ranks
from multiproc.reference import LAYOUTS, Calls, assert_equal, reduced, values

pytestmark = pytest.mark.both_drivers

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32,
            torch.int64, torch.uint64]  # fmt: skip
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TOO_WIDE_FOR_HCCL = [torch.uint64, torch.float64, torch.complex128]
# Nothing, a descriptor's payload and just past it, and several frames with a ragged end.
COUNTS = [0, 1, 67, 4096, 4097, 300_001]

on_each_layout = pytest.mark.parametrize("nodes", LAYOUTS)


def run_on(nodes, function, **options):
    return run_ranks(function, len(nodes), nodes=nodes, **options)


@on_each_layout
@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective_at_every_size(nodes, async_op):
    def body(me):
        for salt, (count, name) in enumerate(itertools.product(COUNTS, Calls.NAMES)):
            work, output, expected = getattr(Calls(count, salt=salt, async_op=async_op), name)()
            assert (work is not None) == async_op
            if async_op:
                assert work.wait()
            assert torch.equal(output.cpu(), expected), (name, count)

    run_on(nodes, body)


@pytest.mark.host_only
@pytest.mark.parametrize("nodes", ["aabb", "abca"])
def test_an_all_to_all_mixes_pieces_in_frames_with_pieces_from_rank_to_rank(nodes):
    def piece(source, destination):
        count = [0, 5, 131_071, 131_072, 200_001][(2 * source + destination) % 5]  # 512 KiB.
        count = 2**24 + 3 if (source, destination) == (2, 0) else count  # Two messages.
        return torch.arange(count, dtype=torch.int32) + 1000 * source + destination

    def body(me):
        inputs = [piece(me.rank, peer).npu() for peer in range(me.size)]
        expected = [piece(peer, me.rank) for peer in range(me.size)]
        outputs = [torch.zeros_like(each).npu() for each in expected]
        dist.all_to_all(outputs, inputs)
        assert torch.equal(torch.cat(outputs).cpu(), torch.cat(expected))

    run_on(nodes, body)


@pytest.mark.parametrize(
    ("nodes", "instructions"),
    [
        ("aaa", ""),
        *(
            pytest.param(*case, marks=pytest.mark.host_only)
            for case in [("aaa", "default"), ("aaa", "avx2"), ("aab", ""), ("abc", "")]
        ),
    ],
)
def test_every_reduction_on_every_dtype(nodes, instructions):
    exact = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
    cases = [
        *itertools.product([torch.bool, *INTEGERS, *FLOATS], exact),
        *itertools.product(FLOATS, [ReduceOp.AVG]),
        *itertools.product([torch.complex64, torch.complex128], [*exact[:2], ReduceOp.AVG]),
    ]

    def body(me):
        for (dtype, op), count in itertools.product(cases, [3 * 7, 3 * 7001]):
            inputs = [values(rank, count, dtype) for rank in range(me.size)]
            expected = reduced(inputs, op)
            share = torch.empty(count // 3, dtype=dtype, device="npu")
            data = inputs[me.rank].npu()
            hccl_lacks_it = dtype in TOO_WIDE_FOR_HCCL or (
                dtype.is_complex and op == ReduceOp.PRODUCT
            )
            if hccl_lacks_it and torch_npu.driver_name() == "cann":
                with pytest.raises(NotImplementedError, match="is not supported for"):
                    dist.reduce_scatter_single(share, data, op)
                continue
            dist.reduce_scatter_single(share, data, op)
            torch.testing.assert_close(share.cpu(), expected.chunk(3)[me.rank], msg=f"{dtype} {op}")
            if dtype.is_complex and op == ReduceOp.PRODUCT:
                continue  # torch's all_reduce refuses it for every backend.
            dist.all_reduce(data, op)
            torch.testing.assert_close(data.cpu(), expected, msg=f"{dtype} {op}")

    run_on(nodes, body, env={"ATEN_CPU_CAPABILITY": instructions})


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_booleans_stay_zero_or_one(nodes):
    def body(me):
        rows = torch.tensor([[False, False, True, True], [False, True, False, True]])
        either, both = [0, 1, 1, 1], [0, 0, 0, 1]
        ops = {
            ReduceOp.SUM: either,
            ReduceOp.MAX: either,
            ReduceOp.MIN: both,
            ReduceOp.PRODUCT: both,
        }
        for op, expected in ops.items():
            data = rows[me.rank].npu()
            dist.all_reduce(data, op)
            assert data.dtype == torch.bool
            assert data.cpu().view(torch.uint8).tolist() == expected

    run_on(nodes, body)


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_any_dtype_can_be_moved(nodes):
    def body(me):
        for dtype in (torch.bool, torch.float8_e4m3fn, torch.complex32, torch.complex128,
                      torch.float4_e2m1fn_x2, torch.bits16):  # fmt: skip
            raw = [(values(rank, 32, torch.uint8) > 1).to(torch.uint8) for rank in range(2)]
            gathered = torch.empty(64, dtype=torch.uint8, device="npu")
            dist.group.WORLD._allgather_base(
                gathered.view(dtype), raw[me.rank].npu().view(dtype)
            ).wait()
            assert_equal(gathered, torch.cat(raw))

    run_on(nodes, body)


@pytest.mark.parametrize("nodes", ["aa", "ab"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_premul_sum_scales_each_rank_and_leaves_the_input(nodes, dtype):
    def body(me):
        data = torch.full((8,), me.rank + 1.0, dtype=dtype, device="npu")
        share = torch.empty(4, dtype=dtype, device="npu")
        dist.reduce_scatter_single(share, data, torch_npu.distributed._make_hccl_premul_sum(0.25))
        assert share.tolist() == [0.75] * 4
        assert data.tolist() == [me.rank + 1] * 8
        own_factor = torch.tensor([10.0 if me.rank else 0.5], dtype=dtype, device="npu")
        dist.all_reduce(data, ReduceOp.PREMUL_SUM(own_factor))
        assert data.tolist() == [20.5] * 8

    run_on(nodes, body)


@pytest.mark.parametrize("count", [100, 200_003])
@pytest.mark.host_only
def test_a_node_reduces_in_rank_order_and_half_precision_in_fp32(count):
    def body(me):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            inputs = torch.randn(5, count, generator=torch.Generator().manual_seed(0)).to(dtype)
            expected = inputs[0].float()
            for row in inputs[1:]:
                expected = expected + row.float()
            data = inputs[me.rank].npu()
            dist.all_reduce(data)
            assert_equal(data, expected.to(dtype))

    run_ranks(body, 5)


@pytest.mark.parametrize("nodes", ["aabb", "abacb"])
@pytest.mark.host_only
def test_across_nodes_every_rank_gets_the_same_bits_every_time(nodes):
    def body(me):
        mine = torch.randn(400_003, generator=torch.Generator().manual_seed(me.rank))
        first, second = mine.npu(), mine.npu()
        dist.all_reduce(first)
        dist.all_reduce(second)
        assert torch.equal(first, second)
        # In bf16 each of these ones would vanish beside the 256, on one node or between two.
        small = torch.tensor([256.0 if me.rank == 0 else 1.0], dtype=torch.bfloat16, device="npu")
        dist.all_reduce(small)
        assert small.item() == 260
        return first.cpu().numpy().tobytes()

    assert len(set(run_on(nodes, body))) == 1


@pytest.mark.parametrize("nodes", ["aaa", "aab"])
def test_inputs_may_overlap_outputs(nodes):
    def body(me):
        for count in (5, 100_000):
            inputs = [values(rank, 3 * count) for rank in range(3)]
            pieces = [each.chunk(3) for each in inputs]
            for place in (me.rank, (me.rank + 1) % 3):
                data = inputs[me.rank].npu()
                dist.reduce_scatter_single(data.chunk(3)[place], data)
                assert_equal(data.chunk(3)[place], sum(each[me.rank] for each in pieces))
                data = inputs[me.rank].npu()
                dist.all_gather_single(data, data.chunk(3)[place])
                shift = place - me.rank
                assert_equal(data, torch.cat([pieces[r][(r + shift) % 3] for r in range(3)]))
            data = inputs[me.rank].npu()
            dist.all_to_all_single(data, data)
            assert_equal(data, torch.cat([each[me.rank] for each in pieces]))

    run_on(nodes, body)


@pytest.mark.parametrize("nodes", ["aaa", "aab"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_coalesced_and_older_spellings(nodes):
    def body(me):
        def fresh():
            return [torch.full((3 * n,), me.rank + 1.0, device="npu") for n in (1, 9000)]

        sums = fresh()
        dist.all_reduce_coalesced(sums)
        with dist._coalescing_manager(device=torch.device("npu"), async_ops=True) as block:
            for each in sums:
                dist.all_reduce(each)
        block.wait()
        assert [each.unique().item() for each in sums] == [18, 18]

        inputs, outputs = fresh(), [torch.empty(n, device="npu") for n in (1, 9000)]
        with dist._coalescing_manager():
            for output, source in zip(outputs, inputs, strict=True):
                dist.reduce_scatter_tensor(output, source)
        with dist._coalescing_manager():
            for output, source in zip(inputs, outputs, strict=True):
                dist.all_gather_into_tensor(output, source)
        assert [each.unique().item() for each in inputs] == [6, 6]

        lists = [fresh() for _ in range(3)]
        dist.all_gather_coalesced(lists, fresh())
        assert [[each.unique().item() for each in row] for row in lists] == [[1, 1], [2, 2], [3, 3]]

    run_on(nodes, body)


def test_a_call_in_a_coalescing_block_can_be_awaited_only_after_it():
    def body(me):
        def functional_sum(tensor):
            return functional.all_reduce(tensor, "sum", dist.group.WORLD)

        data, sent = (torch.full((2,), me.rank + 1.0, device="npu") for _ in range(2))
        with dist._coalescing_manager(device=data.device, async_ops=True):
            total, too_early = functional_sum(data), functional_sum(data)
            work = dist.broadcast(data, 1, async_op=True)
            dist.recv(sent, 0) if me.rank else dist.send(sent, 1)
            with pytest.raises(RuntimeError, match="block has not ended"):
                too_early.wait()
        assert work.wait() and data.tolist() == [2, 2] and sent.tolist() == [1, 1]
        assert total.wait().tolist() == [3, 3]

        for bad in torch.ones(2), data.to(torch.float8_e5m2):
            with (
                pytest.raises(RuntimeError, match=r"CPU tensor|not supported for float8"),
                dist._coalescing_manager(device=data.device),
            ):
                refused = functional_sum(bad)
            with pytest.raises(RuntimeError, match="or has failed"):
                refused.wait()

    run_on("aa", body)


@pytest.mark.parametrize("nodes", ["aaa", "aab"])
def test_object_collectives(nodes):
    def body(me):
        everything = [{"rank": rank, "text": "é" * 10**rank} for rank in range(3)]
        gathered = [None] * 3
        dist.all_gather_object(gathered, everything[me.rank])
        assert gathered == everything
        at_root = [None] * 3 if me.rank == 1 else None
        dist.gather_object(everything[me.rank], at_root, dst=1)
        assert at_root == (everything if me.rank == 1 else None)
        shared = everything if me.rank == 2 else [None] * 3
        dist.broadcast_object_list(shared, src=2)
        assert shared == everything
        mine = [None]
        dist.scatter_object_list(mine, everything, src=0)
        assert mine == [everything[me.rank]]
        if me.rank == 0:
            dist.send_object_list(["hello"], dst=2)
        if me.rank == 2:
            assert dist.recv_object_list(mine, src=0) == 0
            assert mine == ["hello"]

    run_on(nodes, body)


def test_functional_collectives():
    def body(me):
        world = dist.group.WORLD
        data = torch.arange(4.0, device="npu") + 10 * me.rank
        assert functional.all_reduce(data, "avg", world).tolist() == [5, 6, 7, 8]
        assert functional.broadcast(data, 1, world).tolist() == [10, 11, 12, 13]
        assert functional.all_gather_single(data[:1], 0, world).tolist() == [0, 10]
        assert (
            functional.reduce_scatter_single(data, "sum", 0, world).tolist()
            == [[10, 12], [14, 16]][me.rank]
        )
        swapped = functional.all_to_all_single(data, None, None, world)
        assert swapped.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][me.rank]
        sums = functional.all_reduce_coalesced([data, data[:1]], "sum", world)
        assert [each.tolist() for each in sums] == [[10, 12, 14, 16], [10]]
        assert data.tolist() == [10 * me.rank + i for i in range(4)]

    run_ranks(body, 2)


def test_barrier_holds_a_rank_until_all_have_come():
    def body(me):
        dist.barrier()  # The first may block, to connect.
        if me.rank == 0:
            work = dist.barrier(async_op=True)
            assert not work.is_completed()
            me.announce("zero is in")
            work.wait()
        else:
            me.wait_for("zero is in")
            me.store.add("late ranks", 1)
            dist.barrier()
        assert me.store.add("late ranks", 0) == 2

    run_on("aab", body)


@pytest.mark.parametrize("nodes", ["aa", "ab"])
@pytest.mark.host_only
@pytest.mark.slow
def test_more_elements_than_fit_in_32_bits(nodes):
    count = 2**31 + 10
    assert psutil.virtual_memory().available > 5 * 2**30, "this test needs 5 GiB of memory"

    def body(me):
        data = torch.full((count,), me.rank + 1, dtype=torch.int8, device="npu")
        data[-1] = 20 + me.rank
        dist.all_reduce(data)
        assert [each.item() for each in data[:-1].aminmax()] == [3, 3]
        assert data[-1] == 41
        data[-3:] = me.rank
        dist.send(data, 0) if me.rank else dist.recv(data, 1)
        assert data[-4:].tolist() == [3, 1, 1, 1]

    run_on(nodes, body)
