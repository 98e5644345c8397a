"""``torch-npu preflight``: whether this node's devices and links are fit for a job."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import NoReturn

from torch_npu.cli import _info, _options
from torch_npu_watchdog.cli.errors import CommandError
from torch_npu_watchdog.cli.output import show


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "preflight",
        help="test this node's devices and links before a job",
        description="Test this node's devices, the links between them and the host. The exit"
        " status is 0 if it is healthy, 1 if the test is incomplete and 2 if hardware is faulty.",
    )

    def refuse(message: str) -> NoReturn:
        # With argparse's usual status, a slip of the pen would take a node out of service.
        parser.exit(1, f"{parser.format_usage()}{parser.prog}: error: {message}\n")

    parser.error = refuse  # type: ignore[method-assign]
    parser.set_defaults(run=_run)
    parser.add_argument(
        "--devices",
        action=_options.ListOf,
        item=_device_id,
        metavar="ID",
        help="physical ids (default: all that are visible)",
    )
    parser.add_argument(
        "--duration",
        type=_options.seconds(0),
        default=1,
        metavar="SECONDS",
        help="of sustained load, beyond the least that a verdict needs (%(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=_options.seconds(1),
        default=30,
        metavar="SECONDS",
        help="after which a device or link that does not finish a step has hung (%(default)s)",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="a healthy node's --json report, for speeds"
    )
    parser.add_argument(
        "--prometheus",
        type=_metrics_file,
        metavar="FILE",
        help="also write the results for node_exporter's textfile collector",
    )
    parser.add_argument("--json", action="store_true", help="print the report instead of tables")


def _device_id(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a device id. List them, as in 0,1,2")
    return int(text)


def _metrics_file(text: str) -> Path:
    path = _options.output_file(text).resolve()
    if path.exists() and not path.is_file():  # A new file takes its place.
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular file")
    return path


def _run(args: argparse.Namespace) -> int:
    from torch_npu.health.preflight import _output
    from torch_npu.health.preflight._baseline import read_baseline
    from torch_npu.health.preflight._device_workers import Options
    from torch_npu.health.preflight._report import VERDICTS
    from torch_npu.health.preflight._runner import run_preflight

    try:
        baseline = read_baseline(args.baseline) if args.baseline else None
    except ValueError as error:
        raise CommandError(f"{args.baseline} cannot be the baseline: {error}.") from None
    visible, problem = _visible_devices()
    chosen = args.devices or visible
    if missing := [each for each in chosen if each not in visible]:
        problem = f"device {missing[0]} is not among the visible ones, {visible}. {problem}".strip()
    indices = {each: visible.index(each) for each in chosen if each in visible}
    progress = (lambda _: None) if args.json else _Progress()
    report = run_preflight(Options(indices, args.duration, args.timeout, baseline, progress))
    if problem and (missing or not args.devices):
        report.node.mark("not_run", problem)
    show(json.dumps(report.as_json(), indent=2) if args.json else _output.tables(report))
    status = VERDICTS.index(report.verdict)
    if args.prometheus:
        try:
            _output.write_metrics(report, args.prometheus)
        except OSError as error:
            print(f"cannot write {args.prometheus}: {error.strerror}", file=sys.stderr)
            return max(status, 1)
    return status


def _visible_devices() -> tuple[list[int], str]:
    """Their physical ids, and why there are fewer than there should be."""
    count, problem = _info.inventory()
    listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    ids = map(int, listed.split(",")[:count]) if listed else range(count)
    order = os.environ.get("TORCH_NPU_DEVICE_ORDER", "").replace(" ", "").split(",")
    ordered = sorted(ids, key=lambda each: [*order, str(each)].index(str(each)))
    return ordered, problem or ("" if count else "no device was found")


class _Progress:
    """On stderr. A step that repeats is shown again only after a while."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._shown: dict[str, float] = {}

    def __call__(self, text: str) -> None:
        now, step = time.monotonic() - self._start, text.partition(",")[0]
        if step not in self._shown or now - self._shown[step] >= 5:
            self._shown[step] = now
            print(f"[{now:5.1f} s] {text}", file=sys.stderr, flush=True)
