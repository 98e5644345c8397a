"""Check that the includes in csrc/ point down the layers, and that no headers form a circle."""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the top. A file may include from its own folder and from lower layers, but not from another
# folder of its layer.
LAYERS = (
    ("python/distributed",),
    ("python", "api"),
    ("api/torch_npu",),
    (".",),
    ("distributed/backend",),
    ("distributed/watchdog",),
    ("distributed/bootstrap", "distributed/progress"),
    ("ops/cann/kernels",),
    ("ops/host", "ops/cann"),
    ("ops/common",),
    ("ops",),
    ("profiler/kineto",),
    ("profiler",),
    ("core",),
    ("core/graph",),
    ("core/memory",),
    ("core/runtime",),
    ("core/check",),
    ("driver/host", "driver/cann"),
    ("driver/host/collectives", "driver/cann/hccl"),
    ("driver/host/runtime", "driver/host/faults", "driver/cann/runtime"),
    ("driver/cann/abi",),
    ("driver/api",),
    ("util",),
)
DEPTH = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}
# Who may look behind the driver seam: the driver, its operator set, and what chooses the two.
DRIVER_USERS = {
    "driver/host": ("driver/host", "ops/host", "install."),
    "driver/cann": ("driver/cann", "ops/cann", "install.", "api/api."),
}
TORCH = ("ATen/", "c10/", "torch/")
PYTHON = ("pybind11/", "Python.h")


def includes_of(path: Path) -> Iterator[tuple[bool, str]]:
    """Each included name, and whether it is one of ours."""
    for quote, name in re.findall(r'^#include ([<"])(.*)[>"]', path.read_text(), re.MULTILINE):
        yield quote == '"', name


def fault_of(file: str, is_ours: bool, name: str) -> str | None:
    if not is_ours:
        if name.startswith(TORCH) and file.startswith(("driver/", "util/")):
            return "the drivers know nothing of torch"
        if name.startswith(PYTHON) and not file.startswith("python/"):
            return "only the bindings know Python"
        return None
    own, other = str(Path(file).parent), str(Path(name).parent)
    for driver, users in DRIVER_USERS.items():
        if name.startswith(driver) and not file.startswith(users):
            return f"{own} reaches a driver only through driver/api"
    if other != own and DEPTH.get(other, -1) <= DEPTH[own]:
        return f"{other} is not below {own}"
    return None


def find_faults(root: Path) -> Iterator[str]:
    graph: dict[str, list[str]] = {}
    for path in sorted([*root.rglob("*.h"), *root.rglob("*.cpp")]):
        file = path.relative_to(root)
        if str(file.parent) not in DEPTH:
            yield f"{path}: add {file.parent} to LAYERS in {Path(__file__).name}"
            continue
        includes = list(includes_of(path))
        graph[str(file)] = [name for is_ours, name in includes if is_ours]
        for is_ours, name in includes:
            if fault := fault_of(str(file), is_ours, name):
                yield f"{path} includes {name}: {fault}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a circle of includes: {', '.join(error.args[1])}"


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(Path(sys.argv[1]))) or None)
