"""Dataclasses as JSON, for the store. What comes back from there is checked, field by field."""

import contextlib
import json
from typing import Any, TypeVar

import msgspec

_T = TypeVar("_T")


class MalformedError(ValueError):
    """What the store holds is not the message that was expected."""


def encode(message: Any) -> str:
    """A dataclass as JSON."""
    return json.dumps(msgspec.to_builtins(message))


def decode(kind: type[_T], text: bytes | str) -> _T:
    """The `kind` that `text` holds. Raises MalformedError for anything else."""
    # Every node decodes a plan that lists all nodes. A text that comes out the same lacks nothing.
    with contextlib.suppress(ValueError, msgspec.MsgspecError, RecursionError):
        message = msgspec.json.decode(text, type=kind)
        if msgspec.json.format(msgspec.json.encode(message), indent=0) == text:
            return message
    try:
        content = json.loads(text)  # Unlike msgspec's parser, it takes names that are not UTF-8.
        message = msgspec.convert(content, kind)
        _refuse_defaults(msgspec.to_builtins(message), content)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise MalformedError(f"a {kind.__name__} in the store is malformed: {error}") from None
    return message


def _refuse_defaults(decoded: Any, content: Any) -> None:
    """msgspec fills in a missing field, and a history would then lose its counts unnoticed."""
    if isinstance(decoded, dict):
        if missing := decoded.keys() - content.keys():
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        for name, value in decoded.items():
            _refuse_defaults(value, content[name])
    elif isinstance(decoded, list | tuple):
        for value, given in zip(decoded, content, strict=True):
            _refuse_defaults(value, given)
