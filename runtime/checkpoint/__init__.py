"""Checkpoints that any layout can load, under the model's own names."""

from stagecut.runtime.checkpoint.background import BackgroundSaves
from stagecut.runtime.checkpoint.base import Base
from stagecut.runtime.checkpoint.folder import read_choices
from stagecut.runtime.checkpoint.load import load_checkpoint
from stagecut.runtime.checkpoint.model import TrainingState
from stagecut.runtime.checkpoint.per_parameter import PerParameter
from stagecut.runtime.checkpoint.save import Save

__all__ = [
    "BackgroundSaves",
    "Base",
    "PerParameter",
    "Save",
    "TrainingState",
    "load_checkpoint",
    "read_choices",
]
