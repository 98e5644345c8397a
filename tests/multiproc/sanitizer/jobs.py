"""Short jobs on two ranks, which between them reach the waits of FSDP2 and DDP."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    powerSGD_hook,
)
from torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook import hook_with_zero_step
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _MixedPrecision

RANKS, WIDTH = 2, 32


@functools.cache
def mesh(*shape):
    return init_device_mesh("npu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def layers():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))).npu()


def batch():
    return torch.ones(WIDTH, WIDTH, device="npu", requires_grad=True)


def sharded(shape=(RANKS,), **options):
    model = layers()
    for module in (*model, model):
        fully_shard(module, mesh=mesh(*shape), **options)
    return model


def train(model, steps=3, after_step=lambda: None, inputs=batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        model(inputs()).sum().backward()
        optimizer.step()
        after_step()
        optimizer.zero_grad()


def reuse_memory():
    """Takes what has been freed, as the rest of a real model would."""
    return [torch.zeros(WIDTH * WIDTH // RANKS, device="npu") for _ in range(64)]


def fsdp():
    train(sharded())


def fsdp_event_after_optimizer():
    model = sharded()
    train(
        model,
        after_step=lambda: model.set_post_optim_event(torch.npu.current_stream().record_event()),
    )


def fsdp_early_event():
    model = sharded()
    with torch.no_grad():
        model(batch())
        event = torch.npu.current_stream().record_event()
        for _ in range(3):
            model.set_post_optim_event(event)
            model(batch())


def fsdp_asynchronous():
    model = sharded()
    model._set_unshard_async_op(True)
    train(model)


def fsdp_offloaded():
    train(sharded(offload_policy=CPUOffloadPolicy()))


def fsdp_with_hook():
    model = sharded()
    for layer in model:
        layer.set_all_reduce_hook(lambda gradient: gradient.mul_(2), stream=torch.npu.Stream())
    train(model)


def hsdp():
    train(sharded((1, RANKS)))


HALF = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)


def hsdp_microbatches():
    model = sharded((1, RANKS), mp_policy=HALF)
    for is_last in (False, False, True):
        model.set_is_last_backward(is_last)
        model(batch()).sum().backward()


def _unused_prefetch(asynchronous):
    model = layers()
    unused = model[0]
    model.forward = lambda data: model[3](model[2](model[1](data)))
    # In a group of its own, or the next reduce-scatter would wait for its all-gather.
    fully_shard(unused, mesh=DeviceMesh.from_group(dist.new_group(), "npu"))
    for module in (*model[1:], model):
        fully_shard(module, mesh=mesh(RANKS))
    model._set_unshard_async_op(asynchronous)
    model[1].set_modules_to_backward_prefetch([unused])
    train(model, after_step=reuse_memory)


def fsdp_unused_prefetch():
    _unused_prefetch(False)


def fsdp_unused_asynchronous_prefetch():
    _unused_prefetch(True)


def fsdp_part_of_a_group():
    model = layers()
    model.forward = lambda data: model[2](model[1](model[0](data)))
    for modules in (model[0], model[1], [model[2], model[3]], model):
        fully_shard(modules, mesh=mesh(RANKS))
    hidden = model(batch())
    for _ in range(3):
        model[3](hidden.detach().requires_grad_()).sum().backward()
        model[3].weight.grad.to_local().sum()


class Failure(Exception):
    pass


def _fail(*_):
    raise Failure


def _recover(model, hook):
    train(model, steps=1)
    with hook(), contextlib.suppress(Failure):
        train(model)
    model.reset_iter_state()
    reuse_memory()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.zero_()
    train(model, steps=1)


def fsdp_failure_in_forward():
    model = sharded()
    model[1].set_modules_to_forward_prefetch([model[2]])
    _recover(model, lambda: model[1].register_forward_hook(_fail, prepend=True))


def fsdp_asynchronous_failure():
    model = sharded()
    model._set_unshard_async_op(True)
    model[1].set_modules_to_forward_prefetch([model[2]])
    _recover(model, lambda: model[1].register_forward_hook(_fail, prepend=True))


def _fail_in_backward(model):
    def fail_later(module, inputs, output):
        output.register_hook(_fail)

    _recover(model, lambda: model[1].register_forward_hook(fail_later))


def fsdp_failure_in_backward():
    _fail_in_backward(sharded())


def hsdp_failure_in_backward():
    _fail_in_backward(sharded((1, RANKS), mp_policy=HALF))


def ddp(hook=None, state=None, **options):
    model = DistributedDataParallel(layers(), **options)
    if hook:
        model.register_comm_hook(state, hook)
    train(model)


def ddp_mixed_precision():
    precision = _MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    ddp(mixed_precision=precision, gradient_as_bucket_view=True)


def ddp_optimizer_in_backward():
    model = layers()
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.01}, False)
    model = DistributedDataParallel(model)
    for _ in range(3):
        model(batch()).sum().backward()


def ddp_uneven_inputs():
    model = DistributedDataParallel(layers())
    with model.join():
        train(model, steps=2 + dist.get_rank() % 2 * 2)
    reuse_memory()


def ddp_input_from_another_device():
    model = DistributedDataParallel(layers(), device_ids=[dist.get_rank()])
    # For its first ten steps DDP takes times, which makes the host wait.
    train(model, steps=14, inputs=lambda: torch.ones(WIDTH, WIDTH, device=f"npu:{RANKS}"))


def ddp_compressed():
    ddp(default_hooks.fp16_compress_hook)


def ddp_power_sgd():
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
    ddp(powerSGD_hook.powerSGD_hook, state)


def ddp_with_zero():
    model = DistributedDataParallel(layers(), gradient_as_bucket_view=True)
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.01
    )
    hook = hook_with_zero_step(default_hooks.allreduce_hook, model, optimizer)
    model.register_comm_hook(None, hook)
    for _ in range(4):
        model(batch()).sum().backward()


ALL = {name: job for name, job in globals().items() if name.startswith(("fsdp", "hsdp", "ddp"))}
