"""The ``monitor`` command, by which a program without Python starts its node's monitor."""

from __future__ import annotations

import argparse
from pathlib import Path

from torch_npu_watchdog import settings
from torch_npu_watchdog.cli.errors import UsageError


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add ``monitor`` to a command's subcommands."""
    parser = commands.add_parser("monitor")  # With no help, it is not listed.
    parser.set_defaults(run=_run)
    parser.add_argument("board", type=Path)


def _run(args: argparse.Namespace) -> int:
    from torch_npu_watchdog.monitor import main

    try:
        main.run(args.board.absolute(), settings.read())
    except settings.SettingError as error:
        raise UsageError(str(error)) from None
