"""How jobs end and restart under the real torchrun."""

import os
import signal
import textwrap

import pytest
from programs import CHECKOUT, Program, run, torchrun

PROLOGUE = """
    import os, sys, torch, torch.distributed as dist
    from multiproc.verdicts import await_blocked
    from programs import eventually, stall_until_killed
    rank = int(os.environ["RANK"])
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.npu.set_device(rank)
    data = torch.full((1 << 20,), rank + 1.0, device="npu")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT / "tests"), prepend=os.pathsep)

    def write(body):
        path = tmp_path / "job.py"
        path.write_text(textwrap.dedent(PROLOGUE) + textwrap.dedent(body))
        return path

    return write


def test_a_script_that_just_ends_still_delivers_its_send(script):
    job = script("""
        dist.init_process_group("hccl")
        if rank == 0:
            spare = data.clone()  # After the send, this kernel would wait for it.
            dist.send(data, 1)
            dist.irecv(spare, 1)
            open("ended", "w").close()
        else:
            eventually(lambda: os.path.exists("ended"), "the end of rank 0's script")
            await_blocked(0)
            dist.recv(data, 0)
            print("received", data.unique().item())
    """)
    assert "received 1.0" in run(torchrun(2, job)).stdout


def test_a_restart_is_not_misled_by_the_keys_of_the_failed_attempt(script):
    job = script("""
        if attempt == 0 and rank == 0:
            store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            eventually(lambda: any("greeting/1" in key for key in store.list_keys()), "a greeting")
            sys.exit(1)
        dist.init_process_group("hccl")
        if attempt == 1 and rank == 1:
            dist.all_reduce(data, async_op=True).wait()
            raise ValueError("a crash must not wait for its pending collective")
        if attempt == 1:
            stall_until_killed()
        dist.all_reduce(data)
        print(f"attempt {attempt} gives {data.unique().item()}")
    """)
    assert run(torchrun(2, "--max-restarts=2", job)).stdout.count("attempt 2 gives 3.0") == 2


def test_ctrl_c_ends_a_stuck_job(script):
    job = script("""
        dist.init_process_group("hccl")
        work = dist.isend(data, 1 - rank)
        try:
            print("stuck", flush=True)
            work.wait()
            data.cpu()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        except dist.DistBackendError:
            stall_until_killed()  # The peer's Ctrl-C came first.
    """)
    with Program(torchrun(2, job)) as program:
        program.wait_for_output("stuck", count=2)
        program.process.send_signal(signal.SIGINT)
        outcome = program.wait()
    assert "interrupted" in outcome.stdout
    assert "forcefully" not in outcome.stderr


def test_an_exit_does_not_wait_long_for_a_send_that_nobody_receives(script):
    job = script("""
        dist.init_process_group("hccl")
        if rank == 0:
            dist.isend(data, 1)
            sys.exit(1)
        stall_until_killed()
    """)
    assert "with a send unfinished" in run(torchrun(2, job), check=False, timeout=120).stderr
