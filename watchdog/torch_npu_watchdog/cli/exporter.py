"""The ``exporter`` command: one metrics endpoint for all of a user's jobs on this machine."""

from __future__ import annotations

import argparse
import os
import signal
import sys

from torch_npu_watchdog.board import folders
from torch_npu_watchdog.cli import options
from torch_npu_watchdog.cli.errors import CommandError, UsageError
from torch_npu_watchdog.cli.output import show
from torch_npu_watchdog.metrics.listener import (
    ADDRESS_VARIABLE,
    LOOPBACK,
    PORT_VARIABLE,
    listen,
    parse_port,
    warn,
)

_DEFAULT_PORT = 9479


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add ``exporter`` to a command's subcommands."""
    parser = commands.add_parser(
        "exporter",
        help="serve Prometheus metrics for all of your jobs on this machine",
        description="Serve /metrics for every job that this user runs on this machine, until"
        " interrupted. A fatal verdict stays on the page after its job has gone.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument("--port", help=f"default: ${PORT_VARIABLE}, or {_DEFAULT_PORT}")
    parser.add_argument(
        "--addr",
        help=f"address to listen on (default: ${ADDRESS_VARIABLE}, or {LOOPBACK})",
    )
    parser.add_argument(
        "--keep",
        type=options.positive_int,
        default=900,
        metavar="SECONDS",
        help="how long a fatal verdict stays, up to a day (default: %(default)s)",
    )


def _run(args: argparse.Namespace) -> int:
    # Here, so that the other commands do not load prometheus-client.
    from torch_npu_watchdog.metrics.collector import BoardCollector
    from torch_npu_watchdog.metrics.server import Server

    try:
        listener = listen(args.addr or os.getenv(ADDRESS_VARIABLE), _port(args))
    except OSError as error:
        raise CommandError(str(error)) from None
    collector = BoardCollector(
        lambda: folders.running_boards(warn), lambda: folders.kept_verdicts(args.keep, warn)
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with Server(listener, collector, warn) as server:
        host, port = listener.getsockname()[:2]
        show(f"Serving http://{f'[{host}]' if ':' in host else host}:{port}/metrics")
        server.serve_forever()
    return 0


def _port(args: argparse.Namespace) -> int:
    try:
        if args.port is not None:
            return parse_port(args.port)
        return parse_port(os.getenv(PORT_VARIABLE) or str(_DEFAULT_PORT))
    except ValueError as error:
        raise UsageError(f"{PORT_VARIABLE if args.port is None else '--port'}: {error}") from None
