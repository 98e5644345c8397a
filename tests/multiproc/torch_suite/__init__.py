"""Runs PyTorch's own `distributed_test` suite on hccl. See docs/reference/torch-suite.md."""
