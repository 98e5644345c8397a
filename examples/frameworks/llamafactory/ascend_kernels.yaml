# Full training keeps the weights in float32, and runs the model under autocast.
stage: sft
do_train: true
finetuning_type: full
use_v1_kernels: true
template: chatml
cutoff_len: 2048
per_device_train_batch_size: 2
learning_rate: 1.0e-5
lr_scheduler_type: cosine
bf16: true
report_to: none
