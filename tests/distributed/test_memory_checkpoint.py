"""`MemoryCheckpoint` in one process, and the choices that need none."""

import multiprocessing
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from torch_npu.distributed import _doubt, _keeper
from torch_npu.distributed._checkpoint import background, placement
from torch_npu.distributed._checkpoint.slots import CONTENT_AT, Header, Slots, Version
from torch_npu.distributed.checkpoint import CheckpointFolder, MemoryCheckpoint

pytestmark = pytest.mark.both_drivers


@pytest.fixture(autouse=True)
def keeper(monkeypatch):
    monkeypatch.setattr(_keeper, "_of_this_process", _keeper.Keeper())
    return _keeper._of_this_process


def state_at(step):
    return {"weights": torch.full((100,), float(step), device="npu")}


def save_steps(memory, *steps):
    for step in steps:
        memory.save(state_at(step), step)


def resumed(memory, step=None):
    state = state_at(-1)
    step = memory.load(state, step)
    assert state["weights"].tolist() == [step] * 100
    return step


def test_it_takes_tensors_of_any_kind_values_and_objects():
    def make(seed):
        torch.manual_seed(seed)
        tensors = [
            torch.randn(3, 5).npu().t(),
            torch.randn(7).bfloat16().npu(),
            torch.rand(9) > 0.5,
            torch.randn(()),
            torch.empty(0, 4).npu(),
            torch.nn.Parameter(torch.randn(2)),
        ]
        nested = {0: seed, "layer": torch.nn.Linear(2, 2), "pair": (seed, "text")}
        return {"model": torch.nn.Linear(3, 3).npu(), "list": tensors, "nested": nested, "n": seed}

    def plain(state):
        nested = state["nested"]
        layers = state["model"].state_dict(), nested["layer"].state_dict()
        return [*layers, state["list"], nested[0], nested["pair"][0], state["n"]]

    with MemoryCheckpoint() as memory:
        assert memory.latest() is None
        memory.save(make(1), 0)
    state = make(2)
    layer = state["nested"]["layer"]
    with MemoryCheckpoint() as memory:
        assert memory.load(state) == 0
    torch.testing.assert_close(plain(state), plain(make(1)), rtol=0, atol=0)
    assert state["nested"]["layer"] is layer


def test_it_keeps_two_steps_in_two_private_files(keeper):
    with MemoryCheckpoint() as memory:
        save_steps(memory, 1, 2, 3, 4, 5)
        assert (memory.latest(), resumed(memory), resumed(memory, 4)) == (5, 5, 4)
        with pytest.raises(FileNotFoundError, match=r"no step 3, only \[4, 5\]"):
            resumed(memory, 3)
    files = [os.fstat(file) for name, file in keeper._files.items() if name[-1].isdigit()]
    assert [file.st_mode & 0o777 for file in files if file.st_size] == [0o600] * 2


def test_a_step_that_fails_its_checksum_is_passed_over():
    with MemoryCheckpoint() as memory:
        save_steps(memory, 1, 2)
        slot = memory._replicas._slots.find(memory._replicas.current, 0)
        os.pwrite(slot.file, b"\xff", CONTENT_AT + slot.header.size - 100)
    with MemoryCheckpoint() as memory:
        assert resumed(memory) == 1


def test_a_run_that_starts_anew_drops_the_later_steps_of_an_earlier_one():
    with MemoryCheckpoint() as memory:
        save_steps(memory, 8, 9)
    with MemoryCheckpoint() as memory:
        save_steps(memory, 1)
        assert memory.latest() == 1


def test_a_state_that_does_not_fit_the_saved_one_is_refused_unchanged():
    with MemoryCheckpoint() as memory:
        memory.save({"model": {"a": torch.ones(2), "b": torch.ones(3)}}, 1)
        first = torch.zeros(2)
        for model, problem in [
            ({"a": first}, "no place for model.b of step 1 in memory"),
            ({"a": first, "b": torch.zeros(4)}, r"model.b is \[4\] in state, but \[3\]"),
            ({"a": first, "b": torch.zeros(3), "c": 0}, "no model.c in step 1"),
        ]:
            with pytest.raises(ValueError, match=problem):
                memory.load({"model": model})
        assert first.tolist() == [0, 0]
        memory.load({"model": {"a": first}}, strict=False)
        assert first.tolist() == [1, 1]


