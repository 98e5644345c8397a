"""Fine-tunes with transformers' Trainer, and again from its checkpoint. Writes RANK.json."""

import json
import shutil
import sys

import torch
import transformers

MODEL = "distilbert/distilgpt2"
NAME, STEPS, SAVED_STEP = sys.argv[1], int(sys.argv[2]), 1
TEXT = "Every rank trains on its own part of the data."


class SaveOnce(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **unused):
        control.should_save = state.global_step == SAVED_STEP


def train(checkpoint=None, **options):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT)["input_ids"]
    rows = [tokens[start % 8 :][:3] for start in range(16 * STEPS)]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    dtypes = set()
    model.lm_head.register_forward_hook(lambda layer, given, output: dtypes.add(str(output.dtype)))
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments("out", num_train_epochs=1, logging_steps=1, **options),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        callbacks=[SaveOnce],
    )
    trainer.train(checkpoint)
    return {
        "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "weight": model.transformer.ln_f.weight.double().sum().item(),
        "setup": [str(model.device), torch.distributed.get_backend(), *dtypes],
    }


options = {"defaults": {}, "bf16": {"bf16": True}}[NAME]
results = train(**options), train(f"out/checkpoint-{SAVED_STEP}", **options)
torch.distributed.barrier()
if torch.distributed.get_rank() == 0:
    shutil.rmtree("out")  # A gigabyte.
with open(f"{torch.distributed.get_rank()}.json", "w") as file:
    json.dump(results, file)
torch.distributed.destroy_process_group()
