"""PyTorch's private names: they are imported in one place, and this torch has them all."""

import ast
import inspect
import itertools
import pkgutil

import pytest
from programs import CHECKOUT, run_python

from torch_npu import _on_demand

PACKAGE = CHECKOUT / "torch_npu"
GATHERED = sorted((PACKAGE / "_torch_private").glob("*.py"))
OTHERS = sorted(set(PACKAGE.rglob("*.py")) - set(GATHERED))


def is_private(path):
    return any(part.startswith("_") and not part.endswith("__") for part in path.split("."))


def imports(tree):
    """Each name that is bound, what it stands for, and the whole path that is imported."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            if isinstance(node, ast.ImportFrom):
                path = f"{node.module}.{alias.name}"
                yield alias.asname or alias.name, path, path
            else:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, alias.name if alias.asname else top, alias.name


def private_imports(source):
    paths = {path for _, _, path in imports(ast.parse(source))}
    return {path for path in paths if path.partition(".")[0] == "torch" and is_private(path)}


def private_attributes(source):
    """Such as `DTensor._op_dispatcher`, by whole paths."""
    tree = ast.parse(source)
    names = {name: meaning for name, meaning, _ in imports(tree)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            first, _, rest = ast.unparse(node).partition(".")
            path = f"{names.get(first)}.{rest}"
            is_torch = path.startswith(("torch.", "torch_npu._torch_private."))
            if is_torch and all(map(str.isidentifier, path.split("."))):
                yield path


def exists(path):
    """As far as it leads through modules and classes. What an instance has depends on its state."""
    for start in itertools.accumulate(path.split("."), "{}.{}".format):
        try:
            found = pkgutil.resolve_name(start)
        except (ImportError, AttributeError):
            return False
        if not (inspect.ismodule(found) or inspect.isclass(found)):
            break
    return True


def missing(paths):
    return sorted(path for path in paths if not exists(path))


@pytest.mark.parametrize("file", GATHERED, ids=lambda file: file.stem)
def test_torch_has_every_name_that_is_imported(file):
    assert missing(private_imports(file.read_text())) == []


def test_torch_has_every_attribute_that_is_used():
    assert missing({path for file in OTHERS for path in private_attributes(file.read_text())}) == []


def test_torch_has_every_module_that_is_extended_on_import():
    assert missing(_on_demand._EXTENSIONS) == []


def test_no_other_file_imports_a_private_name():
    found = {str(file.relative_to(CHECKOUT)): private_imports(file.read_text()) for file in OTHERS}
    assert {file: paths for file, paths in found.items() if paths} == {}


@pytest.mark.parametrize(
    ("source", "path"),
    [
        ("import torch._gone", "torch._gone"),
        ("from torch.utils import _gone as name", "torch.utils._gone"),
        ("def later():\n    from torch._ops import Gone", "torch._ops.Gone"),
        ("import torch.distributed as dist\ndist._gone()", "torch.distributed._gone"),
    ],
)
def test_a_name_that_has_gone_is_named(source, path):
    assert missing({*private_imports(source), *private_attributes(source)}) == [path]


def test_importing_the_package_loads_no_part_of_torch_that_torch_does_not():
    program = """
        import sys, torch
        before = set(sys.modules)
        import torch_npu
        print(*sorted(name for name in set(sys.modules) - before if name.startswith("torch.")))
    """
    assert run_python(program, {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}).stdout == "torch.npu\n"
