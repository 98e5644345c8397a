"""Matrix products: over groups, joined to a collective, and `matmul_backward`."""
