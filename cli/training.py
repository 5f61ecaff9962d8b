"""The training loop's public names."""

from stagecut.cli.train.loop import TrainResult
from stagecut.cli.train.options import TrainOptions
from stagecut.cli.train.run import train

__all__ = ["TrainOptions", "TrainResult", "train"]
