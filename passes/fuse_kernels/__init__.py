"""`FuseKernels` and the kernels that it swaps in."""
