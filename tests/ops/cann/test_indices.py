"""An index out of range is an error, although most of the vendor's kernels would go on."""

import pytest
import torch
import torch.nn.functional as F
from multiproc.harness import run_ranks
from npu.memory.allocations import in_fresh_process

import torch_npu

pytestmark = pytest.mark.cann_only


def embedding_gradient(x, indices):
    return torch.ops.aten.embedding_dense_backward(x, indices, 3, -1, False)


def loss_gradient(x, target):
    return torch.ops.aten.nll_loss_backward(x[0], x, target, None, 0, -100, x.sum())


# Each gets a tensor of 3 by 3 and three indices. With the lowest index that is valid.
USES = [
    ("index_select", 0, lambda x, i: F.embedding(i.int(), x)),
    ("gather", 0, lambda x, i: x.gather(0, i[:, None].expand(3, 3))),
    ("scatter", 0, lambda x, i: x.scatter(1, i[None], 5.0)),
    ("scatter_add", 0, lambda x, i: x.scatter_add(1, i[None], x)),
    ("scatter_reduce", 0, lambda x, i: x.scatter_reduce(1, i[None], x, "mean")),
    ("index_add", 0, lambda x, i: x.index_add(0, i, x)),
    ("index_copy", 0, lambda x, i: x.index_copy(0, i, x)),
    ("index_fill_", -3, lambda x, i: x.index_fill(1, i, 5.0)),
    ("nll_loss2d_forward", 0, lambda x, i: F.nll_loss(x.view(1, 3, 1, 3), i.view(1, 1, 3))),
    ("_cross_entropy", 0, lambda x, i: torch_npu.npu_cross_entropy_loss(x, i)[0]),
    ("npu_moe_token_unpermute", 0, lambda x, i: torch_npu.npu_moe_token_unpermute(x, i)),
    ("index", -3, lambda x, i: x[:, i]),
    ("_index_put_impl_", -3, lambda x, i: x.clone().index_put_([i], x, accumulate=True)),
    ("embedding_dense_backward", 0, embedding_gradient),
    ("nll_loss_forward", 0, lambda x, i: F.cross_entropy(x, i)),
    ("nll_loss_backward", 0, loss_gradient),
]


def test_each_operator_takes_its_whole_range_and_nothing_else(capfd):
    def body():
        x = torch.randn(3, 3)
        for name, lowest, use in USES:
            for wrong in lowest - 1, 3:
                valid = torch.tensor([lowest, 2, 1])
                torch.testing.assert_close(use(x.npu(), valid.npu()).cpu(), use(x, valid))
                with pytest.raises(RuntimeError, match=f"::{name} was given an index out of"):
                    use(x.npu(), torch.tensor([1, wrong, 1]).npu()).cpu()
                with pytest.raises(RuntimeError, match="out of range"):
                    torch.npu.synchronize()
                torch_npu.npu.restart_device(0)

    in_fresh_process(body, TORCH_NPU_FALLBACK_CPU_DISABLE=1)
    assert "cann double refused" not in capfd.readouterr().err


def grouped(x, ends):
    return torch_npu.npu_grouped_matmul([x], [x.expand(2, 3, 3)], group_list=ends, split_item=2)[0]


def test_other_values_that_the_vendor_would_take_on_trust(capfd):
    def body():
        x, counts = torch.full((3, 3), 0.5).npu(), torch.tensor([2, 1]).npu()
        for words, use in (
            ("inf, nan, negative or all 0", lambda: (x * 0).multinomial(1)),
            ("inf, nan, negative or all 0", lambda: (-x).sqrt().multinomial(1)),
            ("probabilities between 0 and 1", lambda: (x * 3).bernoulli()),
            ("between 0 and 1", lambda: F.binary_cross_entropy(x * 3, x)),
            ("fewer elements than its mask", lambda: x.masked_scatter(x > 0, x[0])),
            ("add up to output_size", lambda: torch.repeat_interleave(counts, output_size=9)),
            ("negative size", lambda: grouped(x, counts)),
            ("cover more than there is", lambda: grouped(x, counts + 3)),
            ("cover more than there is", lambda: grouped(x[:1], counts.histc(2, 1, 2).cumsum(0))),
            ("It is 0", lambda: torch._assert_async(x[0, 0] * 0, "It is 0.")),
        ):
            with pytest.raises(RuntimeError, match=words):
                use()
                torch.npu.synchronize()
            torch_npu.npu.restart_device(0)

    in_fresh_process(body, TORCH_NPU_FALLBACK_CPU_DISABLE=1)
    assert "cann double refused" not in capfd.readouterr().err


