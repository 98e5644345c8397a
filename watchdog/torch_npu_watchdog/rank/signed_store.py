"""The watchdog's keys in a job's store, which anybody may write to."""

import hmac
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

_ABSENT = b"(absent)"
_SIGNATURE_BYTES = 32

_T = TypeVar("_T")
Clone = Callable[[Any], Any]


class SignedStore:
    """Each value is signed together with its key, and one with a bad signature counts as absent.

    No method waits for a key. `clone` stands in for the store's own method of that name.
    """

    def __init__(self, store: Any, secret: bytes, clone: Clone | None = None) -> None:
        self.wrapped, self._secret, self._clone = store, secret, clone

    def clone_wrapped(self) -> Any:
        """The wrapped store, on a connection that nobody else uses."""
        return self._clone(self.wrapped) if self._clone else self.wrapped.clone()

    def full_key(self, key: str) -> str:
        """What the wrapped store calls it."""
        return f"watchdog/{key}"

    def sealed(self, key: str, value: object) -> bytes:
        """What the wrapped store holds for it."""
        text = msgspec.msgpack.encode(value)
        return self._signature(key, text) + text

    def unsealed(self, key: str, raw: bytes, kind: type[_T]) -> _T | None:
        """None unless it is signed and of that kind."""
        try:
            text = self._verified(key, raw)
            return msgspec.msgpack.decode(text, type=kind) if text else None
        except ValueError:
            return None

    def has(self, *keys: str) -> bool:
        """Whether all hold something, signed or not."""
        return bool(self.wrapped.check([self.full_key(key) for key in keys]))

    def read(self, key: str, kind: type[_T]) -> _T | None:
        """None unless it is there, signed and of that kind."""
        return self.unsealed(key, self.raw(key), kind) if self.has(key) else None

    def is_foreign(self, key: str) -> bool:
        """Whether it holds something that was not signed with this secret."""
        return self.has(key) and bool(raw := self.raw(key)) and self._verified(key, raw) is None

    def raw(self, key: str) -> bytes:
        """Empty if it is absent. Then a compare-and-set returns what was expected; `get` waits.

        On a TCPStore that also wakes whoever waits for the key, so ask `has` if somebody may.
        """
        raw: bytes = self.wrapped.compare_set(self.full_key(key), _ABSENT, _ABSENT)
        return b"" if raw == _ABSENT else raw

    def set_raw(self, key: str, raw: bytes) -> None:
        """Whatever the key holds."""
        self.wrapped.set(self.full_key(key), raw)

    def replace_raw(self, key: str, old: bytes, new: bytes) -> bool:
        """Only if the key still holds `old`. Returns whether it holds `new` afterwards."""
        return bool(self.wrapped.compare_set(self.full_key(key), old, new) == new)

    def wake_waiters(self, key: str) -> None:
        """With `USE_LIBUV=0` a compare-and-set wakes nobody. An absent key is left empty."""
        self.wrapped.append(self.full_key(key), b"")

    def delete(self, key: str) -> None:
        """It need not be there."""
        self.wrapped.delete_key(self.full_key(key))

    def _verified(self, key: str, raw: bytes) -> bytes | None:
        signature, text = raw[:_SIGNATURE_BYTES], raw[_SIGNATURE_BYTES:]
        return text if raw and hmac.compare_digest(signature, self._signature(key, text)) else None

    def _signature(self, key: str, text: bytes) -> bytes:
        return hmac.digest(self._secret, f"{key}\0".encode() + text, "sha256")
