"""No thread of the watchdog fails unnoticed."""

import sys

from torch_npu_watchdog import threads
from torch_npu_watchdog.rank import callbacks


def test_a_failure_is_logged_with_the_threads_name(capfd):
    threads.start("divider", divmod, 1, 0).join(60)
    log = capfd.readouterr().err
    assert "its thread 'divider' has failed" in log and "ZeroDivisionError" in log


def test_a_callback_that_exits_is_reported_and_stops_no_other(monkeypatch, capfd):
    heard = []
    monkeypatch.setattr(callbacks, "registered", [sys.exit, heard.append])
    monkeypatch.setattr(callbacks, "_JOIN_SECONDS", 60)
    callbacks.deliver({"kind": "dead"})
    callbacks.let_finish()
    assert heard == [{"kind": "dead"}] and "callback failed" in capfd.readouterr().err
