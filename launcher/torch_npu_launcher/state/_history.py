"""Keeps a run's state in the rendezvous, for launchers that find nobody who knows it."""

import contextlib
from dataclasses import dataclass
from typing import Any

from torch_npu_launcher.state._codec import MalformedError, decode, encode
from torch_npu_launcher.state._policy import RunState

_KEY = "launcher/history"
_FORMAT = 1


@dataclass(frozen=True)
class _History:
    format: int
    state: RunState


def load(store: Any) -> RunState | None:
    """The recorded state, if any. Raises MalformedError if it cannot be read."""
    return _parse(store.get(_KEY)) if store.check([_KEY]) else None


def save(store: Any, state: RunState) -> None:
    """Any node may call it at any time, since it never replaces a newer state."""
    text = encode(_History(_FORMAT, state)).encode()
    while True:
        old = store.get(_KEY) if store.check([_KEY]) else b""
        with contextlib.suppress(MalformedError):
            if _parse(old).recency >= state.recency:
                return
        if store.compare_set(_KEY, old, text) == text:
            return


def _parse(text: bytes) -> RunState:
    history = decode(_History, text)
    state = history.state
    counts = [state.revision, state.generation + 1, state.failures, state.hardware_incidents]
    counts += [*state.restarts.values(), *state.blames.values()]
    if history.format != _FORMAT:
        raise MalformedError(f"it is in format {history.format}, not {_FORMAT}")
    if not all(0 <= count < 2**63 for count in counts):
        raise MalformedError("it has a count that is out of range")
    return state
