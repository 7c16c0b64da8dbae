"""Mathematics only. The same formulas run under XLA and inside the kernels."""
