"""Saving, loading, pickling and copying tensors, and loading data."""

import copy
import io
import pickle

import pytest
import safetensors
import safetensors.torch
import torch
from programs import run_python
from torch.utils.data import DataLoader, TensorDataset

NPU1 = torch.device("npu:1")
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int64,
    torch.uint16,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


COPIES = {
    "weights_only": lambda value: torch.load(saved(value), weights_only=True),
    "any_object": lambda value: torch.load(saved(value), weights_only=False),
    "old_format": lambda value: torch.load(saved(value, _use_new_zipfile_serialization=False)),
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "deepcopy": copy.deepcopy,
}


def trained(device):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.eye(3, device=model[0].weight.device)).pow(3).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_has_the_same_values_layout_and_device_in_its_own_memory(way):
    base = torch.arange(12.0, device=NPU1).view(3, 4)
    originals = [
        *(torch.arange(4).to(dtype).to(NPU1) for dtype in DTYPES),
        base.t()[1:],
        base[1, 1],
        base[:1].expand(5, 4),
        torch.empty(0, 3, device=NPU1),
        torch.tensor([1j], device=NPU1).conj(),
        torch.nn.Parameter(base + 1),
    ]
    for original in originals:
        if way in ("pickle", "old_format") and original.dtype in (
            torch.uint16,
            torch.float8_e4m3fn,
        ):
            continue  # PyTorch cannot load these in this way on the CPU either.
        result = COPIES[way](original)
        assert (type(result), result.requires_grad) == (type(original), original.requires_grad)
        assert (result.device, result.stride()) == (NPU1, original.stride())
        assert result.dtype == original.dtype and result.cpu().tolist() == original.cpu().tolist()
        assert result.numel() == 0 or result.data_ptr() != original.data_ptr()


@pytest.mark.parametrize("way", sorted(COPIES.keys() - {"pickle"}))
def test_views_still_share_their_memory(way):
    base = torch.zeros(4, device=NPU1)
    whole, tail = COPIES[way]([base, base[2:]])
    tail.add_(1)
    assert (whole.tolist(), base.tolist()) == ([0, 0, 1, 1], [0] * 4)
    assert whole.untyped_storage().device == NPU1


@pytest.mark.parametrize("source", ["cpu", "npu:1"])
@pytest.mark.parametrize(
    ("map_location", "expected"),
    [
        ("cpu", "cpu"),
        ("meta", "meta"),
        ("npu", "npu:3"),
        ("npu:2", "npu:2"),
        (torch.device("npu"), "npu:3"),
        (torch.device("npu", 0), "npu:0"),
        ({"cpu": "npu:4", "npu:1": "npu:4"}, "npu:4"),
        (lambda storage, location: storage, "cpu"),
        (lambda storage, location: storage.npu(5), "npu:5"),
    ],
)
def test_map_location(source, map_location, expected):
    file = saved(torch.arange(3, device=source))
    with torch.npu.device(3):
        result = torch.load(file, map_location=map_location)
    assert str(result.device) == expected and (result.is_meta or result.tolist() == [0, 1, 2])


def test_a_device_that_is_missing_here_is_explained():
    with pytest.raises(RuntimeError, match=r"device_count\(\) is 8.*map_location"):
        torch.load(saved(torch.ones(1)), map_location="npu:8")


def test_a_mapped_file_loads_onto_the_device(tmp_path):
    torch.save(torch.arange(5, device=NPU1), tmp_path / "tensor.pt")
    result = torch.load(tmp_path / "tensor.pt", mmap=True)
    assert result.device == NPU1 and result.tolist() == [0, 1, 2, 3, 4]


def test_training_resumes_exactly():
    model, optimizer = trained(NPU1)
    checkpoint = torch.load(saved([model.state_dict(), optimizer.state_dict()]))
    twin = copy.deepcopy((model, optimizer))
    resumed = trained("npu:2")
    step(*resumed)
    for part, state in zip(resumed, checkpoint, strict=True):
        part.load_state_dict(state)
    for pair in ((model, optimizer), twin, resumed):
        step(*pair)
    for other, _ in (twin, resumed):
        torch.testing.assert_close(
            other.state_dict(), model.state_dict(), rtol=0, atol=0, check_device=False
        )


@pytest.mark.parametrize(
    ("device", "expected"), [("npu:2", "npu:2"), ("npu", "npu:0"), ("cpu", "cpu")]
)
def test_safetensors(device, expected, tmp_path):
    path = tmp_path / "model.safetensors"
    state = {**trained(NPU1)[0].state_dict(), "half": torch.eye(4, device=NPU1).bfloat16()}
    safetensors.torch.save_file(state, path)
    loaded = safetensors.torch.load_file(path, device=device)
    assert {str(each.device) for each in loaded.values()} == {expected}
    torch.testing.assert_close(loaded, state, rtol=0, atol=0, check_device=False)
    with safetensors.safe_open(path, "pt", device=device) as file:
        row = file.get_slice("half")[1:2]
    assert (str(row.device), row.tolist()) == (expected, [[0, 1, 0, 0]])


def test_a_checkpoint_opens_without_this_package(tmp_path):
    model, optimizer = trained(NPU1)
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scaler": torch.npu.amp.GradScaler().state_dict(),
        "random": torch.npu.get_rng_state(),
        "parameter": model[0].weight,
    }
    torch.save(checkpoint, tmp_path / "state.pt")
    torch.save(model, tmp_path / "module.pt")
    program = f"""
        import sys
        sys.modules["torch_npu"] = None  # Importing it now fails.
        import torch
        assert not hasattr(torch, "npu")
        state = torch.load({str(tmp_path / "state.pt")!r}, "cpu", weights_only=True)
        model = torch.load({str(tmp_path / "module.pt")!r}, "cpu", weights_only=False)
        assert torch.equal(model[0].weight, state["parameter"])
        print(state["model"]["0.weight"].tolist(), state["optimizer"]["state"][0]["exp_avg"].device)
    """
    output = run_python(program, {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}).stdout
    assert output == f"{model[0].weight.tolist()} cpu\n"


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_loader_with_workers_feeds_the_device_from_pinned_memory(method):
    total = torch.zeros(2, device=NPU1)  # The device is in use when the workers start.
    data = TensorDataset(torch.arange(40.0).view(20, 2))
    loader = DataLoader(
        data,
        4,
        num_workers=2,
        pin_memory=True,
        persistent_workers=True,
        timeout=120,
        multiprocessing_context=method,
    )
    for _ in range(2):
        for (batch,) in loader:
            assert batch.is_pinned()
            total += batch.to(NPU1, non_blocking=True).sum(0)
    assert total.tolist() == [760, 800]


def test_workers_that_are_not_forked_can_read_and_return_device_tensors():
    data = TensorDataset(torch.arange(8, device=NPU1))
    loader = DataLoader(data, 2, num_workers=1, timeout=120, multiprocessing_context="forkserver")
    batches = [batch for (batch,) in loader]
    assert torch.cat(batches).tolist() == list(range(8)) and batches[0].device == NPU1
