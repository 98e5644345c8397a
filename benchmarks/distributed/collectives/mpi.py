"""Three MPIs through mpi4py. As a program, it is one of their ranks."""

import importlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.distributed.collectives.job import BUILD, CORES, LIFETIME, pin, serve
from torch_npu.cli import _launch
from torch_npu.cli._bench.cases import Case
from torch_npu_watchdog.cli.errors import CommandError


@dataclass(frozen=True)
class Mpi:
    """`wheel` is its maker's on PyPI. Without one, it is the system's Open MPI."""

    wheel: str | None = None

    @property
    def _is_mpich(self) -> bool:
        return self.wheel is not None and self.wheel.startswith("mpich")

    def takes(self, case: Case) -> bool:
        """MPI cannot add bfloat16, and MPICH only spins, so it needs a core for each rank."""
        can_compute = case.dtype == torch.float32 or "reduce" not in case.op
        return can_compute and not (self._is_mpich and case.ranks > CORES)

    def launch(self, ranks: int, address: str) -> None:
        """Runs ranks that serve at the address."""
        mpiexec, env = self._install()
        command = [mpiexec, "-n", str(ranks)]
        if self._is_mpich:
            command += ["-launcher", "fork", "-hosts", "localhost", "-bind-to", "core"]
        else:
            command += ["--host", f"localhost:{CORES}", "--allow-run-as-root"]
        if ranks > CORES:
            # Otherwise ranks that wait spin on the cores that the others need.
            command += ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
        # Under `-m mpi4py` an exception on one rank ends the job instead of hanging it.
        command += [sys.executable, "-m", "mpi4py", "-m", __spec__.name, address]
        _launch.run_command(command, LIFETIME, env)

    def _install(self) -> tuple[str, dict[str, str]]:
        if self.wheel is None:
            if not (mpiexec := shutil.which("mpiexec.openmpi")):
                raise CommandError("install Debian's openmpi-bin, or leave out openmpi-4")
            return mpiexec, _launch.ONE_MACHINE_ENV | {"MPI4PY_LIBMPI": "libmpi.so.40"}
        prefix = BUILD / self.wheel.replace("==", "-")
        if not prefix.exists():  # Each has its own, since all name their files alike.
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-script-location"]
            subprocess.run([*pip, f"--prefix={prefix}", self.wheel], check=True, timeout=600)
        library = {"MPI4PY_LIBMPI": str(min(prefix.glob("lib/libmpi.so.*")))}
        path = {"PATH": f"{prefix}/bin:{os.environ['PATH']}"}
        return str(prefix / "bin/mpiexec"), _launch.ONE_MACHINE_ENV | library | path


class _Communicator:
    """MPI_COMM_WORLD through mpi4py's buffer API."""

    def __init__(self) -> None:
        # Importing this module starts MPI, which only MPI's own ranks may do.
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._world = self._mpi.COMM_WORLD
        self.rank: int = self._world.rank

    def copy_in(self, values: torch.Tensor) -> torch.Tensor:
        # NumPy's own memory, with the huge pages that an mpi4py user would get.
        return torch.from_numpy(values.view(torch.uint8).numpy().copy()).view(values.dtype)

    def bind(self, op: str, output: torch.Tensor, source: torch.Tensor) -> Callable[[], object]:
        # Naming the type spares mpi4py from working it out at every call.
        kind = self._mpi.FLOAT if output.dtype == torch.float32 else self._mpi.UINT16_T
        send, receive = ([each.view(torch.uint8).numpy(), kind] for each in (source, output))
        # Open MPI 4.1 is much slower at large sizes with Reduce_scatter_block than with shares.
        shares = [output.numel()] * self._world.size
        return {
            "all_reduce": partial(self._world.Allreduce, self._mpi.IN_PLACE, receive),
            "all_gather": partial(self._world.Allgather, send, receive),
            "reduce_scatter": partial(self._world.Reduce_scatter, send, receive, shares),
            "all_to_all": partial(self._world.Alltoall, send, receive),
        }[op]

    def barrier(self) -> None:
        self._world.Barrier()

    def synchronize(self) -> None:
        """MPI's blocking calls leave nothing to wait for."""

    def share(self, value: float) -> list[float]:
        return list(self._world.allgather(value))


if __name__ == "__main__":
    comm = _Communicator()
    pin(comm.rank)  # A rank that MPI has bound has only one core to choose from.
    serve(comm, sys.argv[1])
