"""`torch.distributed.Store` on etcd."""

import contextlib
import hashlib
import math
import random
import re
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError

from torch_npu_launcher.etcd._client import Client, EtcdError
from torch_npu_launcher.etcd._messages import (
    Entry,
    Message,
    Reply,
    delete,
    has_value,
    has_version,
    modified_at,
    one,
    put,
    read,
    under,
)
from torch_npu_launcher.etcd._settings import CONNECTION_OPTIONS, known_options, parse_settings
from torch_npu_launcher.etcd._watch import Watch
from torch_npu_launcher.util._torch_private import Store

# Unless told otherwise, etcd takes 128 operations and 1.5 MiB in a request.
_BATCH = 100
_MAX_BYTES = 1 << 20
_SLICE = 0.5
# A value that stands for OFFSET + STEP * the key's version. Writing it again adds STEP, so that
# any number of processes can add the same amount at once, and none has to try again.
_COUNTER = b"\0\xfftorch_npu counter 1\0%d %d"
_COUNTER_FORM = re.compile(_COUNTER.replace(b"%d", rb"(-?\d{1,40})"))


class KeysExpiredError(DistStoreError):
    """A store's keys are no longer in etcd."""


def _contended(key: str) -> DistStoreError:
    return DistStoreError(f"Timed out changing {key!r}, which others keep changing")


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(memoryview(value))


def _value_of(entry: Entry) -> bytes:
    counter = _COUNTER_FORM.fullmatch(entry.value)
    return b"%d" % (int(counter[1]) + int(counter[2]) * entry.version) if counter else entry.value


def _end_of(timeout: timedelta) -> float:
    return time.monotonic() + (timeout.total_seconds() or math.inf)  # Zero is torch's "never".


