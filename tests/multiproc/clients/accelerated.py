"""Trains under `accelerate launch`, beside the same steps on the CPU. Prints JSON."""

import copy
import json

import accelerate
import torch
from torch import nn


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.GELU())


def losses_of(model, optimizer, batch, backward):
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append((model(batch) - batch).square().mean())
        backward(losses[-1])
        optimizer.step()
    return torch.stack(losses).detach()


accelerator = accelerate.Accelerator()
torch.manual_seed(0)
reference, data = nn.Sequential(Block(), Block()), torch.randn(2, 4, 8)
model = copy.deepcopy(reference)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.1))
batch = data[accelerator.process_index].to(accelerator.device)
losses = accelerator.reduce(losses_of(model, optimizer, batch, accelerator.backward), "mean")
optimizer = torch.optim.AdamW(reference.parameters(), lr=0.1)
weight = model[0][0].weight
report = {
    "losses": losses.tolist(),
    "expected": losses_of(reference, optimizer, data, torch.Tensor.backward).tolist(),
    "setup": [str(weight.device), torch.distributed.get_backend(), list(weight.to_local().shape)],
}
accelerator.print(json.dumps(report))
accelerator.end_training()
