"""Trains a language model with the transformers Trainer. Nothing in it names a device.

    torchrun --nproc_per_node=2 train.py --model FOLDER_OR_NAME --data train.jsonl --output_dir out

Each line of the data is {"text": ...}. All of `TrainingArguments` are options too.
"""

import json
from pathlib import Path

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--model", required=True)
parser.add_argument("--data", type=Path, required=True)
training, args = parser.parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(args.model)
with args.data.open(encoding="utf-8") as lines:
    examples = [tokenizer(json.loads(line)["text"], truncation=True) for line in lines]

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(args.model),
    training,
    train_dataset=examples,
    data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
    processing_class=tokenizer,
)
trainer.train(resume_from_checkpoint=training.resume_from_checkpoint)
