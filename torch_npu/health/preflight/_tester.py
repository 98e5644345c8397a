"""The steps of a pre-flight check, as one device's process takes them."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta

import torch

from torch_npu import npu
from torch_npu._C._distributed_c10d import ProcessGroupHCCL
from torch_npu._local_job import LOOPBACK
from torch_npu._torch_private import PrefixStore, TCPStore
from torch_npu.health.checks import _links, _memory, _vendor
from torch_npu.health.checks._compute import ComputeCheck
from torch_npu.health.checks._timing import REFERENCE_SPEEDS, best_time


class DeviceTester:
    """Lives in one device's process. `DeviceWorkers` calls its methods by name."""

    def __init__(self, device: int, index: int, sharers: int, timeout: float, secret: str) -> None:
        self._secret = secret
        self._device, self._index, self._sharers = device, index, sharers
        self._timeout = timedelta(seconds=timeout)
        self._compute: ComputeCheck | None = None
        self._kernels: dict[str, Callable[[], object]] = {}
        self._link_tester: _links.LinkTester | None = None
        self._groups: dict[tuple[int, ...], ProcessGroupHCCL] = {}

    def open(self) -> tuple[str, float, int]:
        """The device's name, the share of its memory that is in use, and this process's port."""
        # This is no job: it must not take a job's ports, files or place in a rank table.
        os.environ.update(TORCH_NPU_WATCHDOG="0", LOCAL_RANK=str(self._index))
        os.environ["TORCH_NPU_JOB_SECRET"] = self._secret
        os.environ.pop("RANK_TABLE_FILE", None)
        torch.set_num_threads(1)
        npu.set_device(self._index)
        free, total = npu.mem_get_info()
        with socket.create_server((LOOPBACK, 0)) as listener:
            port = listener.getsockname()[1]
            self._store = TCPStore(LOOPBACK, port, None, True, master_listen_fd=listener.detach())
        return npu.get_device_name(), 1 - free / total, port

    def stress(self, seconds: float) -> tuple[int, str | None]:
        """Computes for that long. Returns the operations so far, and what was wrong."""
        # Where devices are made of cores, together they load all of them.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // self._sharers))
        self._compute = self._compute or ComputeCheck()
        self._compute.run(seconds)
        torch.set_num_threads(1)
        return self._compute.operations, self._compute.problem()

    def check_memory(self, seconds: float) -> _memory.MemoryResult:
        """Tests as much memory as the time allows."""
        self._compute = None
        npu.empty_cache()
        result = _memory.check_memory(seconds, self._sharers)
        npu.empty_cache()
        return result

    def fit(self) -> dict[str, int]:
        """The size of each reference kernel that suits this device."""
        return {name: each.fit() for name, each in REFERENCE_SPEEDS.items()}

    def measure(self, sizes: dict[str, int]) -> dict[str, float]:
        """One sample of each reference kernel's speed."""
        if not self._kernels:
            self._kernels = {
                name: each.prepare(sizes[name]) for name, each in REFERENCE_SPEEDS.items()
            }
        return {
            name: REFERENCE_SPEEDS[name].amount(sizes[name]) / best_time(kernel)
            for name, kernel in self._kernels.items()
        }

    def join(self, members: tuple[int, ...], port: int) -> None:
        """Needs no link to work."""
        self._group(members, port).eager_connect_single_device(torch.device("npu", self._index))

    def check_link(self, pair: _links.Pair, port: int, size: int) -> _links.TransferStats:
        """Exchanges patterns with the other device of `pair`."""
        return self._tester_for(size).check(self._group(pair, port), 1 - pair.index(self._device))

    def measure_link(self, pair: _links.Pair, port: int, size: int) -> _links.TransferStats:
        """Times transfers with the other device of `pair`."""
        return self._tester_for(size).measure(self._group(pair, port), 1 - pair.index(self._device))

    def vendor_cores(self) -> str:
        """Runs the vendor's test of the cores, with the memory freed for it."""
        self._kernels.clear()
        npu.empty_cache()
        result = _vendor.check_cores()
        npu.empty_cache()
        return result

    def vendor_links(self, members: tuple[int, ...], port: int) -> str:
        """Runs the vendor's test of the links. All `members` must call it."""
        return _vendor.check_links(self._group(members, port))

    def _tester_for(self, size: int) -> _links.LinkTester:
        self._link_tester = self._link_tester or _links.LinkTester(size)
        return self._link_tester

    def _group(self, members: tuple[int, ...], port: int) -> ProcessGroupHCCL:
        """Each pair has a group of its own, which needs no other device to be well."""
        if members not in self._groups:
            store = PrefixStore(str(members), TCPStore(LOOPBACK, port, timeout=self._timeout))
            rank = members.index(self._device)
            self._groups[members] = ProcessGroupHCCL(store, rank, len(members), self._timeout)
        return self._groups[members]
