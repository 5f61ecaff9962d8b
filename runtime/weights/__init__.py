"""The first values of a model's weights, and their export."""
