"""The ``torch-npu-watchdog`` command. ``torch-npu`` has the same subcommands."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch_npu_watchdog.cli import explain, exporter, monitor, output, status
from torch_npu_watchdog.cli.errors import CommandError


def main(argv: Sequence[str] | None = None) -> int:
    """Run it with ``argv`` (default: the command line) and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="torch-npu-watchdog", description="Tells which rank made a job hang or fail."
    )
    modules = status, explain, exporter, monitor
    return run_command(parser, [module.add_command for module in modules], argv)


def run_command(
    parser: argparse.ArgumentParser,
    adders: Iterable[Callable[[Any], None]],
    argv: Sequence[str] | None,
) -> int:
    """Each of ``adders`` adds a subcommand, whose default for ``run`` does its work."""
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for add_command in adders:
        add_command(commands)
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # The command's own parser knows its usage and its exit status.
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    output.program = parser.prog
    try:
        return int(args.run(args))
    except CommandError as error:
        print(f"{parser.prog} {args.command}: error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
