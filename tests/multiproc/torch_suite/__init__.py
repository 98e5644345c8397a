"""Runs the `distributed_test` suite that ships with PyTorch on hccl. See docs/reference/torch-suite.md."""
