"""verl's hand-over of weights, from its FSDP2 engine to a process in the rollout server's place.

torchrun ... verl_weight_transfer.py train OVERRIDES: sends before training, and twice after it.
python verl_weight_transfer.py receive RANK MODEL: loads each round into a model, and saves that.
"""

import asyncio
import gc
import importlib.util
import runpy
import sys
from pathlib import Path

import hydra
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

# The file needs no vLLM, but its package refuses to be imported without one.
_ROLLOUT = Path(importlib.util.find_spec("verl").origin).parent / "workers/rollout/vllm_rollout"
transfer = runpy.run_path(str(_ROLLOUT / "bucketed_weight_transfer.py"))


def address(rank):
    return f"ipc://rank-{rank}.sock"


def train(*overrides):
    from verl.trainer.sft_trainer import SFTTrainer
    from verl.utils.device import auto_set_device, is_support_ipc
    from verl.utils.distributed import destroy_global_process_group, initialize_global_process_group

    def send(megabytes, use_shm):
        gc.collect()
        before = torch.npu.memory_allocated()
        sender = transfer["BucketedWeightSender"](address(rank), megabytes, use_shm)
        asyncio.run(sender.async_send_weights(trainer.engine.get_per_tensor_param()[0]))
        gc.collect()
        assert torch.npu.memory_allocated() <= before, "the receiver still holds the memory"

    assert is_support_ipc()
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("sft_trainer_engine", list(overrides))
    auto_set_device(config)
    _, rank, _ = initialize_global_process_group()
    trainer = SFTTrainer(config)
    send(
        1, use_shm=False
    )  # The embeddings do not fit in this bucket, and are shared by themselves.
    trainer.fit()
    send(8, use_shm=False)  # One of them fits, so the bucket is filled again.
    send(8, use_shm=True)
    destroy_global_process_group()


def receive(rank, folder):
    def load(weights, is_last):
        assert not model.load_state_dict(dict(weights), strict=False).unexpected_keys

    device = torch.device("npu", 0)
    model = AutoModelForCausalLM.from_pretrained(folder).to(device).requires_grad_(False)
    for number, use_shm in enumerate([False, False, True]):
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
        transfer["BucketedWeightReceiver"](address(rank), device, use_shm).receive_weights(load)
        save_file(model.state_dict(), f"rank-{rank}-round-{number}.safetensors")


if __name__ == "__main__":
    {"train": train, "receive": receive}[sys.argv[1]](*sys.argv[2:])
