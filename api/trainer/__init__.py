"""transformers' `Trainer` on a pipeline. Start at trainer.py."""
