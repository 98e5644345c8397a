"""When the memory of a tensor that another stream uses may be handed out again."""

import psutil
import pytest
import torch
import torch.distributed as dist

import torch_npu
from multiproc.harness import run_ranks

COUNT = 1 << 20
MODES = ["0", "1", "2", "3"]


def is_free(address):
    return torch.empty(COUNT, device="npu").data_ptr() == address


def ones(count=COUNT):
    return torch.ones(count, device="npu")


@pytest.mark.parametrize(
    ("mode", "freed", "reusable_at_wait"),
    [
        ("0", "after wait", False),
        ("0", "before wait", False),
        ("1", "after wait", True),
        ("1", "before wait", False),
        ("2", "after wait", True),
        ("2", "before wait", True),
        ("3", "after wait", True),
        ("3", "before wait", True),
        ("", "after wait", True),
        ("", "before wait", False),
    ],
)
def test_modes(mode, freed, reusable_at_wait):
    def body(me):
        output, source = ones(2 * COUNT), ones() * (me.rank + 1)
        if me.rank == 1:
            me.wait_for("looked")
            dist.all_gather_single(output, source)
            return output[:COUNT].unique().item()
        blocker = ones()  # Takes the block that the product above has freed.
        address, allocated = source.data_ptr(), torch.npu.memory_allocated()
        work = dist.all_gather_single(output, source, async_op=True)
        if freed == "before wait":
            del source
            assert (torch.npu.memory_allocated() == allocated) == (mode == "2")
            assert not is_free(address)
            work.wait()
        else:
            work.wait()
            del source
        assert is_free(address) == reusable_at_wait
        me.announce("looked")
        ones().fill_(-1)  # If this takes the block, it runs after the peer has read it.
        torch.npu.synchronize()
        assert is_free(address) and blocker is not None

    assert run_ranks(body, 2, env={"MULTI_STREAM_MEMORY_REUSE": mode})[1] == 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("call", ["collective", "send"])
@pytest.mark.parametrize("story", ["work dropped", "awaited on another stream", "used twice"])
def test_a_buffer_is_never_reused_while_a_peer_may_read_it(mode, call, story):
    def body(me):
        def start(source, output):
            if call == "collective":
                return dist.all_gather_single(output, source, async_op=True)
            return dist.irecv(output[:COUNT], 0) if me.rank else dist.isend(source, 1)

        output, source = torch.zeros(2 * COUNT, device="npu"), ones()
        first = start(source, output) if story == "used twice" else None
        if me.rank == 1:
            me.wait_for("scribbled")
            start(source, output).wait()
            return output[:COUNT].unique().tolist()
        work = start(source, output)
        if first:
            first.wait()
        if story == "awaited on another stream":
            with torch.npu.stream(torch.npu.Stream()):
                work.wait()
        del source, work, first
        scribbles = [torch.full((COUNT,), -1.0, device="npu") for _ in range(8)]
        torch.npu.empty_cache()
        me.announce("scribbled")
        return len(scribbles)

    assert run_ranks(body, 2, env={"MULTI_STREAM_MEMORY_REUSE": mode})[1] == [1]


@pytest.mark.parametrize("erase", [False, True])
def test_record_stream_and_erase_stream(erase):
    def body(me):
        data, gate = ones(), ones(1)
        if me.rank == 1:
            me.wait_for("looked")
            return dist.all_reduce(gate)
        address, side = data.data_ptr(), torch.npu.Stream()
        with torch.npu.stream(side):
            dist.all_reduce(gate)
        data.record_stream(side)
        if erase:
            torch.npu.current_stream().wait_stream(side)
            torch_npu.erase_stream(data, side)
        del data
        assert is_free(address) == erase
        me.announce("looked")
        side.synchronize()
        assert is_free(address)

    run_ranks(body, 2)


@pytest.mark.parametrize(("nodes", "calls"), [("aa", 2000), ("ab", 400)])
def test_memory_levels_off_when_every_call_has_a_new_size(nodes, calls):
    def body(me):
        allocated = torch.npu.memory_allocated()
        for call in range(calls):
            data = ones(1_000_000 - 100 * call)
            work = dist.all_reduce(data, async_op=call % 2 == 0)
            if work:
                work.wait()
            assert data[0] == data[-1] == 2
            del data, work
            if call == 200:
                early = torch.npu.memory_reserved(), psutil.Process().memory_info().rss
        assert torch.npu.memory_allocated() == allocated
        assert torch.npu.memory_reserved() == early[0]
        assert psutil.Process().memory_info().rss < early[1] + (4 << 20)

    run_ranks(body, 2, nodes=nodes)


def test_memory_held_between_nodes_does_not_grow_with_the_message():
    def body(me):
        dist.all_reduce(ones())
        large = ones(64 << 20)
        # Leaves out the peers' buffers, which a rank maps and does not own.
        private = lambda: (info := psutil.Process().memory_info()).rss - info.shared  # noqa: E731
        before = private(), torch.npu.memory_reserved()
        dist.all_reduce(large)
        assert private() < before[0] + (4 << 20) and torch.npu.memory_reserved() == before[1]

    run_ranks(body, 3, nodes="aab")
