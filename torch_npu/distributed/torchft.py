"""`hccl` between the replica groups of torchft. Importing this needs torchft."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from torch_npu import npu
from torch_npu._C import _distributed_c10d as _c10d
from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private import Store
from torch_npu.distributed.watchdog import _publisher

__all__ = ["ProcessGroupHCCL"]


class ProcessGroupHCCL(ProcessGroupWrapper):  # type: ignore[misc]
    """The process group for a `torchft.Manager`, which makes it anew for each quorum.

    Each call returns when its operation has ended. A failed operation would otherwise fail
    whatever uses the device next, and with it the replica group that should go on.
    """

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        if not os.environ.get("TORCH_NPU_JOB_SECRET"):
            raise RuntimeError(
                "torchft's replica groups are started apart, so they share no secret. Give all of "
                "them the same TORCH_NPU_JOB_SECRET." + dist_error(ErrCode.VALUE)
            )
        if os.environ.get("RANK_TABLE_FILE"):
            raise RuntimeError(
                "A rank table describes one replica group, and HCCL cannot reach the others from "
                "it. Unset RANK_TABLE_FILE." + dist_error(ErrCode.NOT_SUPPORT)
            )
        super().__init__(timeout)
        self._error: Exception | None = None

    def getBackendName(self) -> str:
        """The name under which torchft registers it."""
        return "torchft-hccl"

    def errored(self) -> Exception | None:
        """What an operation of this quorum has failed with."""
        return self._error

    def shutdown(self) -> None:
        """Leaves the quorum's group."""
        self.abort(errored=False)

    def _create_pg(self, store: Store, rank: int, world_size: int) -> dist.ProcessGroup:
        options = _c10d.ProcessGroupHCCL.Options()
        options._timeout = self._timeout
        options.group_id = f"torchft quorum {self._quorum_id}"
        options.global_ranks_in_group = self._ranks_across_replicas(world_size)
        # A verdict would end the job that torchft is there to keep going.
        with _publisher.without_new_job():
            backend = _c10d.ProcessGroupHCCL(store, rank, world_size, options)
        group = dist.ProcessGroup(store, rank, world_size)
        group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
        group._register_backend(torch.device("npu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
        self._error = None
        return group

    def _ranks_across_replicas(self, size: int) -> list[int]:
        """torchft numbers them by the digits that end each replica's id, which may have none."""
        if len(set(self._global_ranks or ())) == size:
            return list(self._global_ranks)
        stride, first = self._group_world_size or 1, self._group_rank or 0
        return list(range(first, first + size * stride, stride))

    @contextlib.contextmanager
    def _run_context(self) -> Iterator[None]:
        if self._error:
            raise self._error
        try:
            yield
        except dist.DistBackendError as error:
            self._error = error
            self.abort()  # The device forgets an error that was raised, once its group has gone.
            raise

    def _wrap_work(self, work: dist.Work, opts: object) -> dist.Work:
        work.wait()
        npu.current_stream().synchronize()
        work.wait()  # Raises if it has failed.
        return _EndedWork(work.get_future().value())


class _EndedWork(dist.Work):
    """Its future knows no device, so torchft's callbacks run on the caller's stream.

    torchft goes back to that stream by itself only on CUDA and XPU.
    """

    def __init__(self, result: object) -> None:
        super().__init__()
        self._future: torch.futures.Future[object] = torch.futures.Future()
        self._future.set_result(result)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[object]:
        return self._future
