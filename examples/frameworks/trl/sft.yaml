# LoRA fine-tuning on conversations: trl sft --config sft.yaml --nproc_per_node 2
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: data # A folder with train.jsonl, whose lines are {"messages": [...]}.
output_dir: out

# TRL drops its default, "auto", in a job of several GPUs, and overlooks one of several NPUs.
model_init_kwargs:
  device_map: null

use_peft: true
lora_r: 8
lora_target_modules: all-linear

per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 2.0e-4
max_length: 256
bf16: true
gradient_checkpointing: true
report_to: none
