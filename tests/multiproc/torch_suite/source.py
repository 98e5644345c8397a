"""Reads the installed suite, and rewrites it for npu and hccl.

Nothing here imports torch.testing._internal, which changes global settings of its process.
"""

import ast
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

PATH = Path(torch.__file__).parent / "testing/_internal/distributed/distributed_test.py"

# Names are replaced only as whole words, so that the tests keep theirs.
_SUBSTITUTIONS = {
    r"(?<!import torch\.)(?<!from torch\.)\bcuda\b": "npu",
    r"\bnccl\b": "hccl",
    r"\bBackend\.NCCL\b": "Backend.HCCL",
    r"\bdist\.ProcessGroupNCCL\b": "ProcessGroupHCCL",
    r"\bTORCH_NCCL_BLOCKING_WAIT\b": "TORCH_HCCL_BLOCKING_WAIT",
    r"caught collective operation timeout": "timed out after",
    # This constructor ignores the default device.
    r"torch\.DoubleTensor\(1\)": "torch.empty(1, dtype=torch.double)",
    # test_ddp_uneven_inputs convolves images of this side, about a teraflop for each step.
    r"\bdim = 1000\b": "dim = 16",
}

# Decorators that decide whether a test runs. They ask about CUDA, and outcomes.py decides here.
_GATE = re.compile(r"skip|require|nccl_skip|unittest\.skip")
_ASKS_FOR_DEVICES = re.compile(r"_gpu|\['gpu'\]")
_ASKS_FOR_FOUR_RANKS = re.compile(r"(world_size|x_gpu)\(4\)|odd_worldsize")


@dataclass(frozen=True)
class Case:
    size: int
    npu_by_default: bool
    env: dict = field(default_factory=dict)


# What some tests need, beyond what their decorators say.
_ADJUSTMENTS = {
    # They expect wait() to block the host.
    "test_isend": {"env": {"TORCH_HCCL_BLOCKING_WAIT": "1"}},
    "test_irecv": {"env": {"TORCH_HCCL_BLOCKING_WAIT": "1"}},
    # It reads its own checkpoint in a way that predates weights_only.
    "test_ddp_hook_pickling_powerSGD": {"env": {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}},
    # Dividing by three rounds by more than they allow, on Gloo too.
    "test_ddp_apply_optim_in_backward": {"size": 2},
    "test_ddp_apply_optim_in_backward_grad_as_bucket_view_false": {"size": 2},
    # A third rank could see the second one's failure before its own timeout.
    "test_monitored_barrier_allreduce_hang": {"size": 2},
    "test_monitored_barrier_allreduce_hang_wait_all_ranks": {"size": 2},
    # A third rank would compare a tensor of its own device with one of rank 0's.
    "test_scatter_object_list": {"size": 2},
}


def read():
    """Returns the rewritten module's syntax tree, and its cases by name."""
    text = PATH.read_text()
    for pattern, replacement in _SUBSTITUTIONS.items():
        text = re.sub(pattern, replacement, text)
    tree = ast.parse(text)
    cases = {}
    for method in _class_in(_class_in(tree, "DistributedTest"), "_DistTestBase").body:
        if isinstance(method, ast.FunctionDef):
            gates = _remove_gates(method)
            if method.name.startswith("test_"):
                case = Case(
                    size=4 if _ASKS_FOR_FOUR_RANKS.search(gates) else 3,
                    npu_by_default=not _ASKS_FOR_DEVICES.search(gates),
                )
                cases[method.name] = replace(case, **_ADJUSTMENTS.get(method.name, {}))
    return tree, cases


def _class_in(scope, name):
    return next(node for node in scope.body if isinstance(node, ast.ClassDef) and node.name == name)


def _remove_gates(method):
    gates = [node for node in method.decorator_list if _GATE.match(ast.unparse(node))]
    method.decorator_list = [node for node in method.decorator_list if node not in gates]
    return " ".join(map(ast.unparse, gates))
