"""The parts of etcd's transactions, as its JSON gateway spells them."""

import base64
from typing import Any, NamedTuple

Message = dict[str, Any]


class Entry(NamedTuple):
    """A key with its value, its two revisions and the number of its writes."""

    key: str
    value: bytes
    created: int
    modified: int
    version: int


def _encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def one(key: str) -> Message:
    """The range that holds only `key`."""
    return {"key": _encode(key)}


def under(folder: str) -> Message:
    """All keys that begin with `folder`, which ends in a slash."""
    return {"key": _encode(folder), "range_end": _encode(folder[:-1] + chr(ord("/") + 1))}


def read(keys: Message, keys_only: bool = False) -> Message:
    """The operation that returns a range."""
    return {"request_range": {**keys, "keys_only": keys_only}}


def count(keys: Message) -> Message:
    """The operation that counts a range's keys."""
    return {"request_range": {**keys, "count_only": True}}


def put(key: str, value: str | bytes, lease: int) -> Message:
    """The operation that writes a key, which then ends with the lease."""
    return {"request_put": {**one(key), "value": _encode(value), "lease": str(lease)}}


def delete(keys: Message) -> Message:
    """The operation that deletes a range."""
    return {"request_delete_range": keys}


def modified_at(keys: Message, revision: int) -> Message:
    """The condition that the keys were last written at `revision`."""
    return {**keys, "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}


def unmodified_since(keys: Message, revision: int) -> Message:
    """The condition that no key was written after `revision`."""
    return {**keys, "target": "MOD", "result": "LESS", "mod_revision": str(revision + 1)}


def absent(keys: Message) -> Message:
    """The condition that the range is empty."""
    return modified_at(keys, 0)


def has_version(key: str, version: int) -> Message:
    """The condition that the key has been written that many times."""
    return {**one(key), "target": "VERSION", "result": "EQUAL", "version": str(version)}


class Reply(NamedTuple):
    """Whether a transaction's conditions held, and what it has read."""

    succeeded: bool
    revision: int
    entries: dict[str, Entry]
    counted: int

    @classmethod
    def parse(cls, reply: Message) -> "Reply":
        """Makes one from the gateway's JSON."""
        # The gateway leaves out whatever is false, zero or empty.
        ranges = [response.get("response_range", {}) for response in reply.get("responses", ())]
        entries = [
            Entry(
                base64.b64decode(pair["key"]).decode(errors="replace"),
                base64.b64decode(pair.get("value", "")),
                int(pair["create_revision"]),
                int(pair["mod_revision"]),
                int(pair["version"]),
            )
            for found in ranges
            for pair in found.get("kvs", ())
        ]
        return cls(
            succeeded=bool(reply.get("succeeded")),
            revision=int(reply["header"]["revision"]),
            entries={entry.key: entry for entry in entries},
            counted=sum(int(found.get("count", 0)) for found in ranges),
        )
