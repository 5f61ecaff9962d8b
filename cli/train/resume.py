"""Goes on from the newest checkpoint that is whole."""

import contextlib
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from stagecut import Pipeline, StagecutError
from stagecut.cli.train.folder import Run, RunFolder
from stagecut.cli.train.progress import Reporter
from stagecut.runtime.checkpoint import read_choices
from stagecut.runtime.checkpoint.folder import (
    CHECKPOINT_MANIFEST,
    DamagedCheckpoint,
    read_index,
    read_manifest,
)
from stagecut.runtime.checkpoint.storage import Reader


def newest_plan(folder: RunFolder, run: Run) -> Path | None:
    """The newest checkpoint that can still say how it was placed."""
    for step in reversed(run.checkpoints):
        with contextlib.suppress(StagecutError):
            read_choices(folder.checkpoint(step))
            return folder.checkpoint(step)
    return None


def load_newest(pipe: Pipeline, optimizer: Optimizer, folder: RunFolder, run: Run, reporter: Reporter) -> Any:
    """Returns the checkpoint's `extra`. `run` no longer lists those that were passed over."""
    while True:
        path = folder.checkpoint(run.checkpoints[-1])
        try:
            return pipe.load(path, optimizer)
        except StagecutError:
            damage = next(filter(None, pipe.gather(_damage(path, pipe.rank))), None)
            if damage is None:
                raise
        step = run.checkpoints.pop()
        if not run.checkpoints:
            raise StagecutError(
                f"{folder.path} has no whole checkpoint left. At step {step}: {damage}. Restore one, or "
                "start again in another --output."
            )
        reporter.say(f"Passing over the checkpoint of step {step}: {damage}.")


def _damage(path: Path, rank: int) -> str | None:
    """What is wrong with this rank's share of the bytes. A checkpoint that is only unreadable is kept."""
    if not (path / CHECKPOINT_MANIFEST).exists():
        return f"{path / CHECKPOINT_MANIFEST if path.exists() else path} is missing"
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    try:
        manifest = read_manifest(path)
        Reader(manifest.data, read_index(manifest)["tensors"]).verify(rank, ranks)
    except DamagedCheckpoint as error:
        return error.damage
    except (StagecutError, OSError):
        pass
    return None
