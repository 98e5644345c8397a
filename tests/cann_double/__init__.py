"""A strict test double of the CANN libraries. README.md describes it."""

import fcntl
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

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
            commands.insert(0, [cmake, "-S", str(_SOURCE), "-B", str(_BUILD), "-G", "Ninja"])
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
