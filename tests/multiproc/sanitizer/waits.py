"""Finds the waits in PyTorch's FSDP2 and DDP, and takes them out of the running code."""

import ast
import contextlib
import functools
import gc
import importlib
import types
from collections import Counter
from pathlib import Path

import torch

_FOLDER = Path(torch.__file__).parent
FILES = [
    *sorted((_FOLDER / "distributed/fsdp/_fully_shard").glob("_*.py")),
    _FOLDER / "nn/parallel/distributed.py",
    _FOLDER / "distributed/utils.py",
    *sorted((_FOLDER / "distributed/algorithms/ddp_comm_hooks").glob("*.py")),
]
_WAITS = {"wait", "wait_event", "wait_stream", "synchronize", "record_stream"}


def _waits_in(path, tree):
    """Names each as `file.function#n`, by the innermost function."""
    counts, calls = Counter(), []

    def visit(node, function):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _WAITS:
            calls.append((node.func.end_lineno, function, node))
        for child in ast.iter_child_nodes(node):
            visit(child, node.name if isinstance(node, ast.FunctionDef) else function)

    visit(tree, None)
    for _, function, call in sorted(calls, key=lambda each: each[0]):
        counts[function] += 1
        yield f"{path.stem.removeprefix('_fsdp_')}.{function}#{counts[function]}", call


@functools.cache
def all_waits():
    """The file of each, by its name."""
    return {
        name: path for path in FILES for name, _ in _waits_in(path, ast.parse(path.read_text()))
    }


def _code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


@functools.cache
def _functions_by_file():
    for path in FILES:
        module = path.relative_to(_FOLDER.parent).with_suffix("").parts
        importlib.import_module(".".join(module).removesuffix(".__init__"))
    found = {str(path): [] for path in FILES}
    for each in gc.get_objects():
        if type(each) is types.FunctionType and each.__code__.co_filename in found:
            found[each.__code__.co_filename].append(each)
    return found


@contextlib.contextmanager
def removed(*names):
    """A wait whose result is used still gives it, as a future's `value()` does."""
    with contextlib.ExitStack() as undo:
        for path in {all_waits()[name] for name in names}:
            tree = ast.parse(path.read_text())
            statements = {node.value: node for node in ast.walk(tree) if isinstance(node, ast.Expr)}
            for name, call in list(_waits_in(path, tree)):
                if name in names and call in statements:
                    # Not deleted, so that closures keep their variables.
                    statements[call].value = ast.BoolOp(ast.And(), [ast.Constant(False), call])
                elif name in names:
                    call.func.attr = "value"
            module = compile(ast.fix_missing_locations(tree), str(path), "exec", dont_inherit=True)
            codes = {(code.co_name, code.co_firstlineno): code for code in _code_objects(module)}
            for function in _functions_by_file()[str(path)]:
                old = function.__code__
                function.__code__ = codes[old.co_name, old.co_firstlineno]
                undo.callback(setattr, function, "__code__", old)
        yield
