"""Dataclasses as JSON, for the store. What comes back from there is checked, field by field."""

import dataclasses
import json
import types
import typing
from typing import Any, TypeVar

_T = TypeVar("_T")


class MalformedError(ValueError):
    pass


def encode(message: Any) -> str:
    return json.dumps(dataclasses.asdict(message))


def decode(kind: type[_T], text: bytes | str) -> _T:
    try:
        message: _T = _build(kind, json.loads(text))
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"a {kind.__name__} in the store is malformed: {error}") from None
    return message


def _build(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _build(parts[0], value)
    if origin is list and isinstance(value, list):
        return [_build(parts[0], each) for each in value]
    if origin is dict and isinstance(value, dict):
        return {key: _build(parts[1], each) for key, each in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = typing.get_type_hints(kind)
        if missing := fields.keys() - value.keys():
            raise ValueError(f"it lacks {', '.join(sorted(missing))}")
        return kind(**{name: _build(fields[name], value[name]) for name in fields})
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise ValueError(f"expected {getattr(kind, '__name__', kind)}, got {type(value).__name__}")
