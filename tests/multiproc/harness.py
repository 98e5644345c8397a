"""The package's own `run_ranks`, and a way to give it another server."""

import multiprocessing.forkserver
import os
import sys
from contextlib import contextmanager
from unittest import mock

from torch_npu.testing import Rank, _ranks, run_ranks

__all__ = ["Rank", "preloading", "run_ranks"]


@contextmanager
def preloading(*modules):
    """Inside, ranks come from a server that has also imported `modules`. Other ranks never do."""
    server = multiprocessing.forkserver._forkserver
    server._stop()
    try:
        with mock.patch.object(_ranks, "preloaded", [*_ranks.preloaded, *modules]):
            server.set_forkserver_preload(_ranks.preloaded)
            # Older Pythons do not hand sys.path to the server.
            with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
                server.ensure_running()
            yield
    finally:
        server._stop()
