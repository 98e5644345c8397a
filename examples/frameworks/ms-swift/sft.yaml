# Full fine-tuning without padding, with each sequence split between two ranks.
tuner_type: full
torch_dtype: bfloat16
attn_impl: flash_attention_2
padding_free: true
sequence_parallel_size: 2
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
learning_rate: 1.0e-5

use_hf: true
check_model: false  # Or it asks ModelScope about a local model.
add_version: false  # Checkpoints go straight into output_dir.
report_to: none
