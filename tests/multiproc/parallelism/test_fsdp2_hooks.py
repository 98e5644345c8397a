"""What `torch_npu.distributed.fsdp.fully_shard` adds, and that PyTorch's own is left as it was."""

import contextlib
import functools
import gc
import inspect
import json

import pytest
import torch
import torch.distributed as dist
from npu.memory.allocations import collect_garbage
from programs import eventually
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from multiproc.harness import run_ranks
from multiproc.language_model import (
    Cases,
    assert_follows,
    backward,
    batches,
    build,
    cross_entropy,
    data_parallel,
    train,
)
from multiproc.verdicts import set_timeout
from torch_npu._C import _distributed_c10d as c10d
from torch_npu.distributed.fsdp import fully_shard
from torch_npu.distributed.fsdp._buffers import BufferPool

cases = Cases(2)


def shard(apply=fully_shard, layers=3, mesh=None, **attributes):
    model = build(layers)
    for module in (*model.layers, model):
        vars(module).update(attributes)
        apply(module, mesh=mesh)
    return model


def tokens():
    return batches()[0].npu()


@contextlib.contextmanager
def recording():
    """Yields a list that ends up with the block's collectives, worded as in a verdict."""

    def entries():
        return json.loads(c10d._dump_hccl_trace_json())["entries"]

    calls = []
    last = max((entry["record_id"] for entry in entries()), default=-1)
    yield calls
    for entry in entries():
        if entry["record_id"] > last:
            name = entry["profiling_name"].removeprefix("hccl:")
            calls.append(f"{name} of {entry['label']}" if entry.get("label") else name)


def count_gathers(model, step=backward):
    with recording() as calls:
        step(model, tokens())
    return sum(call.startswith("all_gather") for call in calls)


@cases.add
def collectives_carry_the_module_and_the_phase(me):
    model = shard(layers=2)
    with recording() as calls:
        dist.all_reduce(backward(model, tokens()))
        model.layers[1].unshard()
    assert calls == [
        "all_gather of Model in forward",
        "all_gather of layers.0 in forward",
        "all_gather of layers.1 in forward",
        "all_gather of layers.1 in backward",
        "all_gather of layers.0 in backward",
        "reduce_scatter of layers.1 in backward",
        "reduce_scatter of layers.0 in backward",
        "reduce_scatter of Model in backward",
        "all_reduce",
        "all_gather of layers.1",
    ]


@cases.add
def stock_fully_shard_is_untouched(me):
    shard(_use_mem_cache=True)
    model = shard(fsdp.fully_shard, layers=1)
    with recording() as calls:
        backward(model, tokens())
    assert calls == ["all_gather"] * 3 + ["reduce_scatter"] * 2


def prefetching_and_reentrant(model):
    for layer, following in zip(model.layers, model.layers[1:], strict=False):
        layer.set_modules_to_forward_prefetch([following])

    def run_layers(layers, x):
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=True)
        return x

    model.run_layers = run_layers
    return model


@cases.add
def a_recomputation_does_not_prefetch(me):
    needed = count_gathers(shard(fsdp.fully_shard))
    assert count_gathers(prefetching_and_reentrant(shard(fsdp.fully_shard))) == needed + 2
    opted_out = shard(skip_custom_post_forward=True)
    assert count_gathers(prefetching_and_reentrant(opted_out)) == needed + 2
    model = prefetching_and_reentrant(shard())
    assert_follows(train(model, data_parallel(me.rank, 2)), train(build(3)))
    assert count_gathers(model) == needed
    with recording() as calls, torch.no_grad():
        model.layers[0](model.layers[0].mlp_norm.weight.to_local().new_ones(1, 1, 16))
    assert calls == ["all_gather of layers.0 in forward", "all_gather of layers.1 in forward"]


@cases.add
def a_recomputation_that_gathers_says_so(me):
    model = shard()
    model.run_layers = functools.partial(checkpoint, use_reentrant=True)
    with recording() as calls:
        backward(model, tokens())
    assert "all_gather of layers.0 in recomputation" in calls


@cases.add(
    two_passes_share_a_loss=("train", "train"),
    a_skipped_backward=("dropped", "train"),
    evaluation_without_eval=("no_grad", "train"),
    evaluation_between_passes=("train", "no_grad", "train"),
)
def no_more_is_held_than_by_pytorchs(me, passes):
    def held(apply):
        model, losses, found = shard(apply), [], []
        for kind in passes:
            with torch.set_grad_enabled(kind != "no_grad"):
                loss = cross_entropy(model(tokens()[:, :-1]), tokens()[:, 1:])
            losses += [loss] * (kind == "train")
            whole = (each for each in model.parameters() if type(each) is torch.nn.Parameter)
            found.append(sum(each.nbytes for each in whole))
        sum(losses).backward()
        return found, [each.grad.to_local().tolist() for each in model.parameters()]

    assert held(fully_shard) == held(fsdp.fully_shard)


