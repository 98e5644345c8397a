"""Keeps a run's ledger in the rendezvous, for launchers that meet nobody who knows it."""

import contextlib
from dataclasses import dataclass
from typing import Any

from torch_npu_launcher._messages import MalformedError, decode, encode
from torch_npu_launcher._policy import Ledger

_KEY = "launcher/history"
_FORMAT = 1


@dataclass(frozen=True)
class _History:
    format: int
    ledger: Ledger


def load(store: Any) -> Ledger | None:
    return _parse(store.get(_KEY)) if store.check([_KEY]) else None


def save(store: Any, ledger: Ledger) -> None:
    """Any node may call it at any time, since it never replaces a newer ledger."""
    text = encode(_History(_FORMAT, ledger)).encode()
    while True:
        old = store.get(_KEY) if store.check([_KEY]) else b""
        with contextlib.suppress(MalformedError):
            if _parse(old).recency >= ledger.recency:
                return
        if store.compare_set(_KEY, old, text) == text:
            return


def _parse(text: bytes) -> Ledger:
    history = decode(_History, text)
    ledger = history.ledger
    counts = [ledger.revision, ledger.generation + 1, ledger.failures, ledger.hardware_incidents]
    counts += [*ledger.restarts.values(), *ledger.blames.values()]
    if history.format != _FORMAT:
        raise MalformedError(f"it is in format {history.format}, not {_FORMAT}")
    if not all(0 <= count < 2**63 for count in counts):
        raise MalformedError("it has a count that is out of range")
    return ledger
