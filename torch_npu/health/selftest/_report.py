"""What a self-test has found. Its JSON form is a format that users keep."""

from typing import Any

import msgspec

SCHEMA = 1


class Result(msgspec.Struct):
    """One check. It has passed if there is no problem."""

    part: str
    name: str
    problem: str | None


class Report(msgspec.Struct):
    """All checks, and the machine as `torch-npu info --json` describes it."""

    schema: int
    passed: bool
    ranks: int
    info: dict[str, Any]
    results: list[Result]
