"""``torch-npu selftest``: whether this package works on this machine, as a report for a bug."""

from __future__ import annotations

import argparse
import json
import os
import tempfile
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from torch_npu import npu
from torch_npu._local_job import Member
from torch_npu.cli import _info, _options
from torch_npu.cli._bench.process_group import process_group
from torch_npu.cli._launch import run_ranks
from torch_npu.health.selftest import _collectives, _runtime, _training
from torch_npu.health.selftest._report import SCHEMA, Report, Result
from torch_npu_watchdog.cli.errors import CommandError, UsageError
from torch_npu_watchdog.cli.output import show
from torch_npu_watchdog.text import printable


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Register ``selftest`` and its options."""
    parser = commands.add_parser(
        "selftest",
        help="check the driver, its operators, the collectives and training, and write a report",
        description="Check the driver's contract, each native operator against the CPU and the"
        " collectives, and then train the FSDP2 example beside the CPU. Each part runs in processes"
        " of its own, so a crash or a hang is reported too. The exit status is 1 if a check fails.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "--ranks",
        type=_options.positive_int,
        help="for the collectives and training (default: all devices)",
    )
    parser.add_argument(
        "--report",
        type=_options.output_file,
        default="torch-npu-selftest.json",
        metavar="FILE",
        help="default: %(default)s",
    )
    parser.add_argument(
        "--timeout", type=_options.seconds(1), default=300, help="seconds for each part (300)"
    )
    parser.add_argument("--json", action="store_true", help="print the report instead of a table")


class _ResultLog:
    """Results, written as they come, so that those before a crash survive it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.write_text("")

    def note(self, name: str, problem: str | None, rank: int = 0) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps([name, rank, problem]).encode() + b"\n")

    def run(self, checks: Iterable[Callable[[], None]], rank: int = 0) -> None:
        for check in checks:
            self.note(check.__name__, "did not finish", rank)
            try:
                check()
                npu.synchronize()
            except Exception as error:
                self.note(check.__name__, f"{type(error).__name__}: {error}", rank)
            else:
                self.note(check.__name__, None, rank)

    def problems(self) -> dict[str, str | None]:
        by_rank: dict[str, dict[int, str | None]] = {}
        for name, rank, problem in map(json.loads, self._path.read_text().splitlines()):
            by_rank.setdefault(name, {})[rank] = problem
        return {
            name: next(
                (f"rank {rank}: {text}" for rank, text in sorted(ranks.items()) if text), None
            )
            for name, ranks in by_rank.items()
        }


def _check_runtime(log: _ResultLog, timeout: timedelta, member: Member) -> None:
    log.run(_runtime.checks(npu.device_count()))


def _check_operators(log: _ResultLog, timeout: timedelta, member: Member) -> None:
    from torch_npu.health.selftest._operators import check_operators

    for name, problem in check_operators():
        log.note(name, problem)


def _check_collectives(log: _ResultLog, timeout: timedelta, member: Member) -> None:
    # Shorter than the part's, so that a hang ends in the watchdog's verdict.
    with process_group("hccl", member, timeout / 2):
        log.run(_collectives.CHECKS, member.rank)


def _check_training(log: _ResultLog, timeout: timedelta, member: Member) -> None:
    with process_group("hccl", member, timeout / 2):
        log.run(_training.CHECKS, member.rank)


_PARTS = {
    "runtime": _check_runtime,
    "operators": _check_operators,
    "collectives": _check_collectives,
    "training": _check_training,
}


def _run_part(part: str, ranks: int, timeout: timedelta) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        log = _ResultLog(Path(folder, "log"))
        try:
            run_ranks(partial(_PARTS[part], log, timeout), ranks, timeout / 2, 0)
        except CommandError as error:
            log.note("process", str(error))
        return [Result(part, *each) for each in log.problems().items()]


def _inspect_machine(timeout: timedelta) -> tuple[dict[str, Any], int]:
    """In a child, since this process must stay fit to fork."""
    return run_ranks(lambda _: (_info.gather(), npu.device_count()), 1, timeout / 2, 0)


def _run(args: argparse.Namespace) -> int:
    timeout = timedelta(seconds=args.timeout)
    machine, devices = _inspect_machine(timeout)
    if (args.ranks or 0) > devices > 0:
        raise UsageError(f"--ranks is {args.ranks}, but there are only {devices} devices")
    ranks = args.ranks or devices
    parts = {"runtime": 1}  # With the number of ranks.
    if devices > 0:
        parts["operators"] = 1
    if ranks > 1:
        parts["collectives"] = ranks
    if devices > 0:
        parts["training"] = ranks
    results: list[Result] = []
    for part, size in parts.items():
        found = _run_part(part, size, timeout)
        results += found
        if not args.json:
            _print_part(found)
    passed = not any(each.problem for each in results)
    report = Report(SCHEMA, passed, ranks, machine, results)
    text = json.dumps(msgspec.to_builtins(report), indent=2)
    _write_private(args.report, text + "\n")
    if ranks < 2 and not args.json:
        show("collectives: not run, since they need two devices")
    show(text if args.json else f"{'Passed' if passed else 'FAILED'}. Report: {args.report}")
    return 0 if passed else 1


def _print_part(results: list[Result]) -> None:
    failures = [each for each in results if each.problem]
    show(f"{results[0].part}: {len(results) - len(failures)} of {len(results)} passed")
    for each in failures:
        show(f"  {each.name}: {printable(str(each.problem).splitlines()[0])}")


def _write_private(path: Path, text: str) -> None:
    try:
        with open(path, "w", opener=partial(os.open, mode=0o600)) as file:
            file.write(text)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}. The report:\n{text}") from None
