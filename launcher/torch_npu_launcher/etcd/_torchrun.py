"""The `etcd-v3` rendezvous under PyTorch's own agent, with what `torch_npu_run` does by itself."""

import contextlib
import os
import threading

import psutil
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousParameters

from torch_npu.distributed._parallel_store import ParallelStore
from torch_npu_launcher.etcd._handler import EtcdHandler
from torch_npu_launcher.etcd._lease import log
from torch_npu_launcher.util import _secret
from torch_npu_launcher.workers import _store

_MARGIN_SECONDS = 1  # Before the lease runs out.


class TorchrunHandler(EtcdHandler):
    """Threads: one for each round, which ends before the next round or when this node leaves."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        super().__init__(parameters)
        self._workers_store: ParallelStore | None = None
        self._workers_have_stopped = threading.Event()

    @property
    def use_agent_store(self) -> bool:
        """Or rank 0 would serve the workers' store, on every interface."""
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        """Also hands the secret to the workers, and has them killed if the lease runs out."""
        self._workers_have_stopped.set()
        info = super().next_rendezvous()
        if info.rank:
            self._workers_store = None
        os.environ[_secret.VARIABLE] = self.secret  # The workers inherit it.
        self._workers_have_stopped = stopped = threading.Event()
        assert info.bootstrap_store_info is not None
        arguments = stopped, info.bootstrap_store_info.master_port
        threading.Thread(target=self._fence, args=arguments, name="etcd-fence", daemon=True).start()
        return info

    def _workers_address(self) -> tuple[str | None, int | None]:
        self._workers_store = store = _store.serve(self._local_addr)
        return store.host, store.port

    def _leave(self, reason: str, succeeded_in: int = 0) -> None:
        self._workers_have_stopped.set()
        if self.secret and not self._given_secret:  # A later run here must not take it as given.
            os.environ.pop(_secret.VARIABLE, None)
        super()._leave(reason, succeeded_in)

    def _fence(self, stopped: threading.Event, port: int) -> None:
        """The agent gives workers longer to stop than the lease keeps their place."""
        marks = {"TORCHELASTIC_RUN_ID": self._run_id, "MASTER_PORT": str(port)}
        while not stopped.wait(0.2) and not self.outcome:
            if self.lease_remaining() > _MARGIN_SECONDS:
                continue
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if marks.items() <= process.environ().items():
                        log.warning("Killing pid %d, as its place may be given away.", process.pid)
                        process.kill()
