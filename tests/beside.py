"""Environments in build/beside, for packages that cannot be installed together with ours."""

import fcntl
import subprocess
import sys
from pathlib import Path

HUAWEI_WHEEL = "torch-npu==2.13.0"
# The wheel imports yaml without asking for it.
HUAWEI = ["torch==2.13.0", HUAWEI_WHEEL, "pyyaml"]

_ROOT = Path(__file__).resolve().parents[1] / "build" / "beside"


def install(name: str, packages: list[str]) -> Path:
    """Gives the environment's `bin` folder. The next run uses it again."""
    tools = _ROOT / name / "bin"
    commands = [[str(tools / "python"), "-m", "pip", "install", "numpy", *packages]]
    _ROOT.mkdir(parents=True, exist_ok=True)
    with open(_ROOT / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (tools / "pip").exists():
            commands.insert(0, [sys.executable, "-m", "venv", str(tools.parent)])
        for command in commands:
            done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, timeout=1500)
            if done.returncode:
                raise RuntimeError(f"Could not set up {tools.parent}:\n{done.stdout}{done.stderr}")
    return tools
