"""Runs examples/train_fsdp2.py under torchrun, for the benchmarks that measure it."""

import json
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch_npu._local_job import LOOPBACK
from torch_npu.cli import _launch

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "train_fsdp2.py"
WIDTHS = {"example": 128, "large": 512}  # The model sizes, as values of --dim.
TIMEOUT = timedelta(minutes=10)
# The ranks are forked after the slow imports, which would take longer than most runs.
TORCHRUN = """
import gc, torch._dynamo, torch.distributed.checkpoint.state_dict, torch.distributed.run
gc.freeze()  # Or each rank would copy these pages in its first collection.
torch.distributed.run.main()
"""


def run_example(device: str, ranks: int, options: list[str], **settings: str) -> dict[str, Any]:
    """Return the example's report. ``settings`` are environment variables."""
    torchrun = [sys.executable, "-c", TORCHRUN, "--start-method=fork", "--run-path"]
    torchrun += [f"--nproc-per-node={ranks}"]
    # With port 0 the system picks a free one.
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint={LOOPBACK}:0"]
    torchrun += [f"--local-addr={LOOPBACK}"]
    # The peer is stock PyTorch, so that any cost of loading torch_npu counts against npu only.
    autoload = {"TORCH_DEVICE_BACKEND_AUTOLOAD": str(int(device == "npu"))}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        script = [str(EXAMPLE), *options, f"--device={device}", f"--report={path}"]
        env = _launch.ONE_MACHINE_ENV | autoload | settings
        _launch.run_command([*torchrun, *script], TIMEOUT, env)
        report: dict[str, Any] = json.loads(path.read_text())
    return report
