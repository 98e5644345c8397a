"""The package's own `run_ranks`, and the server that its ranks are forked from."""

import multiprocessing.forkserver
import os
import sys
from contextlib import contextmanager
from unittest import mock

from torch_npu.testing import Rank, _ranks, run_ranks

__all__ = ["Rank", "preloading", "run_ranks", "start_server"]

_server = multiprocessing.forkserver._forkserver


def start_server():
    """Unless it runs. It keeps this moment's environment, for every `forkserver` child."""
    _server.set_forkserver_preload(_ranks.preloaded)
    _server.ensure_running()


@contextmanager
def preloading(*modules):
    """Inside, ranks come from a server that has also imported `modules`. Other ranks never do."""
    _server._stop()
    try:
        with mock.patch.object(_ranks, "preloaded", [*_ranks.preloaded, *modules]):
            # Older Pythons do not hand sys.path to the server.
            with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
                start_server()
            yield
    finally:
        _server._stop()
