"""A tiny language model, and the training run that every way of splitting it has to follow."""

import traceback
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from multiproc.harness import run_ranks

# No number of ranks used here divides the vocabulary, so some shards are padded.
VOCABULARY, WIDTH, HEAD_WIDTH, LENGTH, BATCH = 37, 16, 4, 16, 16


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            each(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH, 1e-5), Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm = nn.RMSNorm(WIDTH, 1e-5)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.run_layers = nn.Sequential.__call__  # Where tests put activation checkpointing.

    def forward(self, tokens):
        return self.head(self.norm(self.run_layers(self.layers, self.embedding(tokens))))


def build(layers=2):
    torch.manual_seed(0)
    return Model(layers)


def batches(steps=3):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (steps, BATCH, LENGTH + 1), generator=generator)


def cross_entropy(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def backward(model, tokens):
    loss = cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
    loss.backward()
    return loss.detach()


def whole(tensor):
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor.cpu()


@dataclass
class Run:
    losses: torch.Tensor
    weights: dict


def train(model, step=backward, optimizer=None, data=None):
    """Calls `step(model, tokens)` with each whole batch, for its gradients and its mean loss."""
    # Unlike Adam, SGD shows a gradient of the wrong scale.
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    losses = []
    for tokens in batches() if data is None else data:
        losses.append(whole(step(model, tokens)))
        optimizer.step()
        optimizer.zero_grad()
    return Run(torch.stack(losses), {name: whole(each) for name, each in model.named_parameters()})


def mean_over_ranks(loss):
    torch.distributed.all_reduce(loss, torch.distributed.ReduceOp.AVG)
    return loss


def data_parallel(index, count, step=backward):
    """A step on one of `count` shares of the batch."""
    return lambda model, tokens: mean_over_ranks(step(model, tokens.chunk(count)[index].npu()))


def assert_follows(run, expected=None, tolerance=1e-5):
    expected = expected or train(build())
    torch.testing.assert_close(run.losses, expected.losses, rtol=0, atol=tolerance)
    torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=tolerance)


class Cases:
    """Functions of a rank that share one job, since starting ranks costs more than most of them.

    Each is still a test of its own: assign `cases.as_test()` to a test's name.
    """

    def __init__(self, ranks, **options):
        self._ranks, self._options = ranks, options
        self._cases = {}

    def add(self, function=None, **variants):
        """As a decorator. With `variants`, the function is called once with each value."""
        if function is None:
            return lambda function: self.add(function, **variants)
        for name, value in variants.items():
            self._cases[f"{function.__name__}-{name}"] = (function, value)
        if not variants:
            self._cases[function.__name__] = (function,)
        return function

    def as_test(self):
        failures = {}

        @pytest.mark.parametrize("case", self._cases)
        def test(case, request):
            if case not in failures:
                chosen = [
                    item.callspec.params["case"]
                    for item in request.session.items
                    if getattr(item, "function", None) is test
                ]
                waiting = {name: self._cases[name] for name in chosen if name not in failures}
                failures.update(self._run(waiting))
            if failures[case]:
                pytest.fail(failures[case], pytrace=False)

        return test

    def _run(self, cases):
        """Stops after the first case that fails on any rank, which may have spoilt the job."""

        def body(me):
            outcomes = {}
            for name, (function, *arguments) in cases.items():
                outcomes[name] = ""
                try:
                    function(me, *arguments)
                except BaseException:
                    outcomes[name] = f"----- rank {me.rank}\n{traceback.format_exc()}"
                    me.announce("failed")
                    torch.distributed.distributed_c10d._abort_process_group()
                me.meet(name)
                is_over = me.store.check(["test/failed"])
                me.meet(f"{name}/checked")
                if is_over:
                    break
            return outcomes

        by_rank = run_ranks(body, self._ranks, **self._options)
        return {name: "".join(each[name] for each in by_rank) for name in by_rank[0]}
