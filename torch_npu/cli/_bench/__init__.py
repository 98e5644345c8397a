"""``torch-npu bench``: latency and bandwidth of collectives, as nccl-tests reports them."""
