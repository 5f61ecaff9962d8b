"""Saves a checkpoint: every rank writes its parts, and then rank 0 commits them."""

import os
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from stagecut.runtime.checkpoint.codec import pack
from stagecut.runtime.checkpoint.folder import commit, new_data_folder, remove_unused
from stagecut.runtime.checkpoint.model import (
    TrainingState,
    buffers_to_write,
    describe_model,
    weights_to_write,
)
from stagecut.runtime.checkpoint.optimizer import describe_optimizer, merge_optimizers
from stagecut.runtime.checkpoint.parts import Part, write_parts
from stagecut.runtime.checkpoint.randomness import capture_generators
from stagecut.runtime.checkpoint.storage import Chunk, describe_tensors
from stagecut.runtime.job.agreement import AgreedError
from stagecut.runtime.job.file_steps import gather_results


def save_checkpoint(
    folder: str | os.PathLike[str],
    state: TrainingState,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Collective. Replaces the folder's checkpoint in one step, or raises on every rank."""
    mesh, is_first = state.mesh, state.mesh.rank == 0
    everywhere = partial(gather_results, mesh, f"Saving to {folder} failed.")
    parts: list[Part] = []
    records = everywhere(lambda: _collect(state, optimizer, extra, parts), to_first=True)
    name, writers = everywhere(
        lambda: (new_data_folder(Path(folder)) if is_first else "", _writers(records))
    )[0]
    data = Path(folder) / name
    own = {(part.key, part.region): part for part in parts if writers.get(part.key, mesh.rank) == mesh.rank}
    try:
        chunks = everywhere(lambda: write_parts(own.values(), data, mesh.rank), to_first=True)
    except AgreedError:
        everywhere(lambda: remove_unused(Path(folder)) if is_first else None)
        raise

    def finish() -> None:
        if is_first:
            try:
                commit(data, _index(state, records, chunks), state.choices)
            finally:
                remove_unused(Path(folder))

    everywhere(finish)


def _writers(records: list[dict[str, Any]]) -> dict[str, int]:
    """The rank that writes each tensor that is named after its content: the first that has it."""
    writers: dict[str, int] = {}
    for rank, record in enumerate(records):
        for key in (*record["own"].values(), *record["buffers"].values()):
            writers.setdefault(key, rank)
    return writers


def _collect(state: TrainingState, optimizer: Optimizer | None, extra: Any, parts: list[Part]) -> Any:
    """Adds what this rank writes to `parts`, and returns what the index must say of it."""
    buffers = buffers_to_write(state)
    own = {
        "extra": Part.shared("extra", pack(extra, "extra")),
        "generators": Part.shared("generators", pack(capture_generators(state.mesh), "generators")),
    }
    described, moments = (None, []) if optimizer is None else describe_optimizer(optimizer, state.shards)
    parts += weights_to_write(state)
    parts += [*moments, *buffers.values(), *own.values()]
    return {
        "own": {name: part.key for name, part in own.items()},
        "buffers": {name: part.key for name, part in buffers.items()},
        "optimizer": described,
    }


def _index(state: TrainingState, records: list[dict[str, Any]], chunks: list[list[Chunk]]) -> dict[str, Any]:
    return {
        "replicas": state.mesh.replicas,
        "width": state.mesh.width,
        "expert_degree": state.mesh.expert_degree,
        "ranks": [record["own"] for record in records],
        "model": describe_model(state, [record["buffers"] for record in records]),
        "optimizer": merge_optimizers([record["optimizer"] for record in records]),
        "tensors": describe_tensors(chain.from_iterable(chunks)),
    }
