"""PyTorch's private names that the recorder uses. A failure names the one that has gone."""

import ast
import inspect
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_npu_watchdog
from torch_npu_watchdog.recorder import torch_private as private

ALL_REDUCE = torch.ops.c10d.allreduce_.default
# Python's own.
NOT_PYTORCHS = {
    "_exit",
    "_getframe",
    "_current_frames",
    "_active",
    "_DummyThread",
    "_make",
    "_fields",
}


@pytest.fixture
def group():
    timeout = timedelta(seconds=77)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (dist.distributed_c10d, private.NEW_GROUP_HELPER),
        (dist.distributed_c10d, private.ADD_EPHEMERAL_TIMEOUT),
        (dist.ProcessGroup, private.START_COALESCING),
        (dist.ProcessGroup, private.END_COALESCING),
    ],
)
def test_what_is_wrapped_is_there(owner, name):
    assert callable(getattr(owner, name))


def test_the_helper_for_new_groups_has_the_parameters_that_are_read():
    helper = getattr(dist.distributed_c10d, private.NEW_GROUP_HELPER)
    read = {"group_size", "group_rank", "global_ranks_in_group", "group_name"}
    assert read | {"backend", "store", "timeout"} <= inspect.signature(helper).parameters.keys()


def test_a_group_is_looked_up(group):
    assert private.is_registered(group) and not private.is_registered(object())
    assert private.members_of(group) == [0] and private.members_of(object()) is None
    assert "cpu:gloo" in private.backend_config_of(group)
    assert callable(private.backend_creator("HCCL")) and private.backend_creator("NONE") is None


def test_a_backends_options_follow_its_timeout(group):
    options = private.backend_options(group, "cpu")
    assert private.timeout_of(options) == 77
    group.set_timeout(timedelta(seconds=5))
    assert private.timeout_of(options) == 5


def test_the_dispatcher_is_asked():
    assert "c10d::allreduce_" in private.operator_names()
    assert private.argument_names(ALL_REDUCE)[:3] == ["tensors", "process_group", "reduce_op"]
    assert private.has_kernel(ALL_REDUCE, "CPU") and callable(private.redispatcher(ALL_REDUCE))
    assert private.keys_below_backend_select().has(torch.DispatchKey.CPU)
    assert private.boxed_reduction_reader()(torch.classes.c10d.ReduceOp()) == 0


def test_views_share_a_storage_id():
    whole, other = torch.ones(4), torch.ones(4)
    first, view, last = private.storage_ids([whole, whole[2:], whole.to_sparse(), other])
    assert first == view != last


def test_dynamo_leaves_a_function_alone():
    def is_traced():
        return torch.compiler.is_compiling()

    private.skip_in_dynamo(is_traced.__code__)
    private.forbid_inlining(is_traced)
    assert not torch.compile(lambda x: (x + 1, is_traced()), backend="eager")(torch.ones(1))[1]


def test_no_other_file_uses_a_private_name():
    found = [
        f"{path.name}:{node.lineno} {node.attr}"
        for path in Path(torch_npu_watchdog.__file__).parent.rglob("*.py")
        if path != Path(private.__file__)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
        if ast.unparse(node.value) not in ("self", "argparse") and node.attr not in NOT_PYTORCHS
    ]
    assert not found
