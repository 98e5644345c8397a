"""A few steps of the FSDP2 example on the default group, beside the same steps on the CPU.

In the source, _example.py is a link to examples/train_fsdp2.py. A wheel gets the file itself.
"""

import contextlib
import io
import json
import os
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from torch_npu import npu

_OPTIONS = ["--steps=5", "--layers=2", "--dim=64"]
_SEQUENCES_PER_RANK = 4
# Far above fp32's rounding, and far below what one step does to the loss.
_TOLERANCE = 1e-3


def _load_example(*, sharded: bool) -> dict[str, Any]:
    """Afresh, since it learns from RANK, as it loads, whether it is part of a job."""
    rank = os.environ["RANK"]
    if not sharded:
        del os.environ["RANK"]
    try:
        return runpy.run_path(str(Path(__file__).with_name("_example.py")))
    finally:
        os.environ["RANK"] = rank


def _losses(device: torch.device) -> list[float]:
    """Empty on all ranks but the first, which alone writes the example's report."""
    example = _load_example(sharded=device.type == "npu")
    batch = _SEQUENCES_PER_RANK * dist.get_world_size()
    # Its progress lines would spoil the output of --json.
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        report = Path(folder, "report.json")
        args = example["parse_args"]([*_OPTIONS, f"--batch-size={batch}", f"--report={report}"])
        example["train"](args, device, checkpoints=None)
        return json.loads(report.read_text())["losses"] if dist.get_rank() == 0 else []


def fsdp2_example() -> None:
    """Each step's loss is that of one process on the CPU, without FSDP2."""
    found = _losses(torch.device("npu", npu.current_device()))
    if dist.get_rank() != 0:
        return
    for step, (ours, theirs) in enumerate(zip(found, _losses(torch.device("cpu")), strict=True), 1):
        if not abs(ours - theirs) <= _TOLERANCE:  # NaN fails too.
            raise AssertionError(f"the loss of step {step} is {ours:.5f}, the CPU's {theirs:.5f}")


def no_fallback() -> None:
    """The example has sent no operator to the CPU, where it would agree whatever the card does."""
    if counts := npu.cpu_fallback_counts():
        raise AssertionError(f"{', '.join(counts)} ran on the CPU")


CHECKS: list[Callable[[], None]] = [fsdp2_example, no_fallback]
