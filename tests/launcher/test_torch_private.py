"""The launcher's use of PyTorch's private names. A new torch that drops one fails here, by name."""

import ast
import pkgutil

import pytest
from programs import CHECKOUT

PACKAGE = CHECKOUT / "launcher" / "torch_npu_launcher"
GATHERED = PACKAGE / "util" / "_torch_private.py"
# A subclass that overrides a method that has gone would otherwise fail without a word.
INHERITED = {
    "agent.server.local_elastic_agent.LocalElasticAgent": (
        "_construct_event",
        "_invoke_run",
        "_monitor_workers",
        "_set_local_rank_env",
        "_setup_healthcheck",
        "_setup_local_watchdog",
        "_shutdown",
        "_start_workers",
    ),
    "multiprocessing.PContext": ("_close", "_poll", "_start"),
    "multiprocessing.subprocess_handler.SubprocessHandler": ("_popen",),
}


def private_imports(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("torch.") and "._" in name]


def private_methods():
    return [
        f"torch.distributed.elastic.{base}.{method}"
        for base, methods in INHERITED.items()
        for method in methods
    ]


@pytest.mark.parametrize("name", private_imports(GATHERED) + private_methods())
def test_torch_still_has(name):
    pkgutil.resolve_name(name)


def test_one_module_has_all_private_imports():
    assert [path for path in PACKAGE.rglob("*.py") if private_imports(path)] == [GATHERED]
