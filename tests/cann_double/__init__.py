"""A strict test double of the CANN libraries. README.md describes it."""

import fcntl
import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_SOURCE = Path(__file__).resolve().parent
_BUILD = _SOURCE.parents[1] / "build" / "cann_double"


@functools.cache
def build(target: str = "all") -> Path:
    """Brings a target up to date, and gives the build folder."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    cmake = shutil.which("cmake", path=path) or "cmake"
    commands = [[cmake, "--build", str(_BUILD), "--target", target]]
    _BUILD.mkdir(parents=True, exist_ok=True)
    with open(_BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (_BUILD / "build.ninja").exists():
            options = ["-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"]
            commands.insert(0, [cmake, "-S", str(_SOURCE), "-B", str(_BUILD), *options])
        for command in commands:
            done = subprocess.run(
                command,
                env={**os.environ, "PATH": path},
                capture_output=True,
                text=True,
                timeout=600,
            )
            if done.returncode:
                raise RuntimeError(f"Could not build the CANN double:\n{done.stdout}{done.stderr}")
    return _BUILD


def home() -> Path:
    """The folder to use as ASCEND_HOME_PATH. `old-cann` and `split-cann` are beside it."""
    return build() / "cann"


def environment(**more: object) -> dict[str, str]:
    """The variables to add to a process's environment to put it on the double."""
    settings = {"TORCH_NPU_DRIVER": "cann", "ASCEND_HOME_PATH": home(), **more}
    return {name: str(value) for name, value in settings.items()}


def parse_launches(log: str) -> list[tuple[str, dict[str, Any]]]:
    """The symbol and the arguments of each aclnn launch in the text of a CANN_DOUBLE_LOG."""
    launches = []
    for line in log.splitlines():
        symbol, *words = line.split()
        if symbol.startswith("aclnn") and not words[0].startswith(("injected=", "task_failed=")):
            pairs = (word.split("=", 1) for word in words)
            launches.append((symbol, {name: json.loads(value) for name, value in pairs}))
    return launches


def huawei_environment(**more: object) -> dict[str, str]:
    """The same for a process that uses Huawei's own package. Ours takes these too."""
    wide = home().with_name("wide-cann")
    paths = {"ASCEND_HOME_PATH": wide, "ASCEND_OPP_PATH": wide / "opp"}
    return environment(**paths, LD_LIBRARY_PATH=wide / "lib64", **more)
