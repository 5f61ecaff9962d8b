"""Checkpoints that any layout can load, under the model's own names."""

from stagecut.runtime.checkpoint.folder import read_choices
from stagecut.runtime.checkpoint.load import load_checkpoint
from stagecut.runtime.checkpoint.model import TrainingState
from stagecut.runtime.checkpoint.save import save_checkpoint

__all__ = ["TrainingState", "load_checkpoint", "read_choices", "save_checkpoint"]
