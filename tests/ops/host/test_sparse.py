"""Sparse tensors on the host driver."""

import copy
import io

import pytest
import torch
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYOUTS = [
    {"layout": torch.sparse_coo},
    {"layout": torch.sparse_csr},
    {"layout": torch.sparse_csc},
    {"layout": torch.sparse_bsr, "blocksize": (2, 2)},
]
MATRIX = torch.arange(16.0).view(4, 4).triu(1)


def same(ours, theirs):
    assert ours.is_npu
    torch.testing.assert_close(ours.cpu(), theirs)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: str(layout["layout"]))
def test_they_are_made_moved_and_saved(layout):
    expected = MATRIX.to_sparse(**layout)
    made = MATRIX.to("npu:1").to_sparse(**layout)
    file = io.BytesIO()
    torch.save(made, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    for tensor in (made, expected.to("npu:1"), expected.npu().to("npu:1"), made.clone(), loaded):
        assert tensor.device == tensor.values().device == torch.device("npu:1")
        same(tensor, expected)
        same(tensor.to_dense(), MATRIX)
    assert "device='npu:1'" in repr(made)


@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=["coo", "csr"])
@pytest.mark.parametrize(
    "operator",
    [
        lambda sparse, dense: sparse @ dense,
        lambda sparse, dense: torch.sparse.mm(sparse, sparse),
        lambda sparse, dense: dense + sparse,
        lambda sparse, dense: sparse * 2 + sparse,
        lambda sparse, dense: sparse.sum(),
        lambda sparse, dense: sparse.t(),
        lambda sparse, dense: sparse.sin().half(),
        lambda sparse, dense: sparse.mul_(3),
        lambda sparse, dense: sparse.zero_(),
        lambda sparse, dense: (sparse.values().add_(1), sparse)[1],
        lambda sparse, dense: dense.sparse_mask(sparse),
        lambda sparse, dense: torch.zeros_like(sparse),
    ],
)
def test_operators_follow_the_cpu(operator, layout):
    def on(device):
        return operator(MATRIX.to_sparse(**layout).to(device), MATRIX.T.contiguous().to(device))

    same(on("npu"), on("cpu"))


@pytest.mark.usefixtures("empty_device")
def test_a_write_may_change_how_many_values_there_are():
    before = torch.npu.memory_allocated()
    sparse = torch.sparse_coo_tensor([[0], [0]], [1.0], (4, 4), device="npu")
    sparse.add_(MATRIX.npu().to_sparse())
    assert sparse.coalesce().values().tolist() == [1, 1, 2, 3, 6, 7, 11]
    del sparse
    assert torch.npu.memory_allocated() == before


@pytest.mark.parametrize(
    "optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad, torch.optim.SGD]
)
def test_a_sparse_embedding_trains_as_on_the_cpu(optimizer):
    def train(table):
        steps = optimizer(table.parameters(), lr=0.1)
        for rows in ([1, 2, 1], [2, 5]):
            table(torch.tensor(rows, device=table.weight.device)).square().sum().backward()
            steps.step()
        assert table.weight.grad.is_sparse
        return table.weight.detach()

    table = nn.Embedding(8, 3, sparse=True)
    same(train(copy.deepcopy(table).npu()), train(table))


def test_backward_finds_what_forward_keeps_only_for_it():
    def gradient(device):
        dense = MATRIX.T.contiguous().to(device).requires_grad_()
        torch.sparse.mm(MATRIX.to_sparse_csr().to(device), dense, "amax").sum().backward()
        return dense.grad

    same(gradient("npu"), gradient("cpu"))


def test_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="two devices"):
        MATRIX.to_sparse() @ MATRIX.npu()
