"""A node's lease, and the time until which the node may count on it."""

import contextlib
import functools
import logging
import random
import threading
import time
from collections.abc import Callable

from torch_npu_launcher.etcd._client import Client, EtcdError, new_lease_id
from torch_npu_launcher.util._waiting import in_background

log = logging.getLogger(__package__)


def _on_a_tick(moment: float, period: float) -> float:
    """Moves a periodic request forward to a tick of the wall clock, if its period allows.

    Waking up is most of what a request costs etcd, so it needs a third of the time for requests
    that come together. Nothing else depends on the clocks.
    """
    if period < 2:
        return moment
    tick = next((each for each in (4, 2) if period % each == 0 and period >= 5 * each), 1)
    return moment - (moment - time.monotonic() + time.time()) % tick


class Lease:
    """Threads: one from `keep` until `stop`, and one for each renewal that is in the air."""

    def __init__(self, client: Client) -> None:
        self._client, self._settings = client, client.settings
        self._renewed = 0.0  # When the latest renewal that succeeded was sent.
        self._slowest = 0.0  # Of the recent renewals, in seconds.
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self.number = 0
        self.outage: str | None = None

    @property
    def cut_off_at(self) -> float:
        """When the node must stop, unless a renewal succeeds before."""
        return self._renewed + self._settings.cut_off_after

    @property
    def expires_at(self) -> float:
        """etcd keeps the lease at least until then, unless somebody revokes it."""
        return self._renewed + self._settings.lease_seconds

    def obtain(self) -> None:
        """Renews the lease, or gets one with a new number if there is none."""
        self._renewed = time.monotonic()
        if not self.number or not self._client.renew(self.number, self.cut_off_at):
            # Never the old number: the others may have seen that node go.
            self.number = new_lease_id()
            self._client.grant(self.number, self._settings.lease_seconds, self.cut_off_at)

    def keep(self, confirm: Callable[[float, float], None], on_loss: Callable[[], None]) -> None:
        """Goes on renewing, and calls `on_loss` if etcd says that the lease has gone.

        A deposed leader may still grant a renewal. So one counts only after `confirm`, which makes
        a small read that needs a quorum, with a deadline and a patience as for `Client.call`.
        """
        self._confirm, self._on_loss = confirm, on_loss
        threading.Thread(target=self._keep, name="etcd-lease", daemon=True).start()

    def stop(self) -> None:
        """Lets the lease run out."""
        self._stopped.set()

    def _keep(self) -> None:
        """An overdue renewal is not given up, since etcd may only be slow. More follow it."""
        interval, timeout = self._settings.renewal_interval, self._settings.request_timeout
        # In a large run, hasty repeats would double the load of an etcd that is only slow.
        first_gap = max(timeout, min(interval / 2, self._settings.ttl / 3))
        longest_gap = max(timeout, min(interval, self._settings.ttl / 2))
        # Nodes that have started together must not all renew together.
        due, gap = self._renewed + interval * random.SystemRandom().random(), first_gap
        known = self._renewed
        while not self._stopped.wait(max(due - time.monotonic(), 0)):
            if self._renewed > known:
                known, gap = self._renewed, max(first_gap, 2 * self._slowest)
                due = _on_a_tick(known + interval, interval)
                continue
            sent, endpoint = time.monotonic(), self._client.endpoint
            renewal = threading.Thread(
                target=self._renew, args=(sent,), name="etcd-lease", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # A limit on threads may pass.
                renewal.start()
                renewal.join(timeout)
            if renewal.is_alive():
                self._client.pass_over(endpoint)
                self._note_outage(f"etcd at {endpoint} has not answered in {timeout:g} s")
                # More requests must not add to the load that may be the cause.
                due, gap = sent + gap, min(2 * gap, longest_gap)
                if sent < (last_chance := self.cut_off_at - timeout):
                    due = min(due, last_chance)
                renewal.join(max(due - time.monotonic(), 0))
            if not renewal.is_alive():
                due = time.monotonic() + self._settings.retry_pause

    def _renew(self, sent: float) -> None:
        timeout, patience = self._settings.request_timeout, self._settings.cut_off_after
        confirm = functools.partial(self._confirm, sent + timeout / 2, patience)
        # A slow etcd gets both at once. Any read from `sent` on shows that the member had a quorum.
        confirmed = in_background(confirm).result if self.outage else confirm
        try:
            if not self._client.renew(self.number, sent + timeout / 2, patience):
                self._on_loss()
                return
            confirmed()
        except EtcdError as error:
            if sent > self._renewed:
                self._note_outage(str(error))
            return
        with self._lock:
            self._slowest = max(time.monotonic() - sent, 0.8 * self._slowest)
            self._renewed = max(self._renewed, sent)
            if self.outage and time.monotonic() < sent + timeout:
                log.warning("etcd is back, and this node has kept its lease.")
                self.outage = None

    def _note_outage(self, cause: str) -> None:
        with self._lock:
            if self.outage is None and not self._stopped.is_set():
                log.warning("%s. This node bears that for %g s.", cause, self._settings.ttl)
            self.outage = cause
