"""The ``torch-npu`` command."""

import argparse
from collections.abc import Sequence

from torch_npu.cli import _check, _info, _preflight, _selftest, _stand_in, _trace
from torch_npu.cli._bench import command as bench
from torch_npu_watchdog.cli import explain, exporter, run_command, status

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``torch-npu`` with ``argv`` (default: the command line) and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="torch-npu", description="Tools for the npu device and the hccl backend."
    )
    modules = (
        _info,
        _check,
        _selftest,
        _preflight,
        status,
        explain,
        _trace,
        exporter,
        bench,
        _stand_in,
    )
    return run_command(parser, [module.add_command for module in modules], argv)
