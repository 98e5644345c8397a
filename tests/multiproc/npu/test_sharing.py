"""Tensors and events that cross between processes through torch.multiprocessing."""

import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch
import torch.distributed as dist
from npu.memory.allocations import MIB, allocate
from programs import wait_for_exit

from multiproc.harness import run_ranks

SETTINGS = [
    {},
    {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"},
    {"PYTORCH_NO_NPU_MEMORY_CACHING": "1"},
]


def send(me, name, value):
    """Pickles as a queue does, so that ranks can order each step."""
    me.store.set(name, bytes(ForkingPickler.dumps(value)))


def receive(me, name):
    return pickle.loads(me.store.get(name))


def collected():
    torch.npu.ipc_collect()
    return torch.npu.memory_allocated()


def train_in_place(model, inbox, outbox):
    batch, done = inbox.get(timeout=120)
    model(batch).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    done.record()
    outbox.put((model.bias.grad, torch.arange(2)))
    inbox.get(timeout=120)  # A sender must outlast the receipt.


def test_a_child_trains_its_parents_model_through_real_queues():
    context = torch.multiprocessing.get_context("forkserver")
    model = torch.nn.Linear(2, 1, device="npu:1").share_memory()
    before, done = model.weight.detach().cpu(), torch.npu.Event(interprocess=True)
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=train_in_place, args=(model, inbox, outbox), daemon=True)
    child.start()
    inbox.put((torch.ones(3, 2, device="npu:1"), done))
    gradient, on_cpu = outbox.get(timeout=120)
    inbox.put("received")
    child.join(120)
    done.synchronize()
    assert child.exitcode == 0 and torch.equal(model.weight.cpu(), before - 3)
    assert (gradient.device, gradient.tolist()) == (torch.device("npu:1"), [3])
    assert on_cpu.is_shared() and on_cpu.tolist() == [0, 1]


@pytest.mark.parametrize("env", SETTINGS, ids=str)
def test_both_sides_see_one_memory_which_lasts_until_both_let_go(env):
    def body(me):
        if me.rank == 0:
            neighbour = allocate(1000).fill_(9)
            base = torch.arange(6.0, device="npu").view(2, 3)
            send(me, "views", (base, base.t()[1:], torch.empty(0, 2, device="npu")))
            send(me, "again", torch.nn.Parameter(base))
            me.wait_for("written")
            assert base.tolist() == [[0, -1, -1], [3, -1, -1]]
            del base
            assert neighbour.unique().item() == 9
            del neighbour
            torch.npu.empty_cache()
            assert collected() == 512
            allocate(24).fill_(0)
            me.announce("dropped")
            me.wait_for("let go")
            return collected()
        base, view, empty = receive(me, "views")
        again = receive(me, "again")
        assert again.data_ptr() == base.data_ptr() and isinstance(again, torch.nn.Parameter)
        assert (empty.shape, empty.device) == ((0, 2), base.device)
        with pytest.raises(RuntimeError, match="not resizable"):
            base.resize_(100)
        view.fill_(-1)
        me.announce("written")
        me.wait_for("dropped")
        assert again.sum().item() == -1
        del base, view, again
        me.announce("let go")
        return collected()

    assert run_ranks(body, 2, init=False, env=env) == [0, 0]


def test_a_tensor_on_its_way_is_kept_and_its_memory_is_reused_afterwards():
    def body(me):
        for round in range(3):
            if me.rank == 0:
                # The device holds only one such tensor, and nobody calls ipc_collect.
                send(me, f"large {round}", allocate(40 * MIB).fill_(round))
                with pytest.raises(torch.OutOfMemoryError):
                    allocate(40 * MIB)
            me.meet(f"sent {round}")
            if me.rank == 1:
                assert receive(me, f"large {round}")[-1].item() == round
            me.meet(f"received {round}")

    run_ranks(body, 2, init=False, env={"TORCH_NPU_HOST_MEMORY": "64MiB"})


def test_many_tensors_need_no_more_descriptors_than_one():
    def body(me):
        torch.ones(1, device="npu")
        before = psutil.Process().num_fds()
        if me.rank == 0:
            send(me, "many", [torch.tensor(index, device="npu") for index in range(1500)])
        else:
            tensors = receive(me, "many")
            assert torch.stack(tensors).tolist() == list(range(1500))
        assert psutil.Process().num_fds() <= before + 1
        tensors = None
        me.meet("done")
        return collected()

    assert run_ranks(body, 2, init=False) == [0, 0]


def test_a_tensor_can_be_passed_on_and_sent_home():
    def body(me):
        if me.rank == 0:
            kept = torch.ones(2, device="npu")
            send(me, "to 1", (kept, torch.full((2,), 5, device="npu")))
            me.wait_for("passed on")
            assert collected() == 1024
            me.announce("collected")
            same, other = receive(me, "to 0")
            assert same.untyped_storage() is kept.untyped_storage() and other.tolist() == [5, 5]
            del kept, same, other
        elif me.rank == 1:
            send(me, "to 2", receive(me, "to 1"))
            me.announce("passed on")
        else:
            me.wait_for("collected")
            send(me, "to 0", receive(me, "to 2"))
        me.meet("done")
        return collected()

    assert run_ranks(body, 3, init=False) == [0, 0, 0]


