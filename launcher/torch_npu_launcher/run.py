"""`torch_npu_run`: torchrun, with a preflight, the watchdog's verdicts and a policy for blame."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, cast

import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.argparse_util import check_env, env
from torch.distributed.elastic import events
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import get_error_handler
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousParameters
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.launcher.api import LaunchConfig

from torch_npu import _C
from torch_npu.distributed._own_address import is_loopback
from torch_npu_launcher.agent._agent import Agent, Options
from torch_npu_launcher.agent._local_agent import device_of
from torch_npu_launcher.preflight import _runner
from torch_npu_launcher.rendezvous import _backends
from torch_npu_launcher.state._policy import Limits
from torch_npu_launcher.util import _secret
from torch_npu_launcher.util._console import LaunchError, first_line, say
from torch_npu_launcher.util._waiting import SignalHandler, has_background_calls
from torch_npu_launcher.workers._process_tree import ProcessTree

__all__ = ["main"]

_WARM_START = "TORCH_NPU_WARM_START"
_SECONDS_AFTER_FAILURE = 5


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command and ends the process."""
    args = _parser().parse_args(arguments)
    try:
        _run(args)
        status = 0
    except SignalException as error:
        status = 128 + error.sigval
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except (LaunchError, RendezvousError, dist.DistError, ValueError, OSError) as error:
        say(f"error: {first_line(error) if isinstance(error, dist.DistError) else error}")
        if os.environ.get("TORCHELASTIC_ERROR_FILE"):  # For a scheduler, as torchrun does.
            get_error_handler().record_exception(error)
        status = 1
    if has_background_calls():
        # One that returned from a store while the interpreter ends would abort the process.
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = torchrun.get_args_parser()
    parser.prog, parser.description = "torch_npu_run", __doc__
    parser.add_argument(
        "--preflight",
        action=check_env,
        help="Test the devices and the links between nodes before workers start, and again after "
        "a hardware incident. A faulty node leaves.",
    )
    parser.add_argument(
        "--enable-tiered-parallel-tcpstore",
        "--enable_tiered_parallel_tcpstore",
        action=env,
        type=lambda text: text.strip().lower(),
        choices=["true", "false"],
        default="false",
        help="Accepted for Huawei's launcher. The store has no tiers here.",
    )
    return parser


def _run(args: argparse.Namespace) -> None:
    config, spec, options, signals = _plan(args)
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = config.signals_to_handle.upper()
    tree = ProcessTree()
    try:
        signals.install()
        agent = Agent(spec, config, options, tree, signals)
        try:
            agent.run()
        except Exception:
            events.record(agent.get_event_failed(), config.event_log_handler)
            raise
        events.record(agent.get_event_succeeded(), config.event_log_handler)
    finally:
        signals.defer()
        tree.close()


def _plan(args: argparse.Namespace) -> tuple[LaunchConfig, WorkerSpec, Options, SignalHandler]:
    """Raises ValueError for a bad option or setting. No process has been started by then."""
    is_alone = _choose_rendezvous(args)
    if args.run_path:  # Every worker is a program of its own.
        args.run_path = args.no_python = args.module = False
    if not args.monitor_interval > 0:
        raise ValueError(f"--monitor-interval must be positive, not {args.monitor_interval}")
    if args.enable_tiered_parallel_tcpstore == "true":
        say("warning: the store has no tiers, so every worker connects to the first node")
    try:
        config, command, arguments = torchrun.config_from_args(args)
        options = _options(args, config, is_alone)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(first_line(error)) from None
    if config.nproc_per_node < 1:
        raise ValueError(f"--nproc-per-node must be at least 1, not {config.nproc_per_node}")
    if config.virtual_local_rank:
        device_of(config.nproc_per_node - 1)
    if _admits_anybody(config, options.limits):
        say(
            "warning: whoever can reach the rendezvous port can join this run as a substitute. "
            f"Give all nodes the same {_secret.VARIABLE} to prevent that."
        )
    signals = SignalHandler(map(_signal_named, config.signals_to_handle.split(",")))
    return config, _spec(config, command, arguments), options, signals


