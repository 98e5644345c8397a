"""`CheckpointFolder` in one process: what a load covers, and odd entries in the folder."""

import os
import shutil

import pytest
import torch
from programs import CHECKOUT

from torch_npu.distributed.checkpoint import CheckpointFolder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def training(value):
    moments = {"state": {0: {"m": torch.tensor(value)}, 1: {"m": torch.tensor(value)}}}
    return {
        "model": {"a": torch.tensor(value), "b": torch.tensor(value)},
        "optimizer": {**moments, "param_groups": [{"lr": value}]},
        "history": [torch.tensor(value), torch.tensor(value)],
        "counts": {3: value, 4: value},
    }


def without(state, *keys):
    holder = state
    for key in keys[:-1]:
        holder = holder[key]
    del holder[keys[-1]]
    return state


def names(folder):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize(
    "nest", [lambda state: state, lambda state: {"run": state}], ids=["top", "nested"]
)
def test_a_load_leaves_out_only_whole_entries(tmp_path, nest):
    with CheckpointFolder(tmp_path) as checkpoints:
        checkpoints.save(nest(training(1)), 1)
        for keys in [("optimizer", "state", 1), ("model", "b"), ("history", 1), ("counts", 4)]:
            state = without(training(0), *keys)
            with pytest.raises(
                ValueError, match=rf"for \S*{'.'.join(map(str, keys))}\S* of .*step-1"
            ):
                checkpoints.load(nest(state))
            assert state == without(training(0), *keys)
            checkpoints.load(nest(state), strict=False)
            assert state == without(training(1), *keys)
        for empty in {}, {**training(0), "counts": {}}:
            with pytest.raises(ValueError, match=r"counts\.3, \S*counts\.4"):
                checkpoints.load(nest(empty))
        state = {"model": training(0)["model"]}
        checkpoints.load(nest(state))
        assert state == {"model": training(1)["model"]}


def test_a_module_inside_an_entry_is_loaded_in_place(tmp_path):
    saved, new = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    with CheckpointFolder(tmp_path) as checkpoints:
        checkpoints.save({"run": {"model": saved}}, 1, blocking=False)
        checkpoints.load({"run": {"model": new}})
    assert torch.equal(new.weight, saved.weight)


def test_the_first_format_still_loads():
    model = {"weight": torch.zeros(5, 2), "bias": torch.zeros(2, dtype=torch.bfloat16)}
    state = {"model": model, "progress": dict.fromkeys(["epoch", "name", "losses"])}
    with CheckpointFolder(CHECKOUT / "tests/samples/checkpoint-v1") as checkpoints:
        assert checkpoints.load(state) == 7
    assert model["weight"].flatten().tolist() == list(range(10))
    assert model["bias"].tolist() == [1.5, -2]
    assert state["progress"] == {"epoch": 3, "name": "Größe", "losses": [2.5, 1.25]}


def test_damaged_metadata_is_named(tmp_path):
    with CheckpointFolder(tmp_path) as checkpoints:
        checkpoints.save({"value": 1}, 1)
        os.truncate(tmp_path / "step-1/.metadata", 100)
        with pytest.raises(ValueError, match=r"step-1/\.metadata is damaged"):
            checkpoints.load({"value": 0})


@pytest.mark.parametrize("blocking", [True, False])
def test_nothing_is_removed_through_a_link(tmp_path, blocking):
    archive, folder = tmp_path / "archive", tmp_path / "run"
    with CheckpointFolder(archive) as checkpoints:
        checkpoints.save({"value": 1}, 1)
    files = names(archive / "step-1")
    folder.mkdir()
    for name in "step-1", "step-0.partial":
        (folder / name).symlink_to(archive / "step-1")
    (folder / "step-2").write_text("notes")
    (folder / "step-4.partial").touch()
    with CheckpointFolder(folder, keep=2) as checkpoints:
        state = {"value": 0}
        assert checkpoints.load(state) == state["value"] == 1
        with pytest.raises(FileExistsError, match="run/step-2 exists"):
            checkpoints.save(state, 2, blocking=blocking)
        for step in 3, 4:
            checkpoints.save({"value": step}, step, blocking=blocking)
        checkpoints.wait()
        assert names(folder) == ["step-2", "step-3", "step-4"]
        (folder / "step-5").symlink_to("step-3")
        checkpoints.save(state, 6, blocking=blocking)
        checkpoints.load(state, 5)
        assert state["value"] == 3 and names(folder) == ["step-2", "step-3", "step-5", "step-6"]
        checkpoints.save(state, 7, blocking=blocking)
    assert names(folder) == ["step-2", "step-6", "step-7"] and names(archive / "step-1") == files


def test_a_dangling_link_is_reported_and_left_alone(tmp_path):
    (tmp_path / "step-2").symlink_to(tmp_path / "unmounted")
    with (
        pytest.warns(UserWarning, match="step-2 links to nothing"),
        CheckpointFolder(tmp_path, keep=1) as checkpoints,
    ):
        assert checkpoints.latest() is None
        with pytest.raises(FileExistsError, match="step-2 exists"):
            checkpoints.save({"value": 2}, 2)
        checkpoints.save({"value": 3}, 3)
    assert names(tmp_path) == ["step-2", "step-3"]


def test_a_checkpoint_that_cannot_be_removed_stops_no_save(tmp_path, monkeypatch):
    def busy(path):
        raise OSError("Device or resource busy")

    monkeypatch.setattr(shutil, "rmtree", busy)
    with (
        pytest.warns(UserWarning, match=r"Could not remove .*step-[12].*busy"),
        CheckpointFolder(tmp_path, keep=1) as checkpoints,
    ):
        for step in 1, 2, 3:
            checkpoints.save({"value": step}, step)
        assert checkpoints.latest() == 3