@cases.add
def pooled_buffers_are_allocated_once_and_go_with_the_model(me):
    def allocations_per_step(model):
        backward(model, tokens())
        before = torch.npu.memory_stats()["allocation.all.allocated"]
        backward(model, tokens())
        return torch.npu.memory_stats()["allocation.all.allocated"] - before

    saved = allocations_per_step(shard()) - allocations_per_step(shard(_use_mem_cache=True))
    assert saved == 7 + 4  # Every all-gather's output, and every reduce-scatter's input.
    # Autograd's thread lets go of a backward pass a moment after it has ended.
    eventually(lambda: gc.collect() >= 0 and not torch.npu.memory_allocated(), "all to be freed")


@cases.add
def a_pool_serves_inference_and_then_training(me):
    model = shard(_use_mem_cache=True).eval()
    backward(model, tokens())
    model.zero_grad()
    with torch.inference_mode():
        model(tokens())
    model.reshard()
    assert_follows(train(model.train(), data_parallel(me.rank, 2)), train(build(3)))


@cases.add
def fsdp2s_own_setters_still_work(me):
    model = shard(_use_mem_cache=True)
    model.layers[0].set_allocate_memory_from_process_group_for_comm(True)
    reduced = []
    model.layers[1].set_all_reduce_hook(reduced.append)
    assert_follows(train(model, data_parallel(me.rank, 2)), train(build(3)))
    assert len(reduced) == 3 and fully_shard.state(model) is fsdp.fully_shard.state(model)


@cases.add
def reserved_memory_stays_flat(me):
    collect_garbage()
    model = shard(layers=2, _use_mem_cache=True)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    samples = []
    for _ in range(4):
        train(model, data_parallel(me.rank, 2), optimizer, batches(5))
        samples.append((torch.npu.memory_reserved(), torch.npu.memory_allocated()))
    assert len(set(samples[1:])) == 1


test_hooks = cases.as_test()


def test_hsdps_all_reduce_is_labelled_and_the_label_ends_there():
    def body(me):
        model = shard(layers=1, mesh=init_device_mesh("npu", (2, 2), mesh_dim_names=("a", "b")))

        def reduce_in_backward(gradient):
            dist.all_reduce(torch.ones(1, device="npu"))

        model.embedding.register_forward_hook(
            lambda module, inputs, output: output.register_hook(reduce_in_backward) and None
        )
        with recording() as calls:
            backward(model, tokens())
            model.layers[0].set_all_reduce_hook(lambda gradient: None)
            backward(model, tokens())
        return [call for call in calls if call.startswith("all_reduce")]

    own, root = "all_reduce", "all_reduce of Model in backward"
    expected = ["all_reduce of layers.0 in backward", own, root, own, own, root]
    assert run_ranks(body, 4) == [expected] * 4


def test_a_verdict_names_the_module_and_the_phase():
    def body(me):
        model = shard()
        loss = model(tokens()).sum()
        torch.npu.synchronize()
        me.meet("forward")
        if me.rank == 1:
            return me.wait_for("judged")
        set_timeout(1)
        with pytest.raises(RuntimeError) as raised:
            loss.backward()
        me.announce("judged")
        return str(raised.value)

    verdict, _ = run_ranks(body, 2)
    assert "culprit rank 1" in verdict and "all_gather of layers.2 in backward" in verdict


def test_the_signature_is_pytorchs():
    assert inspect.signature(fully_shard) == inspect.signature(fsdp.fully_shard)


def test_a_pool_reuses_only_what_nothing_refers_to_and_only_on_its_stream():
    def body(me):
        take = functools.partial(BufferPool().take, dtype=torch.float32, device=torch.device("npu"))
        view = take((1024,))[10:]
        first = view.untyped_storage().data_ptr()
        second = take((256,)).data_ptr()
        assert second != first
        del view
        assert take((200,)).data_ptr() == second and take((300,)).data_ptr() == first
        with torch.npu.stream(torch.npu.Stream()):
            assert take((200,)).data_ptr() not in (first, second)
        allocated = torch.npu.memory_allocated()
        assert take((2048,)).shape == (2048,)
        assert torch.npu.memory_allocated() == allocated + 1024 * 4

    run_ranks(body, 1)
