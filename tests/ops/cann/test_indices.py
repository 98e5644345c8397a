"""An index out of range is an error, although most of the vendor's kernels would go on."""

import pytest
import torch
import torch.nn.functional as F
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
                with pytest.raises(RuntimeError, match=f"aten::{name} was given an index out of"):
                    use(x.npu(), torch.tensor([1, wrong, 1]).npu()).cpu()
                with pytest.raises(RuntimeError, match="out of range"):
                    torch.npu.synchronize()
                torch_npu.npu.restart_device(0)

    in_fresh_process(body, TORCH_NPU_FALLBACK_CPU_DISABLE=1)
    assert "cann double refused" not in capfd.readouterr().err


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
        x, indices = torch.ones(3, 3).npu(), torch.tensor([0, 1, 2]).npu()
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
