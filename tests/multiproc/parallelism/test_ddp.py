"""DistributedDataParallel and its communication hooks follow a one-process CPU run."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from multiproc.harness import run_ranks

pytestmark = pytest.mark.both_drivers


def power_sgd(model):
    # At full rank the approximation is exact.
    state = powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=16, start_powerSGD_iter=2, min_compression_rate=0.1
    )
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


HOOKS = {
    "none": (lambda model: None, 1e-6),
    "allreduce": (lambda model: model.register_comm_hook(None, default_hooks.allreduce_hook), 1e-6),
    "fp16": (lambda model: model.register_comm_hook(None, default_hooks.fp16_compress_hook), 1e-3),
    "bf16": (lambda model: model.register_comm_hook(None, default_hooks.bf16_compress_hook), 1e-2),
    "built in": (
        lambda model: model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE),
        1e-6,
    ),
    "PowerSGD": (power_sgd, 1e-3),
}


def build():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)
    )


def train(model, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in torch.randn(5, 96, 16, generator=torch.Generator().manual_seed(1)):
        inputs = share(batch)
        nn.functional.mse_loss(model(inputs), inputs.flip(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("hook", "nodes"), [*((hook, "aaa") for hook in HOOKS), ("none", "aab"), ("PowerSGD", "aab")]
)
def test_ddp(hook, nodes):
    install, tolerance = HOOKS[hook]

    def body(me):
        model = DistributedDataParallel(
            build().npu(), [me.rank], bucket_cap_mb=0.001, find_unused_parameters=hook == "none"
        )
        install(model)
        trained = train(model, lambda batch: batch.chunk(3)[me.rank].npu())
        expected = train(build(), lambda batch: batch)
        torch.testing.assert_close(trained, expected, rtol=0, atol=tolerance)

    run_ranks(body, 3, nodes=nodes)
