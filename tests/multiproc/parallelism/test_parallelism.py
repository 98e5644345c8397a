"""The ways of splitting a model other than FSDP2 alone each follow a one-process CPU run."""

import functools
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional_collectives
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import _context_parallel as ring
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import torch_npu
from multiproc.language_model import (
    WIDTH,
    Block,
    Cases,
    Run,
    assert_follows,
    backward,
    build,
    cross_entropy,
    data_parallel,
    mean_over_ranks,
    train,
    whole,
)
from torch_npu.distributed.fsdp import fully_shard
from torch_npu.distributed.tensor.experimental import context_parallel

pytestmark = pytest.mark.slow

RANKS = 4
cases = Cases(RANKS)


@functools.cache
def line():
    return init_device_mesh("npu", (RANKS,))


@functools.cache
def square():
    return init_device_mesh("npu", (2, 2), mesh_dim_names=("outer", "inner"))


def shard_layers(model, mesh):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


@cases.add
def ddp(me):
    run = train(DistributedDataParallel(build().npu()), data_parallel(me.rank, RANKS))
    weights = {name.removeprefix("module."): each for name, each in run.weights.items()}
    assert_follows(Run(run.losses, weights))


@cases.add(
    full_shard={"use_orig_params": True},
    shard_grad_op={"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP},
    hybrid_shard={"sharding_strategy": fsdp.ShardingStrategy.HYBRID_SHARD},
    cpu_offload={"cpu_offload": fsdp.CPUOffload(offload_params=True)},
)
def fsdp1(me, options):
    is_hybrid = options.get("sharding_strategy") == fsdp.ShardingStrategy.HYBRID_SHARD
    model = fsdp.FullyShardedDataParallel(
        build(),
        auto_wrap_policy=ModuleWrapPolicy({Block}),
        device_id=torch.device("npu", me.rank),
        device_mesh=square() if is_hybrid else None,
        **options,
    )
    run = train(model, data_parallel(me.rank, RANKS))
    with model.summon_full_params(model):
        weights = {name: whole(each) for name, each in model.named_parameters()}
    assert_follows(Run(run.losses, weights))


def split_tensors(model, mesh, *, sequence=False, keep_logits_split=False):
    between_blocks = Shard(1) if sequence else Replicate()
    plan = {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between_blocks),
        "layers.*.attention": PrepareModuleInput(
            input_layouts=between_blocks, desired_input_layouts=Replicate()
        ),
        "layers.*.attention.[qkv]": ColwiseParallel(),
        "layers.*.attention.out": RowwiseParallel(output_layouts=between_blocks),
        "layers.*.mlp.0": ColwiseParallel(input_layouts=between_blocks),
        "layers.*.mlp.2": RowwiseParallel(output_layouts=between_blocks),
        "head": ColwiseParallel(
            input_layouts=between_blocks,
            output_layouts=Shard(-1) if keep_logits_split else Replicate(),
            use_local_output=not keep_logits_split,
        ),
    }
    if sequence:
        plan |= {"layers.*.*_norm": SequenceParallel(), "norm": SequenceParallel()}
    parallelize_module(model, mesh, plan)
    assert model.layers[0].mlp[0].weight.to_local().shape == (32 // mesh.size(), WIDTH)
    return model


def per_tensor_sgd(model):
    # A foreach step cannot mix split and whole parameters.
    return torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5, foreach=False)


@cases.add(tensor=False, tensor_and_sequence=True)
def tensor_parallel(me, sequence):
    model = split_tensors(build().npu(), line(), sequence=sequence)
    assert_follows(train(model, data_parallel(0, 1), per_tensor_sgd(model)))


@cases.add
def tensor_parallel_loss(me):
    def step(model, tokens):
        with loss_parallel():
            return backward(model, tokens.npu())

    model = split_tensors(build().npu(), line(), sequence=True, keep_logits_split=True)
    assert_follows(train(model, step))


