"""Whole jobs under plain torchrun with --rdzv-backend=etcd-v3."""

import contextlib
import re
import sys

import psutil
import pytest
from programs import Program, eventually, quiet_period

from launcher.etcd.server import Etcd, Relay, new_run_id

# A worker of these does not load torch. It runs until the file `stop` exists.
IDLE = 'echo "started $RANK of $WORLD_SIZE"; until [ -e "$0/stop" ]; do sleep 0.1; done'

SUMMING = """
import os, pathlib, sys, time, torch, torch.distributed as dist
folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
torch.npu.set_device(rank)
dist.init_process_group("hccl")
total = torch.tensor([rank + 1.0], device="npu")
dist.all_reduce(total)
print(f"sum {total.item()} at {os.environ['MASTER_PORT']};\\n", end="", flush=True)
while True:
    if rank == 3 and (folder / "fail").exists():
        (folder / "fail").unlink()
        os._exit(1)
    stop = torch.tensor([float((folder / "stop").exists())], device="npu")
    dist.all_reduce(stop)
    if stop.item():
        break
    time.sleep(0.1)  # A step's work.
dist.destroy_process_group()
"""


class Job(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.id = new_run_id()

    def agent(self, endpoint, *options, worker=None):
        worker = worker or ["sh", "-c", IDLE]
        command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=etcd-v3"]
        command += [f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1", "--nnodes=2"]
        command += [f"--rdzv-id={self.id}"] if self.id else []
        return self.enter_context(
            Program([*command, *options, "--no-python", *worker, self.folder])
        )

    def stop(self, agents):
        (self.folder / "stop").touch()
        outcomes = [agent.wait() for agent in agents]
        for outcome in outcomes:
            assert outcome.status == 0, str(outcome)
        (self.folder / "stop").unlink()
        return outcomes


@pytest.fixture
def job(tmp_path):
    with Job(tmp_path) as job:
        yield job


def started(agents, count=1):
    for agent in agents:
        agent.wait_for_output("started", count)
    return agents


def await_spare(agent):
    agent.wait_for_output("waits as a spare", stream="stderr")
    return agent


def test_a_job_and_its_spare_outlive_the_leader_of_three_members(job):
    with Etcd(members=3) as cluster:
        leader = cluster.leader()
        # The agents talk to the member that will die.
        ports = cluster.ports[leader:] + cluster.ports[:leader]
        endpoints = ",".join(f"127.0.0.1:{port}" for port in ports)
        first, second = started([job.agent(endpoints) for _ in range(2)])
        spares = [await_spare(job.agent(endpoints)) for _ in range(2)]
        cluster.members[leader].process.kill()
        # Only now does a round have to form, on the two members that are left.
        second.process.terminate()
        second.wait()
        started([first], count=2)
        started(spares[:1])
        outcomes = job.stop([first, *spares])
    assert [outcome.stdout.count("started") for outcome in outcomes] == [2, 1, 0]
    assert "the run has succeeded" in outcomes[2].stderr and "Traceback" not in outcomes[2].stderr


@pytest.mark.long
def test_a_job_without_an_id_is_refused(job, etcd):
    job.id = None
    outcome = job.agent(etcd.endpoint).wait()
    assert outcome.status == 1 and "the same --rdzv-id" in outcome.stderr and not outcome.stdout


@pytest.mark.long
def test_one_id_serves_two_jobs_in_a_row(job, etcd):
    for _ in range(2):
        outcomes = job.stop(started([job.agent(etcd.endpoint) for _ in range(2)]))
        assert sorted(each.stdout for each in outcomes) == ["started 0 of 2\n", "started 1 of 2\n"]


@pytest.mark.long
def test_an_agent_whose_workers_fail_does_not_close_the_run(job, etcd):
    failing = job.agent(etcd.endpoint, worker=["sh", "-c", 'sh -c "$0" "$1/own"; exit 1', IDLE])
    stayer, _ = started([job.agent(etcd.endpoint), failing])
    spare = await_spare(job.agent(etcd.endpoint))
    (job.folder / "own").mkdir()
    (job.folder / "own/stop").touch()
    assert failing.wait().status == 1
    outcomes = job.stop(started([stayer], count=2) + started([spare]))
    assert "has left: its agent has exited with ChildFailedError" in outcomes[0].stderr


@pytest.mark.long
def test_nothing_restarts_when_the_relay_or_the_leader_fails(job):
    with Etcd(members=3) as cluster, Relay(cluster.ports[leader := cluster.leader()]) as relay:
        others = [f"127.0.0.1:{port}" for port in cluster.ports if port != cluster.ports[leader]]
        follower = (leader + 1) % 3
        with Relay(cluster.ports[follower]) as only_way:
            ways = [only_way.endpoint, ",".join([relay.endpoint, *others])]
            agents = started([job.agent(way, "--rdzv-conf=ttl=10") for way in ways])
            before = cluster.keys("/nodes/")
            only_way.cut()
            quiet_period(3)
            only_way.restore()
            cluster.members[leader].process.kill()
            quiet_period(30)
            assert cluster.keys("/nodes/", follower) == before
            outcomes = job.stop(agents)
    assert [outcome.stdout.count("started") for outcome in outcomes] == [1, 1]
    assert "etcd is back" in outcomes[0].stderr


@pytest.mark.long
def test_a_cut_off_agent_stops_its_workers_in_time_and_the_keys_expire(job, etcd):
    options = ["--nnodes=1", "--rdzv-conf=ttl=2,run_ttl=0"]
    with Relay(etcd.ports[0]) as relay:
        stubborn = ["sh", "-c", f"trap '' TERM; {IDLE}"]
        (agent,) = started([job.agent(relay.endpoint, *options, worker=stubborn)])
        (worker,) = psutil.Process(agent.process.pid).children()
        relay.go_silent()
        eventually(lambda: not worker.is_running())
        assert any("/nodes/" in key for key in etcd.keys(job.id))
        outcome = agent.wait()
        assert outcome.status == 1 and "cut off from etcd" in outcome.stderr
        eventually(lambda: not etcd.keys(job.id))


@pytest.mark.long
def test_all_workers_meet_again_after_a_failure_and_after_a_replaced_agent(job, etcd):
    def agent():
        options = ["--nproc-per-node=2", "--max-restarts=3"]
        return job.agent(etcd.endpoint, *options, worker=[sys.executable, "-c", SUMMING])

    def ports_of_round(agents, rounds):
        for each, count in zip(agents, rounds, strict=True):
            each.wait_for_output("sum 10.0", 2 * count, timeout=300)
        found = [re.findall(r"at (\d+);", each.outcome().stdout)[-2:] for each in agents]
        return {port for ports in found for port in ports}

    agents = [agent(), agent()]
    ports = [ports_of_round(agents, [1, 1])]
    (job.folder / "fail").touch()
    ports.append(ports_of_round(agents, [2, 2]))
    agents[0].process.terminate()
    agents[0].wait()
    agents[0] = agent()
    ports.append(ports_of_round(agents, [1, 3]))
    job.stop(agents)
    assert [len(each) for each in ports] == [1, 1, 1] and len(set.union(*ports)) == 3
