"""`torch_npu.npu.stress_detect`: the checks, inside a running job."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from torch_npu import npu
from torch_npu._warnings import warn
from torch_npu.health._node_links import NodeLinks
from torch_npu.health.checks import _failures, _vendor
from torch_npu.health.checks._compute import ComputeCheck
from torch_npu.health.checks._memory import check_memory

PASSED, NOT_RUN, FAULTY = 0, 1, 2

_SECONDS = 1.0
_DEADLINE = 600.0
_EXIT_GRACE_SECONDS = 5.0

_T = TypeVar("_T")


def stress_detect(detect_type: object) -> int:
    """Tests the current device ("aic") or its node's links ("hccs"). Warns unless PASSED."""
    checks = {"aic": _check_device, "hccs": _check_links}
    check = checks.get(detect_type.strip().lower()) if isinstance(detect_type, str) else None
    if check is None:
        return _report(NOT_RUN, f"the type must be 'aic' or 'hccs', but is {detect_type!r}")
    try:
        npu.synchronize()
    except Exception as error:  # The job's own failure says nothing about the hardware.
        return _report(NOT_RUN, str(error))
    try:
        problems = check()
    except TimeoutError as error:
        return _report(NOT_RUN, str(error))
    except Exception as error:
        if _failures.is_unsafe(error):
            raise
        failure = _failures.explain(error)
        return _report(FAULTY if failure.status == "error" else NOT_RUN, failure.reason)
    npu.empty_cache()
    return _report(FAULTY, "; ".join(problems)) if problems else PASSED


def _report(result: int, reason: str) -> int:
    outcome = "found faulty hardware" if result == FAULTY else "could not be completed"
    warn(f"stress_detect {outcome}: {reason}", stacklevel=5)
    return result


def _check_device() -> list[str]:
    def check() -> str | None:
        compute = ComputeCheck()
        compute.run(0.75 * _SECONDS)
        if problem := compute.problem() or check_memory(_SECONDS / 4, npu.device_count()).problem:
            return problem
        del compute
        npu.empty_cache()
        return "the vendor's test found wrong bits" if _vendor.check_cores() == "faulty" else None

    problem = _on_own_thread(check)
    return [f"on npu:{npu.current_device()}, {problem}"] if problem else []


def _check_links() -> list[str]:
    node = NodeLinks.join()
    problems, slow = node.test()
    if slow:
        warn(f"stress_detect: {'; '.join(slow)}", stacklevel=5)
    if problems or node.group.size() == 1:
        return problems
    if _on_own_thread(lambda: _vendor.check_links(node.backend())) == "faulty":
        return [f"the vendor's test found wrong bits on a link of npu:{npu.current_device()}"]
    return []


def _on_own_thread(check: Callable[[], _T]) -> _T:
    """Gives the check a deadline, and keeps the caller's autocast and other modes out of it."""
    device = npu.current_device()
    outcome: Future[_T] = Future()

    def run() -> None:
        try:
            with npu.device(device):
                outcome.set_result(check())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="npu-stress", daemon=True)
    thread.start()
    try:
        thread.join(_DEADLINE)
    except BaseException:
        # A thread that leaves a kernel while Python shuts down would abort the process.
        wait([outcome], _EXIT_GRACE_SECONDS)
        raise
    if not outcome.done():
        raise TimeoutError(f"npu:{device} did not finish within {_DEADLINE:g} s")
    return outcome.result()