@cases.add
def fsdp2_with_tensor_parallel(me):
    def clipped(model, tokens):
        loss = backward(model, tokens)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        return loss

    outer, inner = square()["outer"], square()["inner"]
    model = shard_layers(split_tensors(build().npu(), inner, sequence=True), outer)
    assert model.layers[0].mlp[0].weight.to_local().shape == (8, WIDTH)
    run = train(model, data_parallel(outer.get_local_rank(), 2, clipped))
    assert_follows(run, train(build(), clipped))


def in_stages(count):
    """The model as a chain of `count` parts, with one block in each."""
    model = build(layers=count)
    parts = [OrderedDict(block=block) for block in model.layers]
    parts[0] = OrderedDict(embedding=model.embedding, **parts[0])
    parts[-1].update(norm=model.norm, head=model.head)
    return nn.Sequential(*map(nn.Sequential, parts))


def follow_in_pipeline(schedule_class, mesh, per_rank, data_mesh=None):
    rank, count = mesh.get_local_rank(), mesh.size() * per_rank
    chain = in_stages(count)
    mine = nn.ModuleDict({str(i): chain[i].npu() for i in range(rank, count, mesh.size())})
    for part in mine.values() if data_mesh else ():
        fully_shard(part, mesh=data_mesh)
    device = torch.device("npu", dist.get_rank())
    stages = [
        pipelining.PipelineStage(part, int(index), count, device, group=mesh.get_group())
        for index, part in mine.items()
    ]
    schedule = schedule_class(stages if per_rank > 1 else stages[0], 4, loss_fn=cross_entropy)

    def step(model, tokens):
        if data_mesh:
            tokens = tokens.chunk(data_mesh.size())[data_mesh.get_local_rank()]
        losses, tokens = [], tokens.npu()
        inputs = [tokens[:, :-1]] if rank == 0 else []
        targets = tokens[:, 1:] if rank == mesh.size() - 1 else None
        schedule.step(*inputs, target=targets, losses=losses)
        loss = torch.stack(losses).mean().detach() if losses else torch.zeros((), device="npu")
        return mean_over_ranks(loss) * mesh.size()

    run, expected = train(mine, step), train(in_stages(count))
    assert_follows(run, Run(expected.losses, {key: expected.weights[key] for key in run.weights}))


@cases.add(
    gpipe=(pipelining.ScheduleGPipe, 1),
    one_f_one_b=(pipelining.Schedule1F1B, 1),
    interleaved=(pipelining.ScheduleInterleaved1F1B, 2),
    zero_bubble=(pipelining.ScheduleInterleavedZeroBubble, 2),
)
def pipeline(me, schedule):
    follow_in_pipeline(schedule[0], line(), per_rank=schedule[1])


@cases.add
def pipeline_with_fsdp2(me):
    follow_in_pipeline(pipelining.ScheduleInterleaved1F1B, square()["outer"], 2, square()["inner"])


