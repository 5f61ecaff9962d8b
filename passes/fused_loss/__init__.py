"""`FusedLoss` and its kernel."""
