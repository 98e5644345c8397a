"""The secret that the ranks of one torchrun share when torch_npu is not installed."""

import socket

import pytest
import torch.distributed as dist

from torch_npu._C._distributed_c10d import _job_secret
from torch_npu_watchdog.rank import secret


@pytest.fixture
def store(monkeypatch, tmp_path):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    (tmp_path / "attempt_0").mkdir()
    tmp_path.chmod(0o700)
    monkeypatch.delenv("TORCH_NPU_JOB_SECRET", raising=False)
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / "attempt_0/0/error.json"))
    for name, value in ("MASTER_PORT", port), ("WORLD_SIZE", 2), ("LOCAL_WORLD_SIZE", 2):
        monkeypatch.setenv(name, str(value))
    secret._of_this_attempt.cache_clear()
    server = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    yield dist.PrefixStore("default", server)
    secret._of_this_attempt.cache_clear()


def test_ranks_share_a_private_one(store, tmp_path):
    first = secret.job_secret(store)
    secret._of_this_attempt.cache_clear()
    assert len(first) == 32 and secret.job_secret(store) == first
    (file,) = (tmp_path / "attempt_0").iterdir()
    assert file.stat().st_mode & 0o077 == 0


def test_the_users_own_comes_first_and_several_nodes_have_no_other(store, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert secret.job_secret(store) == _job_secret(store) == b""
    monkeypatch.setenv("TORCH_NPU_JOB_SECRET", " mine ")
    assert secret.job_secret(store) == _job_secret(store) == b"mine"


def test_a_folder_that_others_can_read_gives_none(store, tmp_path):
    tmp_path.chmod(0o755)
    assert secret.job_secret(store) == b""
