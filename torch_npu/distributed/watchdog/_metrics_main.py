"""The process behind a job's endpoint: ``_metrics_main.py BOARD LISTENING_FD PID_OF_RANK``."""

import os
import socket
import sys
import threading
import time
import types
from pathlib import Path

_POLL_SECONDS = 0.1


def _skip_package_imports() -> None:
    """Make this folder's modules importable without the packages above, which load torch."""
    names = "torch_npu.distributed.watchdog", "torch_npu.distributed", "torch_npu"
    for name, folder in zip(names, Path(__file__).parents, strict=False):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]


def _serve(board: Path, listener: socket.socket) -> None:
    from torch_npu.distributed.watchdog import _board, _metrics_server

    try:
        from torch_npu.distributed.watchdog._metrics_http import Server
        from torch_npu.distributed.watchdog._metrics_page import Page

        page = Page()
        Server(
            listener,
            lambda asked_at: page.render(_board.read_jobs([board], asked_at)),
            _metrics_server.warn,
        ).serve_forever()
    except Exception as error:
        _metrics_server.warn(f"{error}. The job continues without metrics.")
        os._exit(1)


def _main(board: Path, listener: socket.socket, rank_pid: int) -> None:
    from torch_npu.distributed.watchdog import _board

    # On a thread, imports included, so that nothing delays the end of a short job's endpoint.
    threading.Thread(target=_serve, args=(board, listener), daemon=True).start()
    nowhere = os.open(os.devnull, os.O_WRONLY)
    while _board.is_occupied(board):
        if os.getppid() != rank_pid:
            os.dup2(nowhere, 2)  # Whoever reads that rank's stderr is waiting for its end.
        time.sleep(_POLL_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    _skip_package_imports()
    _main(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
