"""Finds and undoes what a run of the model's Python changes."""
