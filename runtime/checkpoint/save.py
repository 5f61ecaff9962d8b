"""Saves a checkpoint: every rank writes its parts, and then rank 0 commits them."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException
from torch.optim import Optimizer

from stagecut.runtime.checkpoint.codec import pack
from stagecut.runtime.checkpoint.folder import commit, new_data_folder, remove_unused
from stagecut.runtime.checkpoint.model import TrainingState, buffers_to_write, describe_model, weight_parts
from stagecut.runtime.checkpoint.optimizer import describe_optimizer, merge_optimizers
from stagecut.runtime.checkpoint.parts import Part, write_parts
from stagecut.runtime.checkpoint.randomness import capture_generators
from stagecut.runtime.checkpoint.storage import Writer
from stagecut.runtime.file_steps import gather_results


def save_checkpoint(
    folder: str | os.PathLike[str],
    state: TrainingState,
    optimizer: Optimizer | None = None,
    extra: Any = None,
) -> None:
    """Collective. Replaces the folder's checkpoint in one step, or raises on every rank."""
    mesh, failed = state.mesh, f"Saving to {folder} failed."
    parts: list[Part] = []
    records = gather_results(mesh, failed, lambda: _collect(state, optimizer, extra, parts))
    name = gather_results(mesh, failed, lambda: new_data_folder(Path(folder)) if mesh.rank == 0 else "")[0]
    writer = Writer(Path(folder) / name, mesh.rank)

    def finish() -> None:
        if mesh.rank == 0:
            try:
                commit(writer.data, _index(state, records, writer), state.choices)
            finally:
                remove_unused(Path(folder))

    try:
        write_parts(parts, writer, mesh)
    except CheckpointException as error:
        gather_results(mesh, failed, lambda: remove_unused(Path(folder)) if mesh.rank == 0 else None)
        gather_results(mesh, failed, partial(_raise_own_cause, error, mesh.rank))
        raise
    gather_results(mesh, failed, finish)


def _raise_own_cause(error: CheckpointException, rank: int) -> None:
    if rank in error.failures:
        raise error.failures[rank][0] from None


def _collect(state: TrainingState, optimizer: Optimizer | None, extra: Any, parts: list[Part]) -> Any:
    """Adds what this rank writes to `parts`, and returns what the index must say of it."""
    buffers = buffers_to_write(state)
    own = {
        "extra": Part.shared("extra", pack(extra, "extra")),
        "generators": Part.shared("generators", pack(capture_generators(state.mesh), "generators")),
    }
    described, moments = (None, []) if optimizer is None else describe_optimizer(optimizer, state.shards)
    parts += weight_parts([shard for shard in state.shards.values() if shard.primary])
    parts += [*moments, *buffers.values(), *own.values()]
    return {
        "own": {name: part.key for name, part in own.items()},
        "buffers": {name: part.key for name, part in buffers.items()},
        "optimizer": described,
    }


def _index(state: TrainingState, records: list[dict[str, Any]], writer: Writer) -> dict[str, Any]:
    return {
        "replicas": state.mesh.replicas,
        "expert_degree": state.mesh.expert_degree,
        "ranks": [record["own"] for record in records],
        "model": describe_model(state, [record["buffers"] for record in records]),
        "optimizer": merge_optimizers([record["optimizer"] for record in records]),
        "tensors": writer.tensors,
    }