class Experts(nn.Module):
    """Sends each token to one of 8 experts. No token picks the last three, so a rank gets none."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 5, bias=False)
        self.weights = nn.Parameter(torch.randn(8, WIDTH, WIDTH) / WIDTH)
        self.mesh = None

    def forward(self, x):
        tokens = x.flatten(0, 1)
        share, choice = self.router(tokens).softmax(-1).max(-1)
        if self.mesh is None:
            outputs = (tokens[:, None] @ self.weights[choice]).squeeze(1)
        else:
            outputs = self.over_all_to_all(tokens, choice)
        return (outputs * share[:, None]).view_as(x)

    def over_all_to_all(self, tokens, choice):
        order = choice.argsort(stable=True)
        sent = torch.bincount(choice, minlength=8)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        outgoing, incoming = (each.view(RANKS, -1).sum(1).tolist() for each in (sent, received))
        exchange = functional_collectives.all_to_all_single_autograd
        arrived = exchange(tokens[order], incoming, outgoing, self.mesh)
        expert = torch.arange(2, device="npu").repeat(RANKS).repeat_interleave(received)
        outputs = (arrived[:, None] @ self.weights.to_local()[expert]).squeeze(1)
        return exchange(outputs, outgoing, incoming, self.mesh)[order.argsort()]


@cases.add
def expert_parallel(me):
    def with_experts():
        model = build()
        for layer in model.layers:
            layer.mlp = Experts()
        return model

    model = with_experts()
    for layer in model.layers:
        weights = nn.Parameter(distribute_tensor(layer.mlp.weights.data, line(), [Shard(0)]))
        weights.register_hook(lambda summed: summed / RANKS)
        layer.mlp.weights, layer.mlp.mesh = weights, line()
    fully_shard(model, mesh=line(), ignored_params={layer.mlp.weights for layer in model.layers})
    assert_follows(train(model, data_parallel(me.rank, RANKS)), train(with_experts()))


def in_context_parallel(mesh):
    def step(model, tokens):
        inputs, targets = tokens[:, :-1].clone(), tokens[:, 1:].clone()
        with context_parallel(mesh, buffers=[inputs, targets], buffer_seq_dims=[1, 1]):
            assert inputs.shape[1] == 16 // mesh.size()
            loss = cross_entropy(model(inputs), targets)
            loss.backward()
        return loss.detach()

    return step


@cases.add(allgather="allgather", alltoall="alltoall")
def context_parallel_by(me, rotation):
    ring.set_rotate_method(rotation)
    model = shard_layers(build(), line())
    assert_follows(train(model, data_parallel(0, 1, in_context_parallel(line()))))


@cases.add
def context_parallel_with_data_parallel(me):
    step = data_parallel(me.rank // 2, 2, in_context_parallel(square()["inner"]))
    assert_follows(train(shard_layers(build(), line()), step))


@cases.add(
    causal=({"is_causal": True, "scale": 0.3}, 4, torch.float32),
    not_causal=({}, 4, torch.float32),
    grouped_heads=({"is_causal": True, "enable_gqa": True}, 2, torch.float32),
    bf16=({"is_causal": True}, 4, torch.bfloat16),
)
def ring_attention(me, variant):
    options, key_heads, dtype = variant
    torch.manual_seed(0)
    given = [torch.randn(2, heads, 24, 8, dtype=dtype) for heads in (4, key_heads, key_heads, 4)]

    def attend(*tensors):
        *inputs, upstream = tensors
        inputs = [each.clone().requires_grad_() for each in inputs]
        output = functional.scaled_dot_product_attention(*inputs, **options)
        return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]

    buffers = [each.npu() for each in given]
    ring._cp_options.enable_load_balance = "is_causal" in options
    try:
        with context_parallel(line(), buffers=buffers, buffer_seq_dims=[2] * 4):
            found = ring.context_parallel_unshard(line(), attend(*buffers), [2] * 4)
    finally:
        ring._cp_options.enable_load_balance = True
    tolerance = 1e-5 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(list(map(whole, found)), attend(*given), rtol=0, atol=tolerance)


@cases.add
def ring_attention_with_its_backward_after_the_block(me):
    def step(model, tokens):
        inputs, targets = tokens[:, :-1].clone(), tokens[:, 1:].clone()
        buffers = [inputs, targets]
        with context_parallel(
            line(), buffers=buffers, buffer_seq_dims=[1, 1], no_restore_buffers=set(buffers)
        ):
            loss = cross_entropy(model(inputs), targets)
        loss.backward()
        return loss.detach()

    assert_follows(train(shard_layers(build(), line()), data_parallel(0, 1, step)))


@cases.add
def ring_attention_refuses_what_it_cannot_do(me):
    x, mask = torch.ones(1, 1, 16, 8, device="npu"), torch.zeros(1, 1, 4, 16, device="npu")
    fused = [
        lambda x: torch_npu.npu_fusion_attention(x, x, x, 1, "BNSD")[0],
        lambda x: torch_npu.npu_fusion_attention_v3(x, x, x, 1, "BNSD")[0],
        lambda x: torch.ops.npu.npu_fusion_attention(*[x.cpu()] * 3, 1, "BNSD")[0].npu(),
    ]

    def imported_by_name(x, attend=functional.scaled_dot_product_attention):
        return attend(x, x, x)

    with ring.context_parallel(line(), buffers=[x], buffer_seq_dims=[2]):
        with pytest.raises(NotImplementedError, match="no attn_mask"):
            functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)
        with pytest.raises(NotImplementedError, match="dropout"):
            functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)
        with pytest.raises(NotImplementedError, match="no attn_mask"):
            functional.scaled_dot_product_attention(x, x, x, mask, dropout_p=0.1)
        for mode in torch.enable_grad, torch.inference_mode:
            for attend in *fused, imported_by_name:
                with mode(), pytest.raises(NotImplementedError, match="only this rank's part"):
                    attend(x)
    for attend in *fused, imported_by_name:
        assert torch.allclose(attend(x), x)

    class Attention(nn.Module):
        def forward(self, query, key, value):
            return torch_npu.npu_fusion_attention(query, key, value, 1, "BNSD")[0]

    style = ring._ContextParallel(2, ring._ContextParallel.AttentionType.SDPA)
    module = parallelize_module(Attention(), line(), style)
    ring._enable_context_parallel_dispatcher()
    try:
        with pytest.raises(NotImplementedError, match="only this rank's part"):
            module(x, x, x)
        assert torch.allclose(imported_by_name(x), x)  # In a module that is not split.
    finally:
        ring._disable_context_parallel_dispatcher()


@cases.add(
    batch_and_heads=([Shard(0), Shard(1)], 2, None, True),
    heads_twice=([Shard(1), Shard(1)], 4, (2, 1, 6, 6), True),
    mask_by_head=([Shard(0), Shard(1)], 4, (1, 4, 6, 6), True),
    too_few_key_heads=([Shard(1), Shard(1)], 2, None, False),
    sequence=([Shard(2), Shard(0)], 4, (6, 6), False),
)
def attention_on_dtensors(me, variant):
    placements, key_heads, mask_shape, is_local = variant
    torch.manual_seed(0)
    given = [torch.randn(2, heads, 6, 8) for heads in (4, key_heads, key_heads, 4)]
    mask = mask_shape and torch.randn(mask_shape)
    if mask_shape and torch_npu.driver_name() == "cann":  # The vendor's kernel takes no bias.
        mask = mask > -1

    def attend(mask, *tensors):
        *inputs, upstream = (each.requires_grad_() for each in tensors)
        output = functional.scaled_dot_product_attention(
            *inputs, mask, is_causal=mask is None, enable_gqa=True
        )
        return [output, *torch.autograd.grad(output, inputs, upstream)]

    split = [distribute_tensor(each, square(), placements) for each in given]
    with CommDebugMode() as collectives:
        found = attend(mask_shape and mask.npu(), *split)
    assert (collectives.get_total_counts() == 0) == is_local
    torch.testing.assert_close(list(map(whole, found)), attend(mask, *given))


test_follows_the_cpu = cases.as_test()

nodes = Cases(RANKS, nodes="abab")
nodes.add(fsdp2_with_tensor_parallel)
nodes.add(pipeline_with_fsdp2)
nodes.add(expert_parallel)
nodes.add(context_parallel_by, alltoall="alltoall")
test_follows_the_cpu_across_nodes = nodes.as_test()

vendors_kernel = Cases(RANKS)
vendors_kernel.add(context_parallel_by, allgather="allgather")
vendors_kernel.add(ring_attention_refuses_what_it_cannot_do)
vendors_kernel.add(
    attention_on_dtensors, mask_by_head=([Shard(0), Shard(1)], 4, (1, 4, 6, 6), True)
)


@vendors_kernel.add
def dropout_differs_between_shards(me):
    torch.manual_seed(0)
    x = distribute_tensor(torch.ones(RANKS, 2, 16, 8), line(), [Shard(0)]).requires_grad_()
    output = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    output.sum().backward()
    assert len(whole(output).unique(dim=0)) == len(whole(x.grad).unique(dim=0)) == RANKS


test_attention_with_the_vendors_kernel = pytest.mark.cann_only(vendors_kernel.as_test())
