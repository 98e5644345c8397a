import pytest

from launcher.etcd.nodes import Run
from launcher.etcd.server import Etcd
from launcher.jobs import Job


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


@pytest.fixture(scope="module")
def etcd():
    """One server for a file's tests, which keep apart by `new_run_id()`."""
    with Etcd() as server:
        yield server


@pytest.fixture
def run(etcd):
    run = Run(etcd)
    yield run
    for node in run.nodes:
        node.leave("the test is over")
    run.pool.shutdown()
