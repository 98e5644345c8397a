"""Reads incident files."""

from typing import Annotated, Any

from msgspec import Meta

from torch_npu_watchdog.board.records import INCIDENT_SCHEMA, Incident
from torch_npu_watchdog.dumps.loading import Int, Rank, UnreadableError, convert


class IncidentFile(Incident, kw_only=True):
    """An `Incident` from anywhere. If its evidence is of no use, its verdict still stands."""

    kind: str
    culprit_ranks: list[Rank] = []  # noqa: RUF012  (msgspec copies it)
    suspect_ranks: list[Rank] = []  # noqa: RUF012
    time: Annotated[float, Meta(ge=-(2**62), le=2**62)] = 0
    evidence: dict[str, Any] | None = None  # type: ignore[assignment]

    @property
    def ranks(self) -> list[Any]:
        """The states in its evidence, which have not been checked."""
        ranks = (self.evidence or {}).get("ranks")
        return ranks if isinstance(ranks, list) else []


def read(content: dict[Any, Any]) -> IncidentFile:
    """Checks a loaded file. The schema comes first, since another one may have other fields."""
    schema = convert(content["schema"], Int, "schema")
    if schema != INCIDENT_SCHEMA:
        advice = ": upgrade it" if schema > INCIDENT_SCHEMA else ""
        raise UnreadableError(
            f"has schema {schema}, and this torch-npu reads {INCIDENT_SCHEMA}{advice}"
        )
    given = {name: value for name, value in content.items() if value is not None}
    return convert(given, IncidentFile)
