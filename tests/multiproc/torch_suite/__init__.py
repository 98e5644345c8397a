"""Runs the `distributed_test` suite that ships with PyTorch on hccl. See docs/torch-suite.md."""
