"""A node's lease, and the time until which the node may count on it."""

import logging
import random
import threading
import time
from collections.abc import Callable

from torch_npu_launcher.etcd._client import Client, EtcdError, new_lease_id

log = logging.getLogger(__package__)


def on_the_second(moment: float, period: float) -> float:
    """Moves a periodic request forward to a whole second of the wall clock, if its period allows.

    Waking up is most of what a request costs etcd, so it needs a third of the time for requests
    that come together. Nothing else depends on the clocks.
    """
    return moment - (moment - time.monotonic() + time.time()) % 1 if period >= 2 else moment


class Lease:
    """Threads: one from `keep` until `stop`, and one for each renewal that is in the air."""

    def __init__(self, client: Client) -> None:
        self._client, self._settings = client, client.settings
        self._renewed = 0.0  # When the latest renewal that succeeded was sent.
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

    def keep(self, on_doubt: Callable[[], None]) -> None:
        """Goes on renewing. `on_doubt` is called after an outage, and if the lease has gone."""
        self._on_doubt = on_doubt
        threading.Thread(target=self._keep, name="etcd-lease", daemon=True).start()

    def stop(self) -> None:
        """Lets the lease run out."""
        self._stopped.set()

    def _keep(self) -> None:
        """An overdue renewal is not given up, since etcd may only be slow. More follow it."""
        interval, timeout = self._settings.renewal_interval, self._settings.request_timeout
        # Nodes that have started together must not all renew together.
        due, gap = self._renewed + interval * random.SystemRandom().random(), timeout
        known = self._renewed
        while not self._stopped.wait(max(due - time.monotonic(), 0)):
            if self._renewed > known:
                known, gap = self._renewed, timeout
                due = on_the_second(known + interval, interval)
                continue
            sent = time.monotonic()
            renewal = threading.Thread(
                target=self._renew, args=(sent,), name="etcd-lease", daemon=True
            )
            renewal.start()
            renewal.join(timeout)
            if renewal.is_alive():
                self._note_outage(f"{self._client.pass_over()} has not answered in {timeout:g} s")
                # A large job must not add to the load that may be the cause.
                due, gap = sent + gap, min(2 * gap, max(timeout, interval))
                if sent < (last_chance := self.cut_off_at - timeout):
                    due = min(due, last_chance)
            else:
                due = time.monotonic() + self._settings.retry_pause

    def _renew(self, sent: float) -> None:
        timeout = self._settings.request_timeout
        try:
            is_alive = self._client.renew(
                self.number, sent + timeout / 2, patience=self._settings.cut_off_after
            )
        except EtcdError as error:
            if sent > self._renewed:
                self._note_outage(str(error))
            return
        with self._lock:
            if is_alive:
                self._renewed = max(self._renewed, sent)
            if is_back := is_alive and self.outage and time.monotonic() < sent + timeout:
                log.warning("etcd is back, and this node has kept its lease.")
                self.outage = None
        if is_back or not is_alive:
            self._on_doubt()

    def _note_outage(self, cause: str) -> None:
        with self._lock:
            if self.outage is None and not self._stopped.is_set():
                log.warning("%s. This node bears that for %g s.", cause, self._settings.ttl)
            self.outage = cause
