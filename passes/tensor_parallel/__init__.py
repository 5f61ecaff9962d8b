"""`TensorParallel`, and how it chooses what to divide."""
