"""How a run has finished, which is also the exit status of its spares."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """Whether the run has succeeded, and why it has ended."""

    succeeded: bool
    reason: str

    def __str__(self) -> str:
        return f"the run has {'succeeded' if self.succeeded else 'failed'}: {self.reason}"