class LeasedStore(Store):
    """The keys in a folder, on a lease that somebody else renews."""

    timeout: timedelta  # Store's own property, which its stub leaves out.

    def __init__(self, client: Client, folder: str, lease: int, timeout: timedelta) -> None:
        super().__init__()
        self._client = client
        self._folder = folder
        self._keys = folder + "keys/"
        self._lease = lease
        self._write_counters: list[tuple[str, int]] = []
        self.set_timeout(timeout)

    def set(self, key: str, value: str | bytes) -> None:
        self._write([self._put(key, _bytes(value))])

    def multi_set(self, keys: Sequence[str], values: Sequence[str | bytes]) -> None:
        pairs = dict(zip(keys, map(_bytes, values), strict=True))
        puts = [self._put(key, value) for key, value in pairs.items()]
        largest = max((len(key.encode()) + len(value) for key, value in pairs.items()), default=0)
        batch = min(_BATCH, _MAX_BYTES // max(largest, 1))
        for start in range(0, len(puts), batch):
            self._write(puts[start : start + batch])

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        found = self._await(keys, self.timeout)
        return [_value_of(found[key]) for key in keys]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._await(keys, self.timeout if timeout is None else timeout)

    def check(self, keys: Sequence[str]) -> bool:
        found, _ = self._read(keys, self._deadline())
        return all(key in found for key in keys)

    def add(self, key: str, value: int) -> int:
        where = self._keys + key
        for entry in self._tries(key):
            try:
                total = int(_value_of(entry)) if entry else 0
            except ValueError:
                raise DistStoreError(f"Cannot add to {key!r}, which holds no integer") from None
            if entry and not value:
                return total
            counter = _COUNTER % (total - value * (entry.version if entry else 0), value)
            unchanged = modified_at(one(where), entry.modified if entry else 0)
            when = has_value(where, counter) if entry and entry.value == counter else unchanged
            if reply := self._write([self._put(key, counter), read(one(where))], [when]):
                if where not in reply.entries:  # The first reply was lost.
                    request = [read(one(where), revision=reply.revision)]
                    reply = self._client.transact(self._deadline(), request)
                return int(_value_of(reply.entries[where]))
        raise _contended(key)

    def append(self, key: str, value: str | bytes) -> None:
        self._update(key, lambda old: (old or b"") + _bytes(value))

    def compare_set(
        self, key: str, expected_value: str | bytes, desired_value: str | bytes
    ) -> bytes:
        expected, desired = _bytes(expected_value), _bytes(desired_value)

        def swapped(old: bytes | None) -> bytes | None:
            return desired if (old or b"") == expected else old

        new = swapped(self._update(key, swapped))
        # As with TCPStore, a key that stays absent gives the expected value.
        return expected if new is None else new

    def delete_key(self, key: str) -> bool:
        return self._update(key, lambda old: None) is not None

    def list_keys(self) -> list[str]:
        request = [read(under(self._keys), keys_only=True)]
        reply = self._client.transact(self._deadline(), request)
        return [key.removeprefix(self._keys) for key in reply.entries]

    def num_keys(self) -> int:
        return len(self.list_keys())

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "LeasedStore":
        """No call holds up another thread's, so there is nothing to copy."""
        return self

    # The names under which C++, such as a PrefixStore, looks for these two.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _abort_reason(self) -> Exception | None:
        """Why a key that is missing now will never come."""
        return None

    def _deadline(self) -> float:
        """How long a request is tried."""
        return max(_end_of(self.timeout), self._after_one_request())

    def _after_one_request(self) -> float:
        return time.monotonic() + self._client.settings.request_timeout

    def _put(self, key: str, value: bytes) -> Message:
        if (size := len(key.encode()) + len(value)) > _MAX_BYTES:
            raise ValueError(f"{key[:100]!r} with its value has {size} bytes; the limit is 1 MiB")
        return put(self._keys + key, value, self._lease)

    def _read(self, keys: Sequence[str], deadline: float) -> tuple[dict[str, Entry], int]:
        """Also returns a revision after which any change is news."""
        found: dict[str, Entry] = {}
        revision = 0
        for start in range(0, len(keys), _BATCH):
            request = [read(one(self._keys + key)) for key in keys[start : start + _BATCH]]
            reply = self._client.transact(deadline, request)
            found |= {key.removeprefix(self._keys): entry for key, entry in reply.entries.items()}
            revision = revision or reply.revision
        return found, revision

    def _await(self, keys: Sequence[str], timeout: timedelta) -> dict[str, Entry]:
        end = _end_of(timeout)
        timed_out = f"Timed out after {timeout.total_seconds():g} s waiting for keys in etcd"
        found: dict[str, Entry] = {}
        missing, patience = list(keys), 4 * _SLICE
        while True:
            # Asked before the keys are read: a node may set its key and then leave.
            abort_reason = self._abort_reason()
            try:
                # Even the shortest wait gets one proper look.
                deadline = min(self._deadline(), max(end, self._after_one_request()))
                news, revision = self._read(missing, deadline)
            except EtcdError as error:
                if time.monotonic() < end:
                    raise
                raise DistStoreError(f"{timed_out}. {error}") from None
            found |= news
            if not (missing := [key for key in missing if key not in found]):
                return found
            if abort_reason:
                raise abort_reason
            if (left := end - time.monotonic()) <= 0:
                raise DistStoreError(f"{timed_out}. {len(missing)} missing, such as {missing[:5]}")
            self._await_change(missing[-1], revision, min(left, patience))
            patience = min(2 * patience, max(2 * self._client.settings.renewal_interval, 2))

    def _await_change(self, key: str, revision: int, seconds: float) -> None:
        """Sleeps until `key` may have changed since `revision`, or the wait should be given up."""
        watch = Watch(self._client, [one(self._keys + key)], revision)
        pause, woken = self._client.settings.retry_pause, threading.Event()

        def listen() -> None:
            if not next(iter(watch), None) and not watch.is_closed:
                time.sleep(pause)
            woken.set()

        end = time.monotonic() + seconds
        threading.Thread(target=listen, name="etcd-watch", daemon=True).start()
        with contextlib.closing(watch):
            while (left := end - time.monotonic()) > 0 and not self._abort_reason():
                if woken.wait(min(left, pause)):
                    return

    def _tries(self, key: str) -> Iterator[Entry | None]:
        """The key as it is now, again after each try that has lost a race, until the timeout."""
        end, pause = _end_of(self.timeout), 0.002
        while True:
            yield self._read([key], self._deadline())[0].get(key)
            if time.monotonic() > end:
                return
            time.sleep(random.SystemRandom().uniform(0, pause))
            pause = min(2 * pause, _SLICE)

    def _update(self, key: str, change: Callable[[bytes | None], bytes | None]) -> bytes | None:
        """Applies `change` atomically, with None for an absent key. Returns the old value."""
        where = one(self._keys + key)
        for entry in self._tries(key):
            old = _value_of(entry) if entry else None
            if (new := change(old)) == old:
                return old
            operation = delete(where) if new is None else self._put(key, new)
            if self._write([operation], [modified_at(where, entry.modified if entry else 0)]):
                return old
        raise _contended(key)

    def _write(self, operations: Sequence[Message], when: Sequence[Message] = ()) -> Reply | None:
        """Applies the operations once, however often the request has to be sent.

        Each write also touches a counter key, whose version counts the writes that were applied.
        A counter serves one write at a time, and is dropped if that ends in doubt.

        Returns None if `when` did not hold, and otherwise a reply with the revision of the write.
        """
        try:
            counter, count = self._write_counters.pop()
        except IndexError:
            counter, count = f"{self._folder}writes/{uuid.uuid4().hex}", 0
        reply = self._client.transact(
            self._deadline(),
            when=[has_version(counter, count), *when],
            then=[*operations, put(counter, b"", self._lease)],
            otherwise=[read(one(counter))],
        )
        entry = reply.entries.get(counter)
        version = entry.version if entry else 0
        if not reply.succeeded and version < count:
            raise KeysExpiredError(
                f"The keys in etcd's {self._folder!r} have expired or been deleted"
            )
        applied = reply.succeeded or version > count
        self._write_counters.append((counter, count + applied))
        if not applied:
            return None
        return reply._replace(revision=entry.modified) if entry else reply


class EtcdStore(LeasedStore):
    """A store that all processes with the same `prefix` share.

    Its keys expire once nobody has had it open for the length of a lease. `endpoints` and
    `options` are those of the `etcd-v3` rendezvous.
    """

    def __init__(
        self,
        endpoints: str,
        prefix: str,
        timeout: timedelta = timedelta(seconds=300),
        **options: Any,
    ) -> None:
        settings = parse_settings(endpoints, known_options(options, CONNECTION_OPTIONS))
        if not prefix.strip("/ "):
            raise ValueError("EtcdStore needs a prefix that no other job uses")
        folder = prefix.rstrip("/") + "/"
        # All find the same lease, so a key outlives the process that wrote it.
        lease = (int.from_bytes(hashlib.sha256(folder.encode()).digest()[:8], "big") >> 2) + 1
        client = Client(settings, spread=True)
        deadline = time.monotonic() + settings.connect_timeout
        client.transact(deadline, [read(one(folder))])  # A refused login shows here.
        if not client.renew(lease, deadline):
            client.grant(lease, settings.lease_seconds, deadline)
        super().__init__(client, folder, lease, timeout)
        self._closed = threading.Event()
        weakref.finalize(self, self._closed.set)
        arguments = (client, lease, self._closed)
        threading.Thread(target=_renew, args=arguments, name="etcd-lease", daemon=True).start()

    def close(self) -> None:
        """Stops keeping the keys alive."""
        self._closed.set()

    def _deadline(self) -> float:
        if self._closed.is_set():
            raise DistStoreError("This EtcdStore is closed")
        return super()._deadline()


def _renew(client: Client, lease: int, closed: threading.Event) -> None:
    while not closed.wait(client.settings.renewal_interval):
        with contextlib.suppress(EtcdError):
            client.renew(lease, time.monotonic() + client.settings.request_timeout)