def _choose_rendezvous(args: argparse.Namespace) -> bool:
    """Returns whether no other node can ever take part."""
    args.rdzv_backend = args.rdzv_backend.strip().lower()
    if args.rdzv_backend == "parallel":  # Huawei's name.
        args.rdzv_backend = "static"
    try:
        _, max_nodes = torchrun.parse_min_max_nnodes(args.nnodes)
    except (RuntimeError, ValueError):
        raise ValueError(f"--nnodes must be N or MIN:MAX, not {args.nnodes!r}") from None
    if args.standalone:
        if max_nodes > 1:
            raise ValueError(f"--standalone is for one node, but --nnodes is {args.nnodes}")
        args.rdzv_backend, args.rdzv_endpoint, args.rdzv_id = "static", "127.0.0.1:0", "none"
        args.node_rank = 0
    is_alone = args.rdzv_backend == "static" and max_nodes == 1
    if is_alone or args.master_port is None:  # Nobody has to find a single node.
        args.master_port = 0 if is_alone else 29500
    if args.rdzv_backend == "c10d" and max_nodes == 1 and "store_type" not in args.rdzv_conf:
        host, port = parse_rendezvous_endpoint(args.rdzv_endpoint, -1)
        if is_loopback(host) and args.rdzv_id == "none" and "is_host" not in args.rdzv_conf:
            # Or a second job on this machine would wait as the first one's spare, and never run.
            args.rdzv_endpoint = f"[{host}]:0" if ":" in host else f"{host}:0"
        return port == 0 or is_loopback(host)
    return bool(is_alone)


def _options(args: argparse.Namespace, config: LaunchConfig, is_alone: bool) -> Options:
    awaits_substitutes = config.rdzv_backend != "static" or config.max_restarts > 0
    may_restart = config.max_restarts > 0 or config.min_nodes < config.max_nodes
    is_warm = _C.flag(_WARM_START) if os.environ.get(_WARM_START, "").strip() else True
    is_set = args.shutdown_timeout is not None or "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ
    return Options(
        Limits(config.max_restarts, not is_alone, awaits_substitutes),
        args.preflight,
        _runner.duration() if args.preflight else None,
        is_warm and may_restart,
        (config.shutdown_timeout or 0) if is_set else _SECONDS_AFTER_FAILURE,
    )


def _admits_anybody(config: LaunchConfig, limits: Limits) -> bool:
    is_file = config.rdzv_configs.get("store_type", "").strip().lower() == "file"
    if config.rdzv_backend not in ("static", "c10d") or is_file or _secret.given():
        return False
    host, _ = parse_rendezvous_endpoint(config.rdzv_endpoint, -1)
    return limits.has_substitutes and limits.awaits_substitutes and not is_loopback(host)


def _spec(config: LaunchConfig, command: Any, arguments: list[str]) -> WorkerSpec:
    parameters = RendezvousParameters(
        config.rdzv_backend,
        config.rdzv_endpoint.strip(),
        config.run_id,
        config.min_nodes,
        config.max_nodes,
        config.local_addr,
        **config.rdzv_configs,
    )
    return WorkerSpec(
        config.role,
        config.nproc_per_node,
        cast(Any, _backends.create(parameters)),
        entrypoint=command,
        args=tuple(arguments),
        max_restarts=config.max_restarts,
        monitor_interval=config.monitor_interval,
        event_log_handler=config.event_log_handler,
        numa_options=config.numa_options,
        duplicate_stdout_filters=config.duplicate_stdout_filters,
        duplicate_stderr_filters=config.duplicate_stderr_filters,
        virtual_local_rank=config.virtual_local_rank,
    )


def _signal_named(name: str) -> signal.Signals:
    number = signal.Signals.__members__.get(name.strip().upper())
    if number is None or number in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"--signals-to-handle: {name!r} is no signal that can be handled")
    return number


if __name__ == "__main__":
    main()
