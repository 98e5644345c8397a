"""The Python side of the `hccl` backend."""
