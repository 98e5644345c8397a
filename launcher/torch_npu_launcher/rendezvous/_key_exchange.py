"""How launchers come to trust each other through a store that anybody can read and write."""

import contextlib
import time
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousTimeoutError

from torch_npu._C._distributed_c10d import AuthenticatedStore
from torch_npu_launcher.util import _secret
from torch_npu_launcher.util._console import say
from torch_npu_launcher.util._waiting import POLL_SECONDS

_FINGERPRINT = "launcher/fingerprint"


class GivenSecret:
    """The user's secret, or the lack of one, in which all nodes of a run must agree."""

    def __init__(self, run_id: str) -> None:
        self._secret = _secret.given()
        self._fingerprint = _secret.fingerprint(self._secret, run_id).encode()

    def protect(self, store: Any) -> Any:
        """The store with its values signed, if there is a secret."""
        return AuthenticatedStore(store, self._secret) if self._secret else store

    def announce(self, store: Any) -> None:
        """Publishes the fingerprint that newcomers must have."""
        store.set(_FINGERPRINT, self._fingerprint)

    def await_agreement(self, store: Any, seconds: float) -> None:
        """Anybody may have written another fingerprint, so it waits for a node to correct it."""
        problem = f"this node's {_secret.VARIABLE} is not that of the run with its id"
        deadline, has_warned = time.monotonic() + seconds, False
        while store.compare_set(_FINGERPRINT, "", self._fingerprint) != self._fingerprint:
            if time.monotonic() > deadline:
                raise RendezvousTimeoutError(f"{problem}. Give all nodes the same, or none.")
            if not has_warned:
                say(f"warning: {problem}, so it cannot join")
            has_warned = True
            time.sleep(10 * POLL_SECONDS)


def exchange_key(store: Any, index: int, size: int, seconds: float) -> str | None:
    """A new key for one round's nodes, which no reader of `store` learns. None if it did not come.

    The first node makes it, and seals it to a public key of each of the others.
    """
    if size == 1:
        return _secret.generate()
    deadline = time.monotonic() + seconds
    return _receive_key(store, index, deadline) if index else _send_key(store, size, deadline)


def _send_key(store: Any, size: int, deadline: float) -> str:
    from nacl.exceptions import CryptoError  # A job on one node does without the import.
    from nacl.public import PublicKey, SealedBox

    key, waiting = _secret.generate(), set(range(1, size))
    # A node that does not ask in time is silent in the round, and is dealt with there.
    while waiting and time.monotonic() < deadline:
        for node in [node for node in waiting if store.check([f"launcher/public-key/{node}"])]:
            with contextlib.suppress(CryptoError):
                box = SealedBox(PublicKey(store.get(f"launcher/public-key/{node}")))
                store.set(f"launcher/sealed-key/{node}", box.encrypt(bytes.fromhex(key)))
                waiting.remove(node)
        time.sleep(POLL_SECONDS if waiting else 0)
    return key


def _receive_key(store: Any, index: int, deadline: float) -> str | None:
    from nacl.exceptions import CryptoError
    from nacl.public import PrivateKey, SealedBox

    private, sealed = PrivateKey.generate(), f"launcher/sealed-key/{index}"
    store.set(f"launcher/public-key/{index}", bytes(private.public_key))
    while time.monotonic() < deadline:
        with contextlib.suppress(CryptoError):
            if store.check([sealed]) and (key := SealedBox(private).decrypt(store.get(sealed))):
                return key.hex()
        time.sleep(POLL_SECONDS)
    return None
