"""NPU tensors that cross to another process without a copy."""
