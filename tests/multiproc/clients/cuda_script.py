"""A training script as people write it for CUDA and NCCL, but for one import."""

import io
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

from torch_npu.contrib import transfer_to_npu  # noqa: F401

assert torch.cuda.is_available() and dist.is_nccl_available()
rank = int(os.environ["LOCAL_RANK"])
device = torch.device(f"cuda:{rank}")
torch.cuda.set_device(device)
torch.backends.cudnn.benchmark = True
dist.init_process_group("nccl", device_id=device)
dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16

mesh = init_device_mesh("cuda", (dist.get_world_size(),))
wrappers = [
    lambda model: nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[rank]),
    lambda model: FullyShardedDataParallel(model, device_id=torch.cuda.current_device()),
    lambda model: fully_shard(model.to(device), mesh=mesh),
]
data = torch.randn(16, 4, generator=torch.Generator().manual_seed(rank))
for wrap in wrappers:
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    scaler = torch.cuda.amp.GradScaler(enabled=wrap is wrappers[0])
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    losses = []
    for batch in torch.utils.data.DataLoader([data] * 8, batch_size=None, pin_memory=True):
        batch = batch.cuda(non_blocking=True)
        with torch.autocast("cuda", dtype=dtype), torch.cuda.nvtx.range("step {}", len(losses)):
            output = checkpoint(torch.tanh, model(batch), use_reentrant=False)
            loss = nn.functional.mse_loss(output, batch)
        assert output.dtype == dtype and output.is_cuda
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())
    end.record()
    torch.cuda.synchronize(device)
    assert start.elapsed_time(end) > 0 and torch.cuda.max_memory_allocated(device) > 0
    losses = torch.stack(losses)
    dist.all_reduce(losses, dist.ReduceOp.AVG, dist.new_group(backend=dist.Backend.NCCL))
    file = io.BytesIO()
    torch.save(losses, file)
    file.seek(0)
    losses = torch.load(file, map_location={f"cuda:{rank}": "cuda:0"})
    if rank == 0:
        print(losses.device, dist.get_backend(), losses[0].item(), losses[-1].item())
dist.barrier(device_ids=[rank])
dist.destroy_process_group()