def test_a_killed_receiver_holds_nothing():
    def body(me):
        if me.rank == 1:
            _held = receive(me, "tensor")
            me.store.set("pid", str(os.getpid()))
            me.wait_for("looked")
            os.kill(os.getpid(), signal.SIGKILL)
        send(me, "tensor", torch.tensor(0, device="npu"))
        pid = int(me.store.get("pid"))
        assert collected() == 512
        me.announce("looked")
        wait_for_exit(pid)
        return collected()

    assert run_ranks(body, 2, init=False, killed=[1])[0] == 0


def test_a_message_that_cannot_be_honoured_says_why():
    def body(me):
        if me.rank == 0:
            send(me, "once", torch.ones(1, device="npu"))
            me.wait_for("received")
            assert collected() == 0
            send(me, "late", torch.ones(1, device="npu"))
            send(me, "late event", torch.npu.Event(interprocess=True))
            me.store.set("pid", str(os.getpid()))
            me.wait_for("tried again")
        elif me.rank == 1:
            receive(me, "once")
            me.announce("received")
            pid = int(me.store.get("pid"))
            with pytest.raises(RuntimeError, match="once for each receiver"):
                receive(me, "once")
            me.announce("tried again")
            wait_for_exit(pid)
            for name in ("late", "late event"):
                with pytest.raises(RuntimeError, match=f"Process {pid}, .* has exited"):
                    receive(me, name)
        else:
            with pytest.raises(RuntimeError, match="within one machine"):
                receive(me, "once")

    run_ranks(body, 3, init=False, nodes="aab")


def test_a_receiver_lets_go_only_after_its_queued_work():
    def body(me):
        gate = torch.ones(1, device="npu")
        if me.rank == 0:
            send(me, "tensor", torch.full((4,), 7.0, device="npu"))
            me.wait_for("queued")
            assert collected() == 1024
            dist.all_reduce(gate)
            me.wait_for("ran")
            return collected() - 512
        result = torch.zeros(4).pin_memory()
        tensor = receive(me, "tensor")
        work = dist.all_reduce(gate, async_op=True)
        side = torch.npu.Stream(tensor.device)
        with torch.npu.stream(torch.npu.Stream()):
            work.wait()
            side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            result.copy_(tensor, non_blocking=True)
        tensor.record_stream(side)
        del tensor
        torch.npu.ipc_collect()
        me.announce("queued")
        side.synchronize()
        torch.npu.ipc_collect()
        me.announce("ran")
        return result.tolist()

    assert run_ranks(body, 2) == [0, [7] * 4]


def record_behind_a_collective(me, gate):
    """The event is reached once rank 1 joins the collective."""
    event = torch.npu.Event(interprocess=True)
    with torch.npu.stream(torch.npu.Stream()):
        dist.all_reduce(gate)
        event.record()
    me.store.set("handle", event.ipc_handle())
    return event


def stream_behind_the_event(me):
    event = torch.npu.Event.from_ipc_handle(1, me.store.get("handle"))
    waiter = torch.npu.Stream()
    waiter.wait_event(event)
    return event, waiter


def test_an_event_holds_up_another_process_until_it_is_reached():
    def body(me):
        gate = torch.ones(1, device="npu")
        if me.rank == 0:
            event = record_behind_a_collective(me, gate)
            me.wait_for("reached")
            return event.query()
        event, waiter = stream_behind_the_event(me)
        assert not event.query() and not waiter.query()
        dist.all_reduce(gate)
        waiter.synchronize()
        for _ in range(300):  # Either side may record, any number of times.
            event.record()
        me.announce("reached")
        return event.query()

    assert run_ranks(body, 2) == [True, True]


def test_waiting_for_the_event_of_a_dead_process_raises():
    def body(me):
        gate = torch.ones(1, device="npu")
        if me.rank == 0:
            event = record_behind_a_collective(me, gate)
            me.wait_for("waiting")
            os.kill(os.getpid(), signal.SIGKILL)
        event, waiter = stream_behind_the_event(me)
        me.announce("waiting")
        for wait in (waiter.synchronize, event.synchronize):
            with pytest.raises(RuntimeError, match="exited before its stream reached the event"):
                wait()
        return gate.item()

    assert run_ranks(body, 2, killed=[0])[1] == 1


def test_misused_events_are_refused():
    with pytest.raises(RuntimeError, match="interprocess=True"):
        torch.npu.Event().ipc_handle()
    with pytest.raises(ValueError, match="enable_timing"):
        torch.npu.Event(enable_timing=True, interprocess=True)
    with pytest.raises(RuntimeError, match="but got 3 bytes"):
        torch.npu.Event.from_ipc_handle(0, b"abc")
    with pytest.raises(TypeError, match="ERR00002"):
        torch.npu.Event.from_ipc_handle(0, "abc")