def test_too_large_a_state_is_refused_with_the_numbers():
    huge = {"weights": torch.zeros(1).expand(2**43)}
    with MemoryCheckpoint() as memory:
        save_steps(memory, 1)
        with pytest.raises(MemoryError, match=r"needs 67,108,864 MiB .* room for [\d,]+ MiB"):
            memory.save(huge, 2)
        assert resumed(memory) == 1


def test_two_jobs_of_one_torchrun_agent_have_a_keeper_each(monkeypatch):
    def address(run_id):
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", run_id)
        return _keeper.address()

    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    # As if each were there already, so that none is started.
    monkeypatch.setattr(_keeper.local_sockets, "listen", mock.Mock(side_effect=OSError))
    assert address("first") == address("first") != address("second")


def test_bad_calls_name_their_cause(tmp_path):
    with pytest.raises(TypeError, match="Expected a CheckpointFolder"):
        MemoryCheckpoint(tmp_path)
    with pytest.raises(ValueError, match="every needs a CheckpointFolder"):
        MemoryCheckpoint(every=5)
    with pytest.raises(ValueError, match="every must be an integer of at least 1"):
        MemoryCheckpoint(CheckpointFolder(tmp_path), every=0)
    with MemoryCheckpoint() as memory:
        with pytest.raises(ValueError, match="Another MemoryCheckpoint is open"):
            MemoryCheckpoint()
        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            resumed(memory)
        save_steps(memory, 3)
        with pytest.raises(ValueError, match="step must be an integer of at least 4"):
            save_steps(memory, 3)
        with MemoryCheckpoint(CheckpointFolder(tmp_path)) as other:
            assert other.latest() is None
    with pytest.raises(ValueError, match="is closed"):
        memory.latest()


def test_it_writes_through_and_falls_back(tmp_path, keeper):
    with MemoryCheckpoint(CheckpointFolder(tmp_path), every=4) as memory:
        save_steps(memory, 1, 3, 4, 7, 9)
        memory.save(state_at(10), 10, write_through=True)
        save_steps(memory, 11)
        assert (resumed(memory), resumed(memory, 4)) == (11, 4)
    assert sorted(os.listdir(tmp_path)) == ["step-10", "step-4", "step-9"]
    keeper._files.clear()
    with MemoryCheckpoint(CheckpointFolder(tmp_path)) as memory:
        assert resumed(memory) == 10


def test_the_folder_gets_the_last_step_as_it_was_saved(tmp_path):
    with MemoryCheckpoint(CheckpointFolder(tmp_path), every=500) as memory:
        memory.save(state := state_at(7) | {"more": {0: [torch.ones(2), "text"]}}, 7)
        state["weights"].zero_()
    assert resumed(CheckpointFolder(tmp_path)) == 7
    CheckpointFolder(tmp_path).load(state := {"more": {0: [torch.zeros(2), ""]}})
    assert (state["more"][0][0].tolist(), state["more"][0][1]) == ([1, 1], "text")


@pytest.mark.parametrize(("later", "written"), [((), [2]), ((3, 4), [3, 4])])
def test_a_write_that_a_failure_has_interrupted_is_made_up_for(tmp_path, later, written):
    with pytest.raises(InterruptedError), MemoryCheckpoint(CheckpointFolder(tmp_path)) as memory:
        background.abandon_all()
        memory.save(state_at(2), 2, write_through=True)
        raise InterruptedError
    background.forget_abandoned()
    folder = CheckpointFolder(tmp_path)
    assert folder.latest() is None
    with MemoryCheckpoint(folder) as memory:
        assert resumed(memory) == 2
        save_steps(memory, *later)
    assert [resumed(folder, step) for step in folder._steps()] == written


def test_a_part_of_a_step_is_never_written_as_the_whole(tmp_path):
    with pytest.raises(InterruptedError), MemoryCheckpoint(CheckpointFolder(tmp_path)) as memory:
        memory.save(state_at(2) | {"more": 1}, 2)
        raise InterruptedError
    with (
        pytest.warns(UserWarning, match="Step 2 is in memory alone"),
        MemoryCheckpoint(CheckpointFolder(tmp_path)) as memory,
    ):
        assert resumed(memory) == 2
    assert os.listdir(tmp_path) == []


def test_a_folder_with_later_steps_is_refused_at_the_first_save(tmp_path):
    with MemoryCheckpoint(CheckpointFolder(tmp_path), every=5) as memory:
        save_steps(memory, 5, 10)
        assert resumed(memory, 5) == 5
        with pytest.raises(FileExistsError, match="step-10 exists"):
            save_steps(memory, 6)
    with MemoryCheckpoint(CheckpointFolder(tmp_path)) as memory, pytest.raises(FileExistsError):
        save_steps(memory, 1)