def test_indices_that_are_known_to_be_in_range_are_not_checked(tmp_path):
    def body():
        x = torch.randn(6, 3).npu()
        order = x.flatten().argsort()
        x[order // 3].gather(1, x.topk(2).indices)[torch.arange(2, device="npu") + 4].cpu()

    in_fresh_process(body, CANN_DOUBLE_LOG=f"{tmp_path}/log")
    (log,) = tmp_path.iterdir()
    assert "aclnnGather" in log.read_text() and "aclnnClamp" not in log.read_text()


def test_they_are_checked_once_they_may_have_changed():
    def through_data(indices):
        indices.data.add_(1)
        return indices

    def from_the_host(indices):
        indices.data.copy_(torch.arange(1, 4))
        return indices

    def as_bytes(indices):
        indices.untyped_storage().fill_(1)
        return indices

    def in_inference(_):
        with torch.inference_mode():
            return torch.arange(3, device="npu").copy_(torch.arange(1, 4))

    def body():
        x = torch.ones(3).npu()
        for change in (
            lambda indices: indices + 1,
            lambda indices: (indices + 4) // 2,
            lambda indices: indices.add(1, alpha=2)[:2],
            lambda indices: indices.add_(1),
            lambda indices: indices[1:].mul_(2),
            lambda indices: indices.copy_(torch.arange(1, 4)),
            lambda indices: indices.view(torch.int32) - 1,
            lambda indices: torch.arange(4, out=indices.resize_(0)),
            through_data,
            from_the_host,
            as_bytes,
            in_inference,
        ):
            with pytest.raises(RuntimeError, match="out of range"):
                x.index_select(0, change(torch.arange(3, device="npu"))).cpu()
            torch_npu.npu.restart_device(0)

    in_fresh_process(body)


def test_they_are_checked_after_a_collective():
    def body(_):
        indices = torch.arange(3, device="npu")
        torch.distributed.all_reduce(indices)
        with pytest.raises(RuntimeError, match="out of range"):
            torch.ones(3).npu().index_select(0, indices).cpu()
        torch_npu.npu.restart_device(torch.npu.current_device())

    run_ranks(body, 2)


def test_the_check_does_not_wait_for_the_stream():
    def body():
        x, indices = torch.ones(3, 3).npu(), torch.tensor([0, 1, 2]).npu()
        x.neg()  # It never ends.
        for _, _, use in USES:
            use(x, indices)
        assert not torch.npu.current_stream().query()
        torch_npu.npu.stop_device(0)

    in_fresh_process(body, CANN_DOUBLE_INJECT="hang:aclnnNeg")


def test_a_later_replay_does_not_hide_an_earlier_one():
    def body():
        x, indices = torch.ones(3, 3).npu(), torch.arange(3, device="npu")
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            rows = x.index_select(0, indices)
        graph.replay()
        assert rows.sum().item() == 9
        with pytest.raises(RuntimeError, match="aten::index_select was given an index out of"):
            for shift in 1, -1:
                indices.add_(shift)
                graph.replay()
            rows.cpu()

    in_fresh_process(body)


def test_launch_blocking_raises_at_the_call():
    def body():
        x, indices = torch.ones(3).npu(), torch.tensor([3]).npu()
        with pytest.raises(RuntimeError, match="out of range"):
            x.gather(0, indices)

    in_fresh_process(body, ASCEND_LAUNCH_BLOCKING=1)
