"""`pytest --npu-check`: a test fails if a card would refuse it or it has a race."""

import os
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from torch_npu import _C, _driver
from torch_npu._check import report, text
from torch_npu._check.log import LogFolder


class CheckPlugin:
    """Checks this process, and all that its tests start."""

    def __init__(self, config: pytest.Config) -> None:
        if _C.is_initialized() or _driver.chosen().name != "host":
            raise pytest.UsageError(
                "--npu-check needs the host driver, and must start before the first use of a "
                "device. Set TORCH_NPU_DRIVER=host, and use no device while conftest.py loads."
            )
        # A worker of pytest-xdist logs inside its controller's folder, which that then reads.
        parent = os.environ["TORCH_NPU_CHECK_DIR"] if hasattr(config, "workerinput") else None
        self._folder = LogFolder(Path(tempfile.mkdtemp(prefix="torch-npu-check-", dir=parent)))
        if parent is None:
            config.add_cleanup(lambda: shutil.rmtree(self._folder.path))
        patch = pytest.MonkeyPatch()
        for name, value in self._folder.environment().items():
            patch.setenv(name, value)
        config.add_cleanup(patch.undo)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self) -> None:
        """Or the next test would be blamed for reusing memory that this one has freed too early."""
        if _C.is_initialized():
            _C.forget_unordered_work()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Fails the test's set-up, call or teardown, whichever has just run."""
        outcome = yield
        failing = [each for each in self._folder.read_on() if each.kind in report.FAILING]
        texts = dict.fromkeys(text.format_finding(report.describe(each)) for each in failing)
        if texts and not outcome.failed:
            outcome.outcome, outcome.longrepr = "failed", "\n\n".join(texts)
        return outcome

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Fails the run for what belongs to no test, such as too much memory."""
        self._report = report.summarize(self._folder.logs(), 0, report.CARD_MEMORY)
        fails = any(finding.fails for finding in self._report.findings)
        if fails and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        """Prints the whole report."""
        terminalreporter.section("torch-npu check")
        is_empty = not self._report.processes
        terminalreporter.line(
            "No test used a device." if is_empty else text.format_report(self._report)
        )
