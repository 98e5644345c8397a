"""The ``torch-npu`` command."""

import argparse
import signal
import sys
from collections.abc import Sequence

from torch_npu.cli import _bench, _explain, _exporter, _info, _preflight, _selftest, _status, _trace
from torch_npu.cli._errors import CommandError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``torch-npu`` with ``argv`` (default: the command line) and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="torch-npu", description="Tools for the npu device and the hccl backend."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for module in (_info, _selftest, _preflight, _status, _explain, _trace, _exporter, _bench):
        module.add_command(commands)
    args, unknown = parser.parse_known_args(argv)
    if unknown:  # The command's own parser knows its usage and its exit status.
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return int(args.run(args))
    except CommandError as error:
        print(f"{parser.prog} {args.command}: error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
