"""Tests every link of a node, and decides whether a link or a device is to blame."""

import itertools
import time

from torch_npu.health.checks import _speeds
from torch_npu.health.checks._blame import blame_ends
from torch_npu.health.checks._failures import Failure
from torch_npu.health.checks._links import Pair, TransferStats, rounds
from torch_npu.health.preflight._device_workers import (
    SAMPLING_SECONDS,
    VENDOR_TIMEOUTS,
    DeviceWorkers,
)
from torch_npu.health.preflight._report import Link, Report

_ERROR_GRACE_SECONDS = 3.0  # For a transfer's own timeout to reach us.


class LinkTests:
    """The link phase of a preflight, on the devices that are still under test."""

    def __init__(self, workers: DeviceWorkers, report: Report) -> None:
        self._workers, self._report = workers, report
        pairs = itertools.combinations(workers.devices, 2)
        self._links = {pair: Link(devices=pair) for pair in pairs}
        self._ends = {pair: (TransferStats(), TransferStats()) for pair in self._links}
        self._failed: set[Pair] = set()

    def run(self, seconds: float) -> None:
        """Sends patterns for `seconds`, measures speeds, and writes the findings to the report."""
        self._report.links = list(self._links.values())
        self._join_node_group()
        deadline = time.monotonic() + seconds
        schedule = list(rounds(self._workers.present))
        while any(map(self._is_usable, self._links)):
            for number, pairs in enumerate(schedule, 1):
                self._workers.options.progress(f"link patterns, round {number} of {len(schedule)}")
                self._exchange(pairs, "check_link")
            if time.monotonic() >= deadline:
                break
        self._workers.options.progress("link speeds")
        _speeds.LINKS.sample(self._take_pass, self._find_slow, SAMPLING_SECONDS)
        self._judge_links()
        self._blame_devices()
        if self._report.verdict != "faulty" and not self._failed and len(self._workers.present) > 1:
            self._run_vendors_test()

    def _join_node_group(self) -> None:
        """Groups the whole node. That tells a driver if the ranks outnumber the cores."""
        workers, members = self._workers, tuple(self._workers.present)
        if len(members) < 2:
            return
        calls = dict.fromkeys(members, ("join", members, workers.ports[members[0]]))
        answers = workers.call(calls, workers.options.timeout + _ERROR_GRACE_SECONDS)
        for each, answer in answers.items():
            if each not in workers:  # Any other failure may be the echo of this one.
                workers.exclude(each, answer.status, answer.reason)

    def _is_usable(self, pair: Pair) -> bool:
        return pair not in self._failed and all(each in self._workers for each in pair)

    def _take_pass(self) -> None:
        for pair in self._links:  # One at a time, since links may share a bus.
            self._exchange([pair], "measure_link")

    def _exchange(self, pairs: list[Pair], step: str) -> None:
        workers = self._workers
        pairs = list(filter(self._is_usable, pairs))
        present, excluded = workers.present, []
        calls = {
            each: (step, pair, workers.ports[pair[0]], self._report.sizes["link"])
            for pair in pairs
            for each in pair
        }
        answers = workers.call(calls, workers.options.timeout + _ERROR_GRACE_SECONDS)
        for pair in pairs:
            failures = {each: answers[each] for each in pair if isinstance(answers[each], Failure)}
            if failures:
                excluded.append(self._mark_failure(pair, failures))
                continue
            for end, each in zip(self._ends[pair], pair, strict=True):
                end.add(answers[each])
        if any(isinstance(answer, Failure) for answer in answers.values()):
            # A failed transfer leaves its device unusable for the process.
            workers.start([each for each in present if each not in excluded])
            self._join_node_group()

    def _mark_failure(self, pair: Pair, failures: dict[int, Failure]) -> int | None:
        """Marks the link, or marks and returns the device that is at fault.

        A live device reports a dead link, so one that alone stays silent has hung itself.
        """
        self._failed.add(pair)
        is_stuck = [failure.status for failure in failures.values()] == ["hung", "hung"]
        own = {each: failure for each, failure in failures.items() if failure.status != "broken"}
        if is_stuck or not own:
            failure = next(iter(failures.values()))
            self._links[pair].mark(failure.status, failure.reason)
            return None
        # The other end may only have been left waiting.
        each = min(own, key=lambda each: (own[each].status != "error", each in self._workers))
        self._workers.exclude(each, own[each].status, own[each].reason)
        return each

    def _bandwidths(self) -> dict[Pair, float]:
        slower = {pair: min(a.bandwidth, b.bandwidth) for pair, (a, b) in self._ends.items()}
        return {pair: speed for pair, speed in slower.items() if self._is_usable(pair)}

    def _find_slow(self, limit: float = _speeds.SLOW) -> dict[Pair, float]:
        speeds, baseline = self._bandwidths(), self._workers.options.baseline
        standard = baseline.bandwidths_for(list(speeds)) if baseline else None
        return _speeds.LINKS.slow(speeds, standard, limit)

    def _judge_links(self) -> None:
        speeds, slow = self._bandwidths(), self._find_slow()
        for pair, link in self._links.items():
            link.transfers = sum(end.transfers for end in self._ends[pair])
            link.wrong = sum(end.wrong for end in self._ends[pair])
            link.bandwidth = speeds.get(pair)
            if link.wrong:
                link.mark("wrong", f"corrupted {link.wrong} of {link.transfers} transfers")
            elif pair in slow:
                link.mark("slow", f"transfers are {slow[pair]:.1f} times too slow")
            elif pair not in speeds:
                link.mark("skipped", "one of its devices was not available")

    def _blame_devices(self) -> None:
        """If all of a device's links fail while others work, the device is the common cause."""
        tested = [link for link in self._links.values() if link.status != "skipped"]
        if len(tested) > 1 and all(link.status == "broken" for link in tested):
            for link in tested:  # Rather a setting, or the vendor's library.
                link.status = "not_run"
        passed = [link.devices for link in tested if link.status == "healthy"]
        faulty = {link.devices: link.status for link in tested if link.verdict == "faulty"}
        for each in blame_ends(passed, faulty):
            own = [link for link in tested if each in link.devices]
            if len(own) > 1:
                reason = f"all its {len(own)} links are faulty"
                self._workers.devices[each].mark(faulty[own[0].devices], reason)
                for link in own:
                    link.status = "skipped"

    def _run_vendors_test(self) -> None:
        workers, report = self._workers, self._report
        members = tuple(workers.present)
        calls = dict.fromkeys(members, ("vendor_links", members, workers.ports[members[0]]))
        answers = workers.call(calls, VENDOR_TIMEOUTS * workers.options.timeout)
        report.vendor_link_test = "not_run"
        for each, answer in answers.items():
            if isinstance(answer, Failure):
                part = workers.devices[each] if answer.status == "error" else report.node
                status = "error" if answer.status == "error" else "not_run"
                part.mark(status, f"the vendor's link test: {answer.reason}")
        if ends := [str(each) for each, answer in answers.items() if answer == "faulty"]:
            report.vendor_link_test = "faulty"
            report.node.mark("wrong", f"the vendor's link test failed on device {', '.join(ends)}")
        elif not any(isinstance(answer, Failure) for answer in answers.values()):
            report.vendor_link_test = answers[members[0]]
