"""`help()` says what each public function, class and method is for."""

import importlib
import inspect
import pkgutil

import torch

import torch_npu
import torch_npu_watchdog

# Importing the first would patch this process, and it exports nothing. The second needs torchft.
LEFT_OUT = {"torch_npu.contrib.transfer_to_npu", "torch_npu.distributed.torchft"}


def public_modules(package):
    yield package
    for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not each.name.rpartition(".")[2].startswith("_") and each.name not in LEFT_OUT:
            module = importlib.import_module(each.name)
            yield from public_modules(module) if each.ispkg else [module]


def is_ours(value):
    is_defined = inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))
    return is_defined and value.__module__.startswith("torch_npu")


def public_objects(module):
    """What it exports, or else what it defines, and the methods of those classes."""
    defined = [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and getattr(value, "__module__", None) == module.__name__
    ]
    for name in getattr(module, "__all__", defined):
        if not is_ours(value := getattr(module, name)):
            continue
        yield f"{module.__name__}.{name}", value
        for key, member in vars(value).items() if inspect.isclass(value) else ():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if not key.startswith("_") and inspect.isfunction(function):
                yield f"{module.__name__}.{name}.{key}", function


def is_documented(value):
    """A dataclass, a named tuple or an enum may have a text that Python has made up."""
    text = (value.__doc__ or "").strip()
    return bool(text) and not text.startswith((f"{value.__name__}(", "An enumeration"))


def test_every_public_function_class_and_method_has_a_docstring():
    modules = [*public_modules(torch_npu), torch_npu_watchdog]
    found = {name: value for module in modules for name, value in public_objects(module)}
    assert {"torch_npu.npu.Event.ipc_handle", "torch_npu_watchdog.status"} <= found.keys()
    assert [name for name, value in found.items() if not is_documented(value)] == []


def test_every_fused_operator_has_a_docstring():
    importlib.import_module("torch_npu.ops")
    defined = (each.partition(".")[0] for each in torch._C._dispatch_get_all_op_names())
    names = {each.removeprefix("npu::") for each in defined if each.startswith("npu::npu_")}
    assert "npu_rms_norm" in names
    assert [
        name for name in sorted(names) if not vars(getattr(torch_npu, name)).get("__doc__")
    ] == []
