"""Keeps a step from being saved if the ranks disagree about it, or about a call before it."""

from collections.abc import Iterable

import torch.distributed as dist

from torch_npu._errors import ErrCode, dist_error
from torch_npu_watchdog.diagnosis.signatures import Signatures, agree
from torch_npu_watchdog.rank import job

_VERDICT_SECONDS = 5


def of_this_rank() -> Signatures:
    """The rolling signatures of this rank's calls, by group."""
    return {name: marks for each in job.open_jobs() for name, marks in each.signatures().items()}


def check_save(of_all_ranks: Iterable[tuple[int, bool, Signatures]]) -> None:
    """Takes each rank's step, `blocking` and signatures, and raises if any of them differ."""
    steps, ways, signatures = zip(*of_all_ranks, strict=True)
    if not agree(signatures):
        verdict = job.current().await_verdict(_VERDICT_SECONDS) if job.open_jobs() else None
        cause = verdict or "mismatch: no culprit, but the ranks have made different calls."
        raise dist.DistBackendError(
            f"{cause}\nStep {steps[0]} is not saved." + dist_error(ErrCode.HCCL)
        )
    if len(set(steps)) > 1:
        problem = f"The ranks are saving different steps: {sorted(set(steps))}."
    elif len(set(ways)) > 1:
        problem = "Some ranks are saving with blocking=False, and others are not."
    else:
        return
    raise ValueError(problem + dist_error(ErrCode.PARAM))
