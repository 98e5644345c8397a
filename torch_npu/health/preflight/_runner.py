"""Tests a node: its host, each device, then each link."""

import socket
import time
from collections import defaultdict

from torch_npu import _C, _driver
from torch_npu.health.checks import _speeds
from torch_npu.health.checks._failures import Failure
from torch_npu.health.checks._links import payload_bytes
from torch_npu.health.checks._timing import REFERENCE_SPEEDS
from torch_npu.health.preflight._device_workers import (
    SAMPLING_SECONDS,
    VENDOR_TIMEOUTS,
    DeviceWorkers,
    Options,
)
from torch_npu.health.preflight._holders import find_holders
from torch_npu.health.preflight._host import check_host
from torch_npu.health.preflight._link_tests import LinkTests
from torch_npu.health.preflight._report import Device, Report

# Of the duration.
_COMPUTE_SHARE, _MEMORY_SHARE, _LINK_SHARE = 0.6, 0.2, 0.2
_LONGEST_STEP = 2.0  # Of computing, so that a hang shows soon however long the test is.
_LONGEST_MEMORY_TEST = 20.0
_MOST_USED_WHEN_IDLE = 0.2  # A card's firmware keeps some of its memory.


def run_preflight(options: Options) -> Report:
    """Tests the node from forked processes. The caller must not have used a device."""
    start = time.monotonic()
    report = Report(
        host=socket.gethostname(),
        driver=_driver.chosen().name,
        started_at=time.time(),
        sizes={},
        devices=[Device(id=each) for each in sorted(options.indices)],
        links=[],
    )
    holders = find_holders(report.driver or "")
    holders = {each: names for each, names in holders.items() if each in options.indices}
    report.host_checks = check_host(holders)
    workers = DeviceWorkers(options, report.devices)
    try:
        _open(workers, holders)
        _run_stress_tests(workers)
        _compare_speeds(workers, report)
        _run_vendors_test(workers)
        LinkTests(workers, report).run(_LINK_SHARE * options.duration)
    finally:
        workers.close()
    if workers.options.baseline is None:
        report.notes = _unjudged_speeds(report)
    report.seconds = time.monotonic() - start
    return report


def _unjudged_speeds(report: Report) -> list[str]:
    timed = {
        "device": sum(bool(each.speeds) for each in report.devices),
        "link": sum(each.bandwidth is not None for each in report.links),
    }
    return [
        f"the speed of the only {kind} was not judged; that needs --baseline"
        if count == 1
        else f"the {kind}s were compared only with each other; --baseline shows if all are slow"
        for kind, count in timed.items()
        if count
    ]


def _open(workers: DeviceWorkers, holders: dict[int, list[str]]) -> None:
    for each, names in holders.items():
        workers.exclude(each, "busy", f"not tested, because it is in use by {', '.join(names)}")
    workers.options.progress("opening the devices")
    if workers.devices:
        _C.register_operators()  # Once, and not in each process.
    free = [each for each in workers.devices if each not in holders]
    for each, used in workers.start(free).items():
        # The job may be in another container, or another user's.
        if used > _MOST_USED_WHEN_IDLE:
            workers.exclude(each, "busy", f"not tested, because {used:.0%} of its memory is in use")


def _run_stress_tests(workers: DeviceWorkers) -> None:
    left = total = _COMPUTE_SHARE * workers.options.duration
    while workers.present:
        workers.options.progress(f"matrix and vector work, {total - left:.0f} of {total:.3g} s")
        step = min(left, _LONGEST_STEP)
        for each, answer in workers.ask(workers.present, "stress", step, extra=step).items():
            workers.devices[each].operations, problem = answer
            if problem:
                workers.devices[each].status, workers.devices[each].reason = "wrong", problem
        if (left := left - step) <= 0:
            break
    workers.options.progress("memory patterns")
    seconds = min(_MEMORY_SHARE * workers.options.duration, _LONGEST_MEMORY_TEST)
    results = workers.ask(workers.present, "check_memory", seconds, extra=2 * seconds)
    for each, result in results.items():
        workers.devices[each].memory_tested_bytes = result.tested_bytes
        if result.problem:  # It would spoil whatever its links deliver.
            workers.exclude(each, "wrong", result.problem)


def _compare_speeds(workers: DeviceWorkers, report: Report) -> None:
    workers.options.progress("device speeds")
    baseline = workers.options.baseline
    names = {workers.devices[each].name for each in workers.present}
    if baseline and not names <= baseline.names:
        ours, theirs = (", ".join(sorted(each)) for each in (names, baseline.names))
        report.node.mark("not_run", f"the baseline is of {theirs}, and this node has {ours}")
        baseline = workers.options.baseline = None
    # All do the same work, at the size that suits the fastest.
    fits = [baseline.sizes] if baseline else list(workers.ask(workers.present, "fit").values())
    if not workers.present:
        return
    sizes = {name: max(fit[name] for fit in fits) for name in REFERENCE_SPEEDS}
    report.sizes = sizes | {"link": payload_bytes(sizes["vector"])}

    samples: dict[tuple[int, str], list[float]] = defaultdict(list)

    def take_pass() -> None:
        for each in workers.present:  # One at a time, since devices may share cores.
            for name, speed in workers.ask([each], "measure", sizes).get(each, {}).items():
                samples[each, name].append(speed)
                workers.devices[each].speeds[name] = max(samples[each, name])

    def find_slow(limit: float) -> list[tuple[int, str]]:
        found = []
        for name in REFERENCE_SPEEDS:
            speeds = {each: workers.devices[each].speeds[name] for each in workers.present}
            standard = dict.fromkeys(speeds, baseline.speeds[name]) if baseline else None
            usual = {each: _speeds.usual_speed(samples[each, name]) for each in speeds}
            for each, factor in _speeds.DEVICES.slow(speeds, standard, limit, usual).items():
                found.append((each, f"{name} work is {factor:.1f} times too slow"))
        return found

    _speeds.DEVICES.sample(take_pass, find_slow, SAMPLING_SECONDS)
    for each, reason in find_slow(_speeds.SLOW):
        workers.devices[each].mark("slow", reason)


def _run_vendors_test(workers: DeviceWorkers) -> None:
    workers.options.progress("the vendor's test, if there is one")
    calls = dict.fromkeys(workers.present, ("vendor_cores",))
    for each, answer in workers.call(calls, VENDOR_TIMEOUTS * workers.options.timeout).items():
        device = workers.devices[each]
        if isinstance(answer, Failure):
            # Nothing says how long it may take, so a late answer proves nothing.
            status = "error" if answer.status == "error" else "not_run"
            device.mark(status, f"the vendor's test: {answer.reason}")
            if status == "error":
                workers.stop(each)
            answer = "not_run"
        elif answer == "faulty":
            device.mark("wrong", "the vendor's test found wrong bits")
        device.vendor_test = answer
