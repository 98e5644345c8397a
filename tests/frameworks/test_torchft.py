"""torchft's replica groups on hccl, with a real lighthouse."""

import contextlib
import re
from typing import NamedTuple

import psutil
import pytest
from programs import Program, eventually, free_port, run, torchrun

from frameworks.environments import EXAMPLES, install
from torch_npu.distributed import ParallelStore

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]  # The first test installs torchft.


class Step(NamedTuple):
    number: int
    replicas: int
    loss: float
    weights: str


def steps_of(replica):
    pattern = r"step (\d+)  replicas (\d+)  loss (\S+)  weights (\w+)\n"
    lines = re.findall(pattern, replica.outcome().stdout)
    return [Step(int(n), int(count), float(loss), weights) for n, count, loss, weights in lines]


def await_steps(replica, replicas, after):
    """The last of ten or more steps that so many replica groups have taken together."""

    def taken():
        assert replica.process.poll() is None, str(replica.outcome())
        found = {s.number: s for s in steps_of(replica) if s.replicas == replicas}
        return sum(number > after for number in found) >= 10 and found[max(found)]

    return eventually(taken, lambda: f"steps of {replicas}: {replica.outcome()}", timeout=300)


@contextlib.contextmanager
def job(min_replicas, steps, nodes="aa"):
    """Runs a lighthouse, and gives a function that starts a replica group of two ranks."""
    environment, address = install("torchft"), f"127.0.0.1:{free_port()}"
    shared = environment.variables() | {
        "TORCH_NPU_JOB_SECRET": "shared",
        "TORCHFT_LIGHTHOUSE": f"http://{address}",
        "no_proxy": "*",
    }

    def start(number):
        script = EXAMPLES / "torchft" / "train_hsdp.py"
        _, *command = torchrun(2, script, f"--replica={number}", f"--steps={steps}")
        own = {
            "ASCEND_RT_VISIBLE_DEVICES": f"{2 * number},{2 * number + 1}",
            "TORCH_NPU_NODE_ID": nodes[number],
        }
        return programs.enter_context(Program([environment.python, *command], shared | own))

    with contextlib.ExitStack() as programs:
        lighthouse = ["torchft_lighthouse", f"--bind={address}", f"--min_replicas={min_replicas}"]
        programs.enter_context(Program(lighthouse, shared))
        yield start


@pytest.mark.parametrize("nodes", ["aa", "ab"], ids=["one node", "two nodes"])
def test_a_replica_group_is_killed_and_heals_while_the_other_goes_on(nodes):
    with job(min_replicas=1, steps=10**9, nodes=nodes) as start:
        survivor, victim = start(0), start(1)
        together = await_steps(victim, replicas=2, after=0)
        for process in victim.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        alone = await_steps(survivor, replicas=1, after=steps_of(victim)[-1].number)
        healed = start(1)
        last = await_steps(healed, replicas=2, after=0)
        await_steps(survivor, replicas=2, after=last.number)
        of_survivor = {each.number: each for each in steps_of(survivor)}
        of_healed = steps_of(healed)

    assert of_healed[0].number > alone.number
    for step in together, *(each for each in of_healed if each.number <= last.number):
        assert step.weights == of_survivor[step.number].weights
    assert last.weights != alone.weights and last.loss < of_survivor[min(of_survivor)].loss


def test_replica_groups_end_well_with_equal_weights():
    with job(min_replicas=2, steps=5) as start:
        replicas = start(0), start(1)
        for each in replicas:
            assert (outcome := each.wait()).status == 0, str(outcome)
        first, second = (steps_of(each)[-1] for each in replicas)
    assert first.number == second.number == 5 and first.weights == second.weights
    assert first.loss != second.loss  # Each had data of its own.


LOSES_A_PEER = """
import os, sys
from datetime import timedelta
import pytest, torch, torch.distributed as dist
from torch_npu.distributed.torchft import ProcessGroupHCCL
from torch_npu_watchdog.rank import job

rank, port, fate = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
torch.npu.set_device(rank)
store = dist.TCPStore("127.0.0.1", port, is_master=False)
group, data = ProcessGroupHCCL(timedelta(seconds=60)), torch.ones(4, device="npu")
options = dist.AllreduceOptions()
group.configure(f"127.0.0.1:{port}/first", "no digits", rank, 2, 1, 0, 1, [0, 0])
group.allreduce([data], options).wait()
assert data.tolist() == [2] * 4 and not job.open_jobs()
if rank == 1:
    if fate == "stalls":
        store.wait(["over"])
    os._exit(0)
options.timeout = timedelta(seconds=2 if fate == "stalls" else 60)
for _ in range(2):
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        group.allreduce([data.clone()], options)
assert group.errored() and (data + 1).tolist() == [3] * 4
group.configure(f"127.0.0.1:{port}/second", "no digits", 0, 1, 2, 0, 1, [0])
group.allreduce([data], options).wait()
assert data.tolist() == [2] * 4 and not group.errored()
group.shutdown()
store.set("over", "")
"""


@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_a_lost_peer_fails_the_call_and_leaves_the_device_working(fate):
    store = ParallelStore("127.0.0.1", 0, is_server=True, wait_workers=False)
    command, secret = [install("torchft").python, "-c", LOSES_A_PEER], {"TORCH_NPU_JOB_SECRET": "s"}
    with Program([*command, 1, store.port, fate], secret):
        run([*command, 0, store.port, fate], secret)


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"TORCH_NPU_JOB_SECRET": None}, "the same TORCH_NPU_JOB_SECRET"),
        ({"TORCH_NPU_JOB_SECRET": "shared", "RANK_TABLE_FILE": "table"}, "Unset RANK_TABLE_FILE"),
    ],
)
def test_replica_groups_that_could_not_meet_are_refused(variables, advice):
    code = "from torch_npu.distributed.torchft import ProcessGroupHCCL; ProcessGroupHCCL()"
    outcome = run([install("torchft").python, "-c", code], variables, check=False)
    assert outcome.status == 1 and advice in outcome.stderr, str(outcome)
