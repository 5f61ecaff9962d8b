"""`FusedLoss` and its kernels."""
