"""An environment for each framework in build/frameworks, on top of the project's own.

So torch and torch_npu are the project's, and a framework's pins hide the project's other packages.
"""

import fcntl
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from programs import CHECKOUT, run

EXAMPLES = CHECKOUT / "examples" / "frameworks"
_ROOT = CHECKOUT / "build" / "frameworks"
_PROJECT_BIN = Path(sysconfig.get_path("scripts"))

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "SWANLAB_MODE": "disabled",
    "VLLM_NO_USAGE_STATS": "1",
    "WANDB_MODE": "disabled",
}


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self):
        return self.folder / "bin" / "python"

    def variables(self, stand_in=False):
        """What activating it sets, and then `torch-npu stand-in` if that is asked for."""
        path = os.pathsep.join([str(self.folder / "bin"), str(_PROJECT_BIN), os.environ["PATH"]])
        variables = {
            "PATH": path,
            "HF_DATASETS_CACHE": self.folder / "cache" / "datasets",
            "TORCH_EXTENSIONS_DIR": self.folder / "cache" / "extensions",
            "TRITON_CACHE_DIR": self.folder / "cache" / "triton",
            **NO_TELEMETRY,
        }
        return variables | (_stand_in(self.folder / "stand-in", path) if stand_in else {})

    def model(self, model_type="llama", **config):
        """The folder of a tiny model with random weights, which this transformers has written."""
        maker = Path(__file__).with_name("tiny_model.py")
        settings = json.dumps({"model_type": model_type, **config})
        key = hashlib.sha256((maker.read_text() + settings).encode()).hexdigest()[:8]
        folder = self.folder / "cache" / f"{model_type}-{key}"
        if not folder.exists():
            draft = folder.with_suffix(f".{os.getpid()}")
            run([self.python, "-I", maker, draft, settings], self.variables(), timeout=900)
            draft.rename(folder)
        return folder


@functools.cache
def install(name, stand_in=False):
    """Installs examples/frameworks/NAME/requirements.txt, unless that has been done.

    A requirements-no-deps.txt beside it is installed afterwards, without what its packages ask for.
    """
    environment = Environment(_ROOT / name)
    files = sorted((EXAMPLES / name).glob("requirements*.txt"), reverse=True)
    assert files, f"{EXAMPLES / name} has no requirements.txt"
    ours = "".join(
        f"{each}=={importlib.metadata.version(each)}\n" for each in ("torch", "torch-npu")
    )
    wanted = ours + "".join(each.read_text() for each in files)
    stamp = environment.folder / "installed.txt"
    _ROOT.mkdir(parents=True, exist_ok=True)
    with open(_ROOT / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            _create(environment, files, ours, stand_in)
            stamp.write_text(wanted)
    return environment


def _create(environment, requirements, constraints, stand_in):
    folder = environment.folder
    run([sys.executable, "-m", "venv", "--without-pip", folder])
    layer = Path(sysconfig.get_path("purelib", vars={"base": folder}), "project.pth")
    layer.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    # A package that wants another torch fails here, and downloads none.
    (folder / "constraints.txt").write_text(constraints)
    pip = [environment.python, "-m", "pip", "install", "-c", folder / "constraints.txt"]
    for file in requirements:
        options = ["--no-deps"] if file.stem.endswith("no-deps") else []
        run([*pip, *options, "-r", file], environment.variables(stand_in), timeout=3000)
    # The project's commands, such as torchrun, must start this environment's Python.
    for script in _PROJECT_BIN.iterdir():
        copy = folder / "bin" / script.name
        with script.open("rb") as file:
            first_line = file.readline(4096)
            if first_line.startswith(b"#!") and b"python" in first_line and not copy.exists():
                copy.write_bytes(b"#!" + bytes(environment.python) + b"\n" + file.read())
                shutil.copymode(script, copy)


@functools.cache
def _stand_in(folder, path):
    script = 'eval "$(torch-npu stand-in "$0")"; echo "$ASCEND_HOME_PATH"; echo "$PATH"'
    values = run(["sh", "-c", script, folder], {"PATH": path}).stdout.splitlines()
    return dict(zip(("ASCEND_HOME_PATH", "PATH"), values, strict=True))
