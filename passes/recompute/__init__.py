"""`Recompute` and its choice of what to keep."""
