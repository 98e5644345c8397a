"""Fused attention: `operators` checks the `arguments`, and `kernels` computes it in `tiles`.

On the host driver, `host_kernels` takes the common calls.
"""
