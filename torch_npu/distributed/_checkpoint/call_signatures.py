"""Keeps a step out of the folder if the ranks have disagreed about a call before it."""

from collections.abc import Iterable

import torch.distributed as dist

from torch_npu._errors import ErrCode, dist_error
from torch_npu_watchdog.diagnosis.signatures import Signatures, agree
from torch_npu_watchdog.rank import job

_VERDICT_SECONDS = 5


def of_this_rank() -> Signatures:
    """The rolling signatures of this rank's calls, by group."""
    return {name: marks for each in job.open_jobs() for name, marks in each.signatures().items()}


def check(of_all_ranks: Iterable[Signatures], consequence: str) -> None:
    """Raises the watchdog's verdict, followed by `consequence`, if the signatures differ."""
    if agree(of_all_ranks):
        return
    verdict = job.current().await_verdict(_VERDICT_SECONDS) if job.open_jobs() else None
    cause = verdict or "mismatch: no culprit, but the ranks have made different calls."
    raise dist.DistBackendError(f"{cause}\n{consequence}." + dist_error(ErrCode.HCCL))
