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

    @classmethod
    def parse(cls, pair: Message) -> "Entry":
        """Makes one from the gateway's JSON, which leaves out whatever is false, zero or empty."""
        return cls(
            base64.b64decode(pair["key"]).decode(errors="replace"),
            base64.b64decode(pair.get("value", "")),
            int(pair.get("create_revision", 0)),
            int(pair["mod_revision"]),
            int(pair.get("version", 0)),
        )


def _encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def one(key: str) -> Message:
    """The range that holds only `key`."""
    return {"key": _encode(key)}


def under(folder: str, first: str = "") -> Message:
    """All keys that begin with `folder`, which ends in a slash, from the name `first` on."""
    return {"key": _encode(folder + first), "range_end": _encode(folder[:-1] + chr(ord("/") + 1))}


def first_key(keys: Message) -> str:
    """Where a range begins."""
    return base64.b64decode(keys["key"]).decode()


def outside(folder: str) -> list[Message]:
    """The two ranges of all other keys."""
    inside, no_limit = under(folder), _encode("\0")
    return [
        {"key": no_limit, "range_end": inside["key"]},
        {"key": inside["range_end"], "range_end": no_limit},
    ]


def read(keys: Message, **options: int) -> Message:
    """The operation that returns a range. The options are the fields of etcd's RangeRequest."""
    return {"request_range": {**keys, **options}}


def put(key: str, value: str | bytes, lease: int) -> Message:
    """The operation that writes a key, which then ends with the lease."""
    return {"request_put": {**one(key), "value": _encode(value), "lease": str(lease)}}


def delete(keys: Message) -> Message:
    """The operation that deletes a range."""
    return {"request_delete_range": keys}


def nested(when: list[Message], then: list[Message], otherwise: list[Message]) -> Message:
    """The operation that is a transaction itself."""
    return {"request_txn": {"compare": when, "success": then, "failure": otherwise}}


def modified_at(keys: Message, revision: int) -> Message:
    """The condition that the keys were last written at `revision`."""
    return {**keys, "target": "MOD", "result": "EQUAL", "mod_revision": str(revision)}


def absent(keys: Message) -> Message:
    """The condition that the range is empty."""
    return modified_at(keys, 0)


def present(key: str) -> Message:
    """The condition that the key exists."""
    return {**one(key), "target": "VERSION", "result": "GREATER", "version": "0"}


def has_value(key: str, value: bytes) -> Message:
    """The condition that the key exists and holds `value`."""
    return {**one(key), "target": "VALUE", "result": "EQUAL", "value": _encode(value)}


def has_version(key: str, version: int) -> Message:
    """The condition that the key has been written that many times."""
    return {**one(key), "target": "VERSION", "result": "EQUAL", "version": str(version)}


class Reply(NamedTuple):
    """Whether a transaction's conditions held, and what it has read."""

    succeeded: bool
    revision: int
    entries: dict[str, Entry]

    @classmethod
    def parse(cls, reply: Message) -> "Reply":
        """Makes one from the gateway's JSON."""
        ranges = [response.get("response_range", {}) for response in reply.get("responses", ())]
        entries = [Entry.parse(pair) for found in ranges for pair in found.get("kvs", ())]
        return cls(
            succeeded=bool(reply.get("succeeded")),
            revision=int(reply["header"]["revision"]),
            entries={entry.key: entry for entry in entries},
        )
