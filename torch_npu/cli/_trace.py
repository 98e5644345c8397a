"""``torch-npu trace``: where each rank's time went, and who kept it waiting."""

from __future__ import annotations

import argparse
from pathlib import Path

from torch_npu.cli import _options


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Register ``trace`` and its options."""
    parser = commands.add_parser(
        "trace",
        help="merge the ranks' profiler traces, and say who waited for whom",
        description="Align the traces of torch.profiler or torch_npu.profiler on their collectives,"
        " and divide each rank's steps into compute, transfer, waiting and idle time. The exit"
        " status is 1 if no trace could be used.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="traces, gzipped or not, or folders"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=_options.output_file,
        metavar="FILE",
        help="write one timeline of all ranks, gzipped if the name ends in .gz",
    )
    parser.add_argument(
        "--step", metavar="NAME", help="take the ranges of this name as steps, not profile.step()"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _run(args: argparse.Namespace) -> int:
    from torch_npu.cli import _trace_report  # The other commands need none of it.

    _trace_report.run(args.paths, args.step, args.output, args.json)
    return 0
