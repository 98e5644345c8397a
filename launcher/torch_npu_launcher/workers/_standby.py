"""An interpreter that waits to become a worker: ``_standby.py FD SCRIPT [ARGUMENT...]``.

Meanwhile it does the imports that the script begins with. It stops at the first statement that is
anything else, so whatever a script sets up before it imports torch still comes first. This file
imports only the standard library.
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # This folder.

import ast
import builtins
import json
import os
import types
from importlib.machinery import SourceFileLoader

# Importing these depends on no variable that differs between workers, and opens no device.
_PACKAGES = {"torch", "torch_npu", "numpy"}


def leading_imports(script: str) -> list[str]:
    """The statements that may run early. None unless they import torch, as nothing is gained."""
    try:
        with open(script, "rb") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return []
    folder = os.path.dirname(os.path.realpath(script))
    statements, imported = [], set()
    for statement in tree.body[ast.get_docstring(tree) is not None :]:
        if isinstance(statement, ast.Import):
            names = {alias.name.partition(".")[0] for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names = {statement.module.partition(".")[0]}
        else:
            break
        paths = [os.path.join(folder, name + end) for name in names for end in ("", ".py")]
        if names - _PACKAGES - sys.stdlib_module_names or any(map(os.path.exists, paths)):
            break
        statements.append(ast.unparse(statement))
        imported |= names
    return statements if imported & {"torch", "torch_npu"} else []


def _become_worker(descriptor: int, script: str) -> None:
    sys.argv = sys.argv[2:]
    sys.orig_argv = [sys.orig_argv[0], "-u", *sys.argv]
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    os.set_inheritable(descriptor, False)
    environment = dict(os.environ)
    statements = leading_imports(script)
    try:
        for statement in statements:
            exec(statement, {})
    except Exception:
        statements = ["failed"]  # A new interpreter tries again, with the script's own traceback.

    with open(descriptor, "rb") as pipe:
        if not (text := pipe.read()):
            os._exit(0)
    assignment = json.loads(text)
    for stream, path in enumerate((assignment["stdout"], assignment["stderr"]), start=1):
        if path:
            with open(path, "w") as file:
                os.dup2(file.fileno(), stream)
    sys.argv[1:] = sys.orig_argv[3:] = assignment["arguments"]
    if leading_imports(script) != statements:  # They have failed, or it has been edited since.
        os.execve(sys.executable, sys.orig_argv, environment | assignment["env"])
    os.environ.update(assignment["env"])

    # Not with runpy, which takes `__main__` away again before threads and exit handlers are done.
    path = os.path.join(os.getcwd(), script)
    loader = SourceFileLoader("__main__", path)
    main = types.ModuleType("__main__")
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    vars(main).update(__annotations__={})
    sys.modules["__main__"] = main
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))


if __name__ == "__main__":
    _become_worker(int(sys.argv[1]), sys.argv[2])
