"""Fused attention: `operators` checks the `arguments`, and `kernels` computes it in `tiles`."""
