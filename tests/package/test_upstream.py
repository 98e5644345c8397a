"""Keeps the table in docs/reference/upstream.md true."""

import functools
import importlib
import importlib.metadata
import importlib.util
import re
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from multiproc.harness import run_ranks
from programs import CHECKOUT

import torch_npu

PATHS = {
    "torch.npu": "torch_npu.npu",
    "ProcessGroupHCCL": "torch_npu._C._distributed_c10d.ProcessGroupHCCL",
}
# These exist, and raise when they are used.
RAISING = {
    "priority": lambda: torch.npu.Stream().priority,
    "priority_range": torch.npu.Stream.priority_range,
    "obfuscation_initialize": lambda: torch.npu.obfuscation_initialize(1, 0, 1),
    "obfuscation_calculate": lambda: torch.npu.obfuscation_calculate(None, None, None),
    "obfuscation_finalize": lambda: torch.npu.obfuscation_finalize(None),
    "NPUGraph.update": lambda: torch.npu.NPUGraph().update([]),
    "graph_task_group_begin": lambda: torch.npu.graph_task_group_begin(None),
    "graph_task_group_end": lambda: torch.npu.graph_task_group_end(None),
    "graph_task_update_begin": lambda: torch.npu.graph_task_update_begin(None, None),
    "graph_task_update_end": lambda: torch.npu.graph_task_update_end(None),
}
NOT_UPSTREAMS = {"cpu_fallback_counts"}
ONLY_CHECKED = {"TASK_QUEUE_ENABLE", "TORCH_NPU_USE_COMPATIBLE_IMPL"}


class Entry(NamedTuple):
    place: str
    name: str
    status: str
    note: str


def read_table():
    lines = (CHECKOUT / "docs/reference/upstream.md").read_text().splitlines()
    for line in [line for line in lines if line.startswith("|")][2:]:
        place, names, status, note = (cell.strip() for cell in line.split("|")[1:-1])
        for name in names.split(", "):
            yield Entry(place.strip("`"), name.strip("`"), status, note)


ENTRIES = list(read_table())


@functools.cache
def words_in(*folders):
    files = [path for folder in folders for path in (CHECKOUT / folder).rglob("*.*")]
    files = [path for path in files if path.suffix in (".py", ".cpp", ".h")]
    return {word for path in files for word in re.findall(r"\w+", path.read_text())}


def is_defined(path):
    found = importlib.import_module(path[0])
    for depth, name in enumerate(path[1:], 2):
        module = ".".join(path[:depth])
        if hasattr(found, name):
            found = getattr(found, name)
        elif hasattr(found, "__path__") and importlib.util.find_spec(module):
            if depth == len(path):
                return True  # Importing transfer_to_npu would patch this process.
            found = importlib.import_module(module)
        else:
            return False
    return True


def is_there(entry):
    if entry.place == "Backend":
        return entry.name in dist.Backend.backend_list
    if entry.place == "Command":
        return entry.name in importlib.metadata.distribution("torch-npu").entry_points.names
    if entry.place in ("Variable", "Allocator option"):
        return entry.name in words_in("csrc", "torch_npu", "watchdog")
    place = next(
        (
            entry.place.replace(short, full)
            for short, full in PATHS.items()
            if entry.place.startswith(short)
        ),
        entry.place,
    )
    return is_defined(f"{place}.{entry.name}".split("."))


def entries(status):
    return [entry for entry in ENTRIES if entry.status == status]


def test_each_name_has_one_status_and_each_refusal_a_reason():
    assert {entry.status for entry in ENTRIES} == {"works", "no effect", "refused"}
    assert len({entry[:2] for entry in ENTRIES}) == len(ENTRIES)
    assert all(entry.note for entry in entries("refused"))


def test_what_works_is_there_and_some_test_uses_it():
    assert [entry[:2] for entry in entries("works") if not is_there(entry)] == []
    names = {entry.name.split(".")[-1] for entry in entries("works") if entry.place != "Variable"}
    assert sorted(names - words_in("tests")) == []


def test_what_has_no_effect_is_accepted():
    variables = {entry.name for entry in entries("no effect") if entry.place == "Variable"}
    others = [entry for entry in entries("no effect") if entry.place != "Variable"]
    assert [entry[:2] for entry in others if not is_there(entry)] == []
    source = "".join(path.read_text() for path in (CHECKOUT / "csrc").rglob("*.cpp"))
    assert {name for name in variables if f'("{name}"' in source} <= ONLY_CHECKED

    def body(me):
        total = torch.ones(1, device="npu")
        dist.all_reduce(total)
        return total.item()

    assert run_ranks(body, 2, env=dict.fromkeys(variables, "1")) == [2, 2]


@pytest.mark.parametrize("entry", entries("refused"), ids=lambda entry: entry.name)
def test_what_is_refused_raises(entry):
    if entry.name in RAISING:
        with pytest.raises(RuntimeError, match="ERR0"):
            RAISING[entry.name]()
    else:
        assert not is_there(entry)


def test_the_table_has_every_name_of_the_device_module():
    listed = {entry.name.removeprefix("utils.").split(".")[0] for entry in ENTRIES}
    modules = torch.npu, torch_npu.npu.utils, torch_npu.npu.graphs, torch_npu.profiler
    assert {name for module in modules for name in module.__all__} - listed == NOT_UPSTREAMS
