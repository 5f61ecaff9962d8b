"""Runs the model's own `generate` on weights that are spread over ranks. Start at generator.py."""
