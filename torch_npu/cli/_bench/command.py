"""The options of ``torch-npu bench``, its ranks and its table."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from functools import partial

import torch

import torch_npu
from torch_npu._local_job import Member
from torch_npu.cli import _launch, _options
from torch_npu.cli._bench.cases import DTYPES, OPERATIONS, Case
from torch_npu.cli._bench.measure import Result, measure
from torch_npu.cli._bench.process_group import DEVICE_TYPES, process_group
from torch_npu_watchdog.cli.errors import CommandError, UsageError
from torch_npu_watchdog.cli.output import show

_DEFAULT_SIZES = (64, 4 << 10, 64 << 10, 1 << 20, 16 << 20)
_DEFAULT_GLOO_RANKS = 8
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ROW = "{:<15} {:>12} {:>12} {:>12} {:>13} {:>13} {:>7}"
_HEADINGS = ("operation", "size (B)", "count", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "wrong")


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Register ``bench`` and its options."""
    parser = commands.add_parser(
        "bench",
        help="measure the latency and bandwidth of collectives",
        description="Measure collectives as nccl-tests does, and check their results. Starts its"
        " own ranks on this machine, or joins the job under `torchrun -m torch_npu.cli bench`."
        " The exit status is 1 if an element is wrong or a rank fails.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "--backend",
        choices=DEVICE_TYPES,
        default="hccl",
        help="hccl on npu tensors (default) or gloo on CPU tensors",
    )
    parser.add_argument(
        "--ranks",
        type=_options.positive_int,
        help=f"ranks to start (default: one per device, or {_DEFAULT_GLOO_RANKS} for gloo)",
    )
    parser.add_argument(
        "--ops",
        action=_options.ListOf,
        item=_options.one_of(OPERATIONS),
        default=OPERATIONS,
        metavar="OP",
        help=f"any of {', '.join(OPERATIONS)} (default: all)",
    )
    parser.add_argument(
        "--sizes",
        action=_options.ListOf,
        item=_options.byte_size,
        default=_DEFAULT_SIZES,
        metavar="SIZE",
        help="sizes of the larger buffer, rounded down to whole elements; K, M and G are powers of"
        " 1024, and KB, MB and GB of 1000"
        f" (default: {', '.join(map(_options.format_size, _DEFAULT_SIZES))})",
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="default: %(default)s")
    parser.add_argument(
        "--time-ms",
        type=_options.positive_int,
        default=200,
        metavar="MS",
        help="length of each case's timed loop (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout",
        type=_options.seconds(1),
        default=120,
        metavar="SECONDS",
        help="how long to wait for another rank (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _run(args: argparse.Namespace) -> int:
    if args.backend == "hccl" and not hasattr(torch, "npu"):
        raise UsageError("the npu device is not registered here; only --backend gloo can run")
    under_torchrun = all(name in os.environ for name in _TORCHRUN_VARIABLES)
    ranks = _ranks_in_job(args) if under_torchrun else _ranks_to_start(args)
    dtype = getattr(torch, args.dtype)
    cases = [Case.of_size(op, size, dtype, ranks) for op in args.ops for size in args.sizes]

    # Ranks may be a whole timed loop apart without anything being wrong.
    timeout = timedelta(seconds=args.timeout, milliseconds=2 * args.time_ms)
    work = partial(_measure_cases, args, cases, timeout)
    if under_torchrun:
        wrong = work(_launch.join_torchrun_job(timeout))
    else:
        wrong = _launch.run_ranks(work, ranks, timeout, steps=len(cases))
    if wrong:
        raise CommandError(f"{args.backend} returned {wrong} wrong elements")
    return 0


def _ranks_in_job(args: argparse.Namespace) -> int:
    try:
        ranks = _options.positive_int(os.environ["WORLD_SIZE"])
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"WORLD_SIZE: {error}") from None
    if args.ranks not in (None, ranks):
        raise UsageError(f"torchrun started {ranks} ranks, not {args.ranks}: leave out --ranks")
    return ranks


def _ranks_to_start(args: argparse.Namespace) -> int:
    if args.backend == "gloo":
        return args.ranks or _DEFAULT_GLOO_RANKS
    devices = int(torch.get_device_module("npu").device_count())
    if devices == 0:
        return 1  # Its first use of the device says why there is none.
    if args.ranks and args.ranks > devices:
        hint = ", or set TORCH_NPU_HOST_DEVICES" if torch_npu.driver_name() == "host" else ""
        raise UsageError(
            f"{args.ranks} ranks need a device each and there are {devices}: lower --ranks{hint}"
        )
    return args.ranks or devices


def _measure_cases(
    args: argparse.Namespace,
    cases: Sequence[Case],
    timeout: timedelta,
    member: Member,
) -> int:
    """Do one rank's part, with rank 0 printing, and return the job's count of wrong elements."""
    prints_table = member.rank == 0 and not args.json
    results = []
    with process_group(args.backend, member, timeout) as comm:
        driver = torch_npu.driver_name() if args.backend == "hccl" else None
        if prints_table:
            show(f"# {_describe(driver)}, {member.ranks} ranks, {args.dtype}")
            show(_ROW.format(*_HEADINGS))
        for case in cases:
            results.append(measure(comm, case, args.time_ms / 1000))
            if prints_table:
                show(_format_row(results[-1]))

    wrong = sum(result.wrong for result in results)
    if member.rank == 0 and args.json:
        report = {
            "backend": args.backend,
            "driver": driver,
            "ranks": member.ranks,
            "dtype": args.dtype,
            "wrong": wrong,
            "results": [asdict(result) for result in results],
        }
        show(json.dumps(report, indent=2))
    return wrong


def _describe(driver: str | None) -> str:
    if driver is None:
        return "gloo on CPU tensors"
    return f"hccl on the {driver} driver" + (" (CPU memory, no card)" if driver == "host" else "")


def _format_row(result: Result) -> str:
    return _ROW.format(
        result.op,
        result.size_bytes,
        result.count,
        f"{result.time_us:.1f}",
        f"{result.algbw_gb_s:.3f}",
        f"{result.busbw_gb_s:.3f}",
        result.wrong,
    )
