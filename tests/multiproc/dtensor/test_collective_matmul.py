"""The three products with a collective, beside the unsharded product."""

import torch
import torch.distributed as dist
from ops.fused.cases import assert_passes_opcheck, assert_refused, case, fixed, leaf
from torch.distributed.tensor import Replicate, Shard, init_device_mesh

import torch_npu
from multiproc.dtensor.test_dtensor import Recorder, assert_same, spread
from multiproc.harness import run_ranks
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

R, S0, S1 = Replicate(), Shard(0), Shard(1)


def name_of(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def named_group(name):
    options = ProcessGroupHCCL.Options()
    options.hccl_config = {"group_name": name}
    return dist.new_group(pg_options=options)


def leaves(*shapes):
    return case("", *(leaf(*shape) for shape in shapes)).to("npu", torch.float64).args


def test_parallel_layers_follow_the_whole_ones():
    def body(me):
        torch.manual_seed(0)
        group = dist.new_subgroups(2)[0]
        hcom, rank = name_of(group), group.rank()
        whole = x, w1, b1, w2, b2, w3, b3, x3 = leaves(
            (4, 3), (3, 6), (6,), (6, 4), (4,), (4, 5), (5,), (2, 2, 5)
        )
        weights = fixed(4, 4).double().npu(), fixed(2, 2, 5).double().npu()
        expected = (x @ w1 + b1).sin() @ w2 + 2 * b2, w2[:4].view(2, 2, 4) @ w3 + 2 * (b3 + x3)
        expected_grads = torch.autograd.grad(expected, whole, weights)

        def mine(tensor, dim):
            return tensor.chunk(2, dim)[rank]

        hidden, gathered = torch_npu.npu_all_gather_base_mm(
            mine(x, 0), mine(w1, 1), hcom, 2, bias=mine(b1, 0)
        )
        rows = torch_npu.npu_mm_reduce_scatter_base(hidden.sin(), mine(w2, 0), hcom, 2, bias=b2)
        left = mine(w2[:4].view(2, 2, 4), 2)
        total = torch_npu.npu_mm_all_reduce_base(left, mine(w3, 0), hcom, bias=b3, x3=x3)
        torch.testing.assert_close((gathered, rows, total), (x, mine(expected[0], 0), expected[1]))
        grads = torch.autograd.grad((rows, total), whole, (mine(weights[0], 0), weights[1]))
        grads = [each.clone() for each in grads]
        for grad in grads:
            dist.all_reduce(grad, group=group)
        torch.testing.assert_close(grads, list(expected_grads))

        with torch.autocast("npu", torch.bfloat16):
            factors = x.float(), w1.float()
            result, nothing = torch_npu.npu_all_gather_base_mm(
                *factors, hcom, 2, gather_output=False
            )
        torch.testing.assert_close(result, torch.matmul(*factors).repeat(2, 1))
        assert nothing.numel() == 0

    run_ranks(body, 4)


def test_on_dtensors_each_is_a_product_that_needs_no_other_collective():
    def body(me):
        torch.manual_seed(0)
        mesh = init_device_mesh("npu", (2, 2))
        hcom = name_of(mesh.get_group(1))

        def gather(x, w, bias):
            return torch_npu.npu_all_gather_base_mm(x, w, hcom, 2, bias=bias)[0]

        def scatter(x, w, bias):
            return torch_npu.npu_mm_reduce_scatter_base(x, w, hcom, 2, bias=bias)

        def reduce(x, w, bias):
            return torch_npu.npu_mm_all_reduce_base(x, w, hcom, bias=bias)

        whole = x, w, bias = leaves((4, 3), (3, 5), (5,))
        expected = x @ w + bias
        expected = expected, torch.autograd.grad(expected.sin().sum(), whole)
        for function, inputs, output in [
            (gather, [S0, R, R], R),
            (gather, [S0, S1, S0], S1),
            (scatter, [S1, S0, R], S0),
            (reduce, [S1, S0, R], R),
        ]:
            for outer in R, S0:
                sharded = [spread(t, mesh, [outer, p]) for t, p in zip(whole, inputs, strict=True)]
                with Recorder() as recorder:
                    result = function(*sharded)
                assert result.placements == (R, output)
                assert (recorder.collectives() == []) == (outer == R)
                assert_same((result, torch.autograd.grad(result.sin().sum(), sharded)), expected)
                with torch.inference_mode():
                    assert_same(function(*sharded), expected[0])

        x, w = (spread(each, mesh, [R, R]) for each in whole[:2])
        assert_refused(
            [
                (case("all_gather_base_mm", x[:3], w, hcom, 2), "3 rows cannot be split", 1),
                (case("mm_all_reduce_base", x, w, name_of(dist.group.WORLD)), "no dimension of", 1),
                (case("mm_all_reduce_base", x, whole[1], hcom), "DTensors of one mesh", 1),
            ]
        )

    run_ranks(body, 4)


def test_opcheck_names_and_bad_arguments():
    def body(me):
        torch.manual_seed(0)
        hcom = name_of(named_group("tensor parallel"))
        x, w, bias = leaf(4, 3), leaf(3, 5), leaf(5)
        for op, size in (
            ("mm_all_reduce_base", ()),
            ("all_gather_base_mm", [2]),
            ("mm_reduce_scatter_base", [2]),
        ):
            assert_passes_opcheck(case(op, x, w, hcom, *size, bias=bias), devices=["npu"])

        x, w = x.npu(), w.npu()
        twins = [name_of(named_group("twin")) for _ in range(2)]
        assert_refused(
            [
                (case("mm_all_reduce_base", x, w, "unknown"), "no group is named 'unknown'", 8),
                (case("mm_all_reduce_base", x, w, twins[0]), "2 groups are named 'twin'", 3),
                (case("mm_all_reduce_base", x, w, hcom, reduce_op="max"), "reduce_op", 3),
                (case("mm_all_reduce_base", x, w, hcom, dequant_scale=x), "dequant_scale", 7),
                (case("mm_all_reduce_base", x, w, hcom, x3=x), "x3 must have shape [4, 5]", 1),
                (case("mm_all_reduce_base", x, x, hcom), "cannot be multiplied", 1),
                (case("all_gather_base_mm", x, w, hcom, 4), "has 2 ranks, not 4", 3),
                (case("all_gather_base_mm", x, w, hcom, 2, gather_index=1), "gather_index", 7),
                (case("all_gather_base_mm", x, w, hcom, 2, comm_mode="dma"), "comm_mode", 3),
                (case("mm_reduce_scatter_base", x[:3], w, hcom, 2), "3 rows cannot be split", 1),
                (case("mm_reduce_scatter_base", x, w, hcom, 0), "must be positive", 3),
                (case("mm_reduce_scatter_base", x, w, hcom, 2, comm_turn=1), "comm_turn", 7),
            ]
        )

    run_ranks(body, 2)
