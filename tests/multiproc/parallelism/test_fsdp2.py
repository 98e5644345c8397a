"""FSDP2 and HSDP follow a one-process CPU run, with PyTorch's `fully_shard` and with ours."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import torch_npu
from multiproc.language_model import (
    Cases,
    assert_follows,
    backward,
    build,
    data_parallel,
    train,
    whole,
)

RANKS = 4
cases = Cases(RANKS)


def with_hooks(module, **options):
    for each in module if isinstance(module, list) else [module]:
        each._use_mem_cache = True
    return torch_npu.distributed.fsdp.fully_shard(module, **options)


both = cases.add(stock=fsdp.fully_shard, hooks=with_hooks)


@functools.cache
def hybrid_mesh():
    return init_device_mesh("npu", (2, 2), mesh_dim_names=("replicate", "shard"))


def shard(fully_shard, model=None, **options):
    model = model or build()
    for module in (*model.layers, model):
        fully_shard(module, **options)
    return model


def train_sharded(me, model, step=backward):
    return train(model, data_parallel(me.rank, RANKS, step))


def accumulating(set_sync):
    def step(model, tokens):
        losses = []
        for index, part in enumerate(tokens.chunk(2)):
            set_sync(model, index == 1)
            losses.append(backward(model, part))
        for parameter in model.parameters():
            parameter.grad /= 2
        return sum(losses) / 2

    return step


@both
def plain(me, fully_shard):
    model = shard(fully_shard)
    assert model.layers[0].attention.q.weight.to_local().shape == (4, 16)
    assert model.head.weight.device == torch.device("npu", me.rank)
    assert_follows(train_sharded(me, model))


@both
def mixed_precision(me, fully_shard):
    def as_the_ranks_do(model, tokens):
        losses = []
        for share in tokens.chunk(RANKS):
            narrow = copy.deepcopy(model).bfloat16()
            losses.append(backward(narrow, share))
            for wide, each in zip(model.parameters(), narrow.parameters(), strict=True):
                wide.grad = each.grad.float() / RANKS + (0 if wide.grad is None else wide.grad)
        return sum(losses) / RANKS

    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    run = train_sharded(me, shard(fully_shard, mp_policy=policy))
    assert_follows(run, train(build(), as_the_ranks_do), tolerance=1e-4)
    assert (run.losses - train(build()).losses).abs().max() > 1e-4


@cases.add(bf16=torch.bfloat16, fp16=torch.float16)
def gradients_reduced_in_half_precision(me, dtype):
    model = shard(with_hooks, mp_policy=fsdp.MixedPrecisionPolicy(dtype))
    assert_follows(train_sharded(me, model), tolerance=2 * torch.finfo(dtype).eps)


@both
def cpu_offload(me, fully_shard):
    model = shard(fully_shard, offload_policy=fsdp.CPUOffloadPolicy())
    assert model.head.weight.to_local().is_pinned()
    assert_follows(train_sharded(me, model))


@both
def activation_checkpointing(me, fully_shard):
    for reentrant in (False, True):
        model = shard(fully_shard)
        model.run_layers = functools.partial(checkpoint, use_reentrant=reentrant)
        assert_follows(train_sharded(me, model))


@both
def gradient_accumulation(me, fully_shard):
    for set_sync in (fsdp.FSDPModule.set_requires_gradient_sync, lambda model, sync: None):
        assert_follows(train_sharded(me, shard(fully_shard), accumulating(set_sync)))


@both
def clipping(me, fully_shard):
    norms = []

    def step(model, tokens):
        loss = backward(model, tokens)
        norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        return loss

    assert_follows(train_sharded(me, shard(fully_shard), step), train(build(), step))
    torch.testing.assert_close(norms[:3], norms[3:])
    assert min(norms) > 0.2


@both
def meta_device_initialisation(me, fully_shard):
    with torch.device("meta"):
        model = build()
    shard(fully_shard, model).to_empty(device="npu")
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    drawn = {name: whole(each) for name, each in model.state_dict().items()}
    assert len(drawn["embedding.weight"].unique(dim=0)) == len(drawn["embedding.weight"])
    same_start = build()
    same_start.load_state_dict(drawn)
    assert_follows(train_sharded(me, model), train(same_start))


@both
def weights_broadcast_from_rank_0(me, fully_shard):
    with torch.device("meta"):
        model = build()
    shard(fully_shard, model).to_empty(device="npu")
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if me.rank else build().state_dict(), options=options)
    assert_follows(train_sharded(me, model))


@both
def frozen_weights(me, fully_shard):
    def frozen():
        model = build()
        for module in (model.embedding, model.layers[0], model.layers[1].attention):
            module.requires_grad_(False)
        return model

    assert_follows(train_sharded(me, shard(fully_shard, frozen())), train(frozen()))


@both
def tied_weights(me, fully_shard):
    def tied():
        model = build()
        model.embedding.weight = model.head.weight
        return model

    model = tied()
    fully_shard([model.embedding, model.head])
    assert_follows(train_sharded(me, shard(fully_shard, model)), train(tied()))
    assert model.embedding.weight is model.head.weight


@both
def resharding_choices(me, fully_shard):
    for choice in (False, 2):
        assert_follows(train_sharded(me, shard(fully_shard, reshard_after_forward=choice)))


@both
def asynchronous_prefetch(me, fully_shard):
    model = shard(fully_shard, build(layers=3))
    model._set_unshard_async_op(True)
    model.set_modules_to_forward_prefetch(list(model.layers))
    model.layers[2].set_modules_to_backward_prefetch([model.layers[1], model.layers[0]])
    assert_follows(train_sharded(me, model), train(build(layers=3)))


@both
def a_mesh_per_parameter(me, fully_shard):
    flat = init_device_mesh("npu", (RANKS,))
    other = dist.DeviceMesh.from_group(dist.new_group(), "npu")
    by_columns = ShardPlacementResult(Shard(1), FSDPMeshInfo(other, shard_mesh_dim=0))

    def place(parameter):
        return by_columns if parameter.shape == (16, 16) else None

    model = shard(fully_shard, mesh=flat, shard_placement_fn=place)
    assert model.layers[0].attention.q.weight.to_local().shape == (16, 4)
    assert_follows(train_sharded(me, model))


@both
def hsdp(me, fully_shard):
    model = shard(fully_shard, mesh=hybrid_mesh())
    assert model.layers[0].attention.q.weight.to_local().shape == (8, 16)
    assert_follows(train_sharded(me, model))
    step = accumulating(fsdp.FSDPModule.set_requires_all_reduce)
    assert_follows(train_sharded(me, shard(fully_shard, mesh=hybrid_mesh()), step))


test_follows_the_cpu = cases.as_test()

nodes = Cases(RANKS, nodes="aabb")
nodes.add(plain, hooks=with_hooks)
nodes.add(hsdp, hooks=with_hooks)
test_follows_the_cpu_across_nodes = nodes.as_test()

pair = Cases(2)


@pair.add(float32=torch.float32, bfloat16=torch.bfloat16)
def premul_sum(me, dtype):
    data = torch.full((8,), me.rank + 1, dtype=dtype, device="npu")
    share, scaled_sum = data.new_empty(4), dist.ReduceOp.PREMUL_SUM(0.25)
    dist.reduce_scatter_tensor(share, data, scaled_sum)
    assert share.tolist() == [0.75] * 4 and data.tolist() == [me.rank + 1] * 8
    dist.all_reduce(data, scaled_sum)
    assert data.tolist() == [0.75] * 8


@pair.add(stock=fsdp.fully_shard, hooks=with_hooks)
def gradient_divide_factor(me, fully_shard):
    torch.manual_seed(0)
    plain, inputs = nn.Linear(16, 16), torch.randn(2, 3, 16)
    layer = fully_shard(copy.deepcopy(plain))
    layer.set_gradient_divide_factor(8)
    layer(inputs[me.rank].npu()).square().sum().backward()
    plain(inputs).square().sum().backward()
    for found, summed in zip(layer.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(whole(found.grad), summed.grad / 8)


test_scaled_reductions = pair.as_test()
