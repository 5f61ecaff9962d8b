"""Records one microbatch's way through a model as a graph, and checks later that it still holds."""
