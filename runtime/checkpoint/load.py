"""Loads a checkpoint in two steps: all ranks check it, and only then does any rank change."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from stagecut.runtime.checkpoint.base import Identities, merge_identities, own_identities, require_same_base
from stagecut.runtime.checkpoint.codec import unpack, unpack_sparse
from stagecut.runtime.checkpoint.extra_state import extra_states_to_load
from stagecut.runtime.checkpoint.folder import read_index, read_manifest
from stagecut.runtime.checkpoint.load_code import run_load_code
from stagecut.runtime.checkpoint.model import TrainingState, parts_to_load
from stagecut.runtime.checkpoint.optimizer import OptimizerLoad
from stagecut.runtime.checkpoint.parts import read_parts, read_whole
from stagecut.runtime.checkpoint.per_parameter import PerParameter, per_parameter_to_load
from stagecut.runtime.checkpoint.randomness import derive_generators, restore_generators
from stagecut.runtime.checkpoint.storage import Reader
from stagecut.runtime.job.agreement import AgreedError
from stagecut.runtime.job.file_steps import gather_results


def load_checkpoint(
    folder: str | os.PathLike[str],
    state: TrainingState,
    optimizer: Optimizer | None,
    per_parameter: PerParameter,
) -> Any:
    """Collective. Returns the saved `extra`. A refusal is raised on every rank and changes nothing."""
    mesh, refused = state.mesh, f"Nothing was loaded from {folder}."
    load = _Load(state)
    found = gather_results(mesh, refused, lambda: load.check(Path(folder), optimizer, per_parameter))
    if len(set(found)) > 1:
        raise AgreedError(f"{refused} The ranks see different checkpoints. Pass the same folder on all.")
    if load.base:
        terms = gather_results(mesh, refused, lambda: own_identities(load.base, state.shards), to_first=True)
        gather_results(
            mesh, refused, lambda: require_same_base(load.base, merge_identities(terms)) if terms else None
        )
    gather_results(mesh, refused, load.read_values)
    gather_results(mesh, f"Loading from {folder} stopped partway; load again before training.", load.apply)
    return load.extra


class _Load:
    def __init__(self, state: TrainingState) -> None:
        self._state, self._mesh = state, state.mesh

    def check(self, folder: Path, optimizer: Optimizer | None, per_parameter: PerParameter) -> str:
        """Checks the checkpoint's fit and this rank's share of its bytes, and returns its identity."""
        mesh, manifest = self._mesh, read_manifest(folder)
        index = read_index(manifest)
        self._ranks = index["ranks"]
        self._same_replicas = index["replicas"] == mesh.replicas
        width = index.get("width", 1)
        self._same_ranks = self._same_replicas and (len(self._ranks), width) == (mesh.world_size, mesh.width)
        #: The first saved rank of each replica, or only rank 0.
        self._firsts = range(0, width * mesh.replicas if self._same_replicas else 1, width)
        #: The saved rank whose place this one takes: itself, or else its replica's first, or else 0.
        self._saved_rank = (
            mesh.rank if self._same_ranks else self._firsts[mesh.data_rank * self._same_replicas]
        )

        self.base: Identities = index.get("base", {})
        same_copies = self._same_replicas and index["expert_degree"] == mesh.expert_degree
        parts = parts_to_load(self._state, index["model"], same_copies, self.base)
        parts += per_parameter_to_load(per_parameter, self._state.shards, index["tensors"])
        self._extra_keys = extra_states_to_load(self._state, index, same_copies, self._same_ranks)
        self._parts = [part for part in parts if part.data.layout == torch.strided]
        self._sparse = [part for part in parts if part.data.layout != torch.strided]
        self._optimizer = None
        if optimizer is not None:
            self._optimizer = OptimizerLoad(
                optimizer, self._state.shards, index["optimizer"], self._saved_rank
            )
            self._parts += self._optimizer.parts
        self._reader = Reader(manifest.data, index["tensors"])
        self._reader.verify(mesh.rank, mesh.world_size)
        return manifest.index_checksum

    def read_values(self) -> None:
        """Runs once every rank's share has passed, so that no damaged byte is decoded."""
        own = self._ranks[self._saved_rank]
        self.extra = unpack(read_whole(own["extra"], self._reader))
        source = own if self._same_ranks else self._ranks[0]
        self._generators = unpack(read_whole(source["generators"], self._reader))
        self._extra_states = {
            path: unpack(read_whole(key, self._reader)) for path, key in self._extra_keys.items()
        }
        taken = [self._ranks[rank] for rank in self._firsts]
        lost = {rank["extra"] for rank in self._ranks} - {rank["extra"] for rank in taken}
        if lost and not self._same_ranks and self._mesh.rank == 0:
            whose = "its replica's first stage" if self._same_replicas else "rank 0"
            warnings.warn(
                "The saved ranks had different `extra` values, and the layout has changed. "
                f"Each rank gets the one from {whose}.",
                stacklevel=2,
            )

    def apply(self) -> None:
        read_parts(self._parts, self._reader)
        for part in self._sparse:
            value = unpack_sparse(read_whole(part.key, self._reader), part.data)
            part.data.resize_as_sparse_(value).copy_(value)
        if self._optimizer is not None:
            self._optimizer.apply()
        for path, value in self._extra_states.items():
            self._state.model.get_submodule(path).set_extra_state(value)
        run_load_code(self._state.model)
        (restore_generators if self._same_ranks else derive_generators)(self._generators, self._mesh)
