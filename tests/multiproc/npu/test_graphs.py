"""Graphs with collectives and transfers in them."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import fully_shard

from multiproc.harness import run_ranks
from multiproc.verdicts import error_of, gist, ones, set_timeout
from torch_npu._C._distributed_c10d import _dump_hccl_trace_json

pytestmark = pytest.mark.both_drivers


def captured(work):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = work()
    return graph, result


def sequence_number():
    return dist.group.WORLD._get_backend(torch.device("npu"))._get_sequence_number_for_group()


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_collectives_move_data_and_are_numbered_only_at_a_replay(nodes):
    def body(me):
        source, table, peer = ones(2), torch.arange(8.0, device="npu"), 1 - me.rank

        def work():
            total, mean, indices = source * 1, source * 1, source.new_empty(4, dtype=torch.long)
            dist.all_reduce(total)
            pending = dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True)
            dist.all_gather_single(indices, source.long())
            pending.wait()
            received = torch.empty_like(source)
            transfers = (
                dist.P2POp(dist.isend, source + 1, peer),
                dist.P2POp(dist.irecv, received, peer),
            )
            for each in dist.batch_isend_irecv(list(transfers)):
                each.wait()
            largest = functional.all_reduce(source, "max", dist.group.WORLD) * 1
            future = dist.all_reduce(source * 2, async_op=True).get_future()
            later = future.then(lambda done: done.value()[0] + 1).wait()
            dist.broadcast(source, 1, async_op=True)  # Nobody waits, so the replay's end does.
            return total, mean, table[indices], received, largest, later

        # One after the other: a capture needs no peer.
        if me.rank == 1:
            me.wait_for("captured")
        before = sequence_number()
        graph, results = captured(work)
        me.announce("captured")
        assert sequence_number() == before and source.tolist() == [1, 1]
        for turn in range(3):
            source.fill_(turn + 2 * me.rank)
            graph.replay()
            assert [each.tolist() for each in (*results, source)] == [
                [2 * turn + 2] * 2,
                [turn + 1] * 2,
                [turn, turn, turn + 2, turn + 2],
                [turn + 2 * peer + 1] * 2,
                [turn + 2] * 2,
                [4 * turn + 5] * 2,
                [turn + 2] * 2,
            ]
            assert sequence_number() == before + 6 * (turn + 1)

        for refused in dist.barrier, lambda: dist.all_reduce(source, async_op=True).is_completed():
            with pytest.raises(RuntimeError, match="being captured"):
                captured(refused)
        group = dist.new_group()
        graph, _ = captured(lambda: dist.all_reduce(source, group=group))
        graph.replay()
        dist.destroy_process_group(group)
        with pytest.raises(RuntimeError, match="destroyed"):
            graph.replay()

    run_ranks(body, 2, nodes=nodes)


def test_a_replay_is_ordered_while_its_collective_waits_for_a_late_peer():
    def body(me):
        data, seen, event = ones(2), torch.zeros(2).pin_memory(), torch.npu.ExternalEvent()
        side, outside = torch.npu.Stream(), torch.npu.Stream()
        dist.all_reduce(ones(2))  # On a card, the first of its size waits for the peers.

        def work():
            side.wait_stream(torch.npu.current_stream())
            with torch.npu.stream(side):
                dist.all_reduce(data)
                event.record()

        graph, _ = captured(work)
        if me.rank == 1:
            me.wait_for("looked")
        graph.replay()
        event.wait(outside)
        with torch.npu.stream(outside):
            seen.copy_(data, non_blocking=True)
        if me.rank == 0:
            assert not (torch.npu.current_stream().query() or outside.query())
            me.announce("looked")
        outside.synchronize()
        assert seen.tolist() == data.tolist() == [2, 2]

    run_ranks(body, 2)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
def test_a_parallel_training_step_replays_as_it_runs_eagerly(wrap):
    def body(me):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to("npu")
        batches = (torch.randn(16, 4, 8) + me.rank).to("npu")
        batch, outcomes = batches[0].clone(), []
        for is_graphed in False, True:
            model = copy.deepcopy(plain)
            if wrap == "ddp":
                model = nn.parallel.DistributedDataParallel(model)
            else:
                fully_shard([model[0]]), fully_shard(model[2]), fully_shard(model)
            optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)

            def step(model=model, optimizer=optimizer):
                optimizer.zero_grad()
                loss = model(batch).square().mean()
                loss.backward()
                optimizer.step()
                return loss.detach()

            losses = []
            for number, each in enumerate(batches):
                batch.copy_(each)
                if is_graphed and number == 11:  # DDP times its first ten steps.
                    graph, loss = captured(step)
                graph.replay() if is_graphed and number >= 11 else (loss := step())
                losses.append(loss.item())
            outcomes.append(losses)
        assert outcomes[0] == outcomes[1]

    run_ranks(body, 2)


def test_the_watchdog_names_a_rank_that_skips_a_replay(env):
    def body(me):
        data = ones()
        graph, _ = captured(lambda: dist.all_reduce(data))
        graph.replay()
        assert data.tolist() == [3] * 4
        if me.rank == 1:
            return me.wait_for("told 0"), me.wait_for("told 2"), None
        set_timeout(2)
        error = error_of(graph.replay)
        me.announce(f"told {me.rank}")
        entries = json.loads(_dump_hccl_trace_json())["entries"]
        return error, [each["collective_seq_id"] for each in entries]

    first, _, last = run_ranks(body, 3, env=env)
    for error, numbers in first, last:
        assert gist(error) == ("stalled", [1]) and "all_reduce" in error, error
        assert numbers == [1, 2]
