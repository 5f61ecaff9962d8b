"""`ContextParallel`, and how it chooses what to divide.

`tokens` follows the divided tokens forwards through a graph, `graph` gives every node its step, and `model`
does both for the model's graph and each of its calls.
"""