def test_in_doubt_the_folder_gets_the_last_good_step_and_the_newest_beside_it(
    tmp_path, monkeypatch
):
    with MemoryCheckpoint(CheckpointFolder(tmp_path, keep=1), every=3) as memory:
        save_steps(memory, 1)
        monkeypatch.setattr(_doubt, "_until", float("inf"))
        with pytest.warns(UserWarning) as said:
            save_steps(memory, 2, 3, 4)
            memory.save(state_at(5), 5, write_through=True)
    assert sum("has been saved as" in str(each.message) for each in said) == 2
    good, doubted = sorted(tmp_path.iterdir())
    assert (good.name, doubted.stem) == ("step-1", "step-5")
    assert resumed(CheckpointFolder(tmp_path)) == 1
    doubted.rename(tmp_path / "step-5")
    assert resumed(CheckpointFolder(tmp_path)) == 5


def test_a_step_in_doubt_is_passed_over_however_short_the_cooldown():
    with MemoryCheckpoint() as memory:
        save_steps(memory, 1)
        _doubt.note(seconds=0)
        with pytest.warns(UserWarning, match="Step 2 is not saved"):
            save_steps(memory, 2)
        assert memory.latest() == 1
        save_steps(memory, 3)
        assert resumed(memory) == 3


def test_sigterm_reaches_the_scripts_handler_once_the_step_is_on_disk(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(sorted(os.listdir(tmp_path))))
    try:
        with MemoryCheckpoint(CheckpointFolder(tmp_path)) as memory:
            signal.raise_signal(signal.SIGTERM)
            assert seen == []
            save_steps(memory, 1, 2)
            assert seen == [["step-1"]]
            signal.raise_signal(signal.SIGTERM)
        assert seen[1:] == [["step-1", "step-2"]]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_forked_child_does_not_hold_sigterm(tmp_path):
    with MemoryCheckpoint(CheckpointFolder(tmp_path)):
        fork = multiprocessing.get_context("fork")
        child = fork.Process(target=signal.raise_signal, args=[signal.SIGTERM])
        child.start()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_the_step_before_a_nonfinite_verdict_is_resumed_from_neither_place(tmp_path):
    with (
        pytest.warns(UserWarning, match="Step 2 is in doubt, and has been moved"),
        pytest.raises(dist.DistBackendError),
        MemoryCheckpoint(CheckpointFolder(tmp_path), every=2) as memory,
    ):
        save_steps(memory, 1, 2)
        raise dist.DistBackendError("nonfinite: culprit rank 0")
    assert CheckpointFolder(tmp_path).latest() is None
    with MemoryCheckpoint(CheckpointFolder(tmp_path)) as memory:
        assert resumed(memory) == 1


def test_small_and_large_parts_keep_their_own_files(keeper):
    slots = Slots(lambda index: keeper.file(str(index)))
    for step in range(1, 9):
        for rank in (step // 2 % 2, 1 - step // 2 % 2):
            slots.claim(Header(step, 1, rank, 2, rank << 20), Version(step - 1, 1)).content()
    assert sorted(slot.capacity >> 20 for slot in slots.all) == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("nodes", ["aabb", "abc", "aaab", "abab", "aabbccdd"])
def test_each_copy_is_on_another_node_and_they_are_spread_evenly(nodes):
    partners = placement.choose_partners(nodes)
    assert [nodes[rank] != nodes[partners[rank]] for rank in range(len(nodes))] == [True] * len(
        nodes
    )
    assert nodes == "aaab" or sorted(partners.values()) == list(range(len(nodes)))


def test_parts_of_different_attempts_or_job_sizes_make_no_whole():
    held = [
        [
            Header(5, 1, 0, 2, 0),
            Header(4, 1, 0, 2, 0),
            Header(4, 1, 1, 2, 0),
            Header(6, 3, 0, 3, 0),
        ],
        [Header(5, 2, 1, 2, 0), Header(6, 3, 1, 3, 0)],
    ]
    assert placement.whole_versions(held) == {Version(4, 1): [[0], [0]]}


def test_the_room_is_counted_by_machine_with_copies_and_the_control_groups_limit():
    def check(available, limit, has_folder=False):
        budgets = [placement.Budget(name, 10, 5, 20, available, limit) for name in "aab"]
        placement.check_room(budgets, {0: 2, 1: 2, 2: 0}, has_folder)

    check(55, 100)
    for tight in (54, 100), (55, 99), (55, 100, True):
        with pytest.raises(MemoryError):
            check(*tight)
