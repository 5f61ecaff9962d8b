"""Saves a checkpoint: every rank writes its parts, and then rank 0 commits them."""

import os
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
from torch.optim import Optimizer

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.checkpoint.base import Base, merge_identities
from stagecut.runtime.checkpoint.codec import bytes_of, pack
from stagecut.runtime.checkpoint.extra_state import describe_extra_states, extra_states_to_write
from stagecut.runtime.checkpoint.folder import commit, new_data_folder, remove_unused
from stagecut.runtime.checkpoint.model import (
    TrainingState,
    buffers_to_write,
    describe_model,
    weight_key,
    weights_to_write,
)
from stagecut.runtime.checkpoint.optimizer import describe_optimizer, merge_optimizers
from stagecut.runtime.checkpoint.parts import Part, write_parts
from stagecut.runtime.checkpoint.per_parameter import PerParameter, per_parameter_keys, per_parameter_to_write
from stagecut.runtime.checkpoint.randomness import capture_generators
from stagecut.runtime.checkpoint.snapshot import SnapshotMemory
from stagecut.runtime.checkpoint.storage import Chunk, describe_tensors
from stagecut.runtime.job.agreement import AgreedError
from stagecut.runtime.job.file_steps import gather_results

T = TypeVar("T")

#: The fields of a rank's record that hold keys of tensors which are named after their content.
_SHARED = ("own", "buffers", "extra_states")


class Save:
    """Making one is collective, as are its methods. Each raises on every rank or on none.

    It leaves out what has not changed of `base`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        state: TrainingState,
        optimizer: Optimizer | None,
        extra: Any,
        per_parameter: PerParameter,
        base: Base | None,
        wait: bool,
    ) -> None:
        self.failed = f"Saving to {folder} failed."
        mesh = self._mesh = state.mesh
        self._choices, self._is_first = state.choices, mesh.rank == 0
        parts: list[Part] = []

        def collect() -> dict[str, Any]:
            self._folder = Path(folder).absolute()
            record = _collect(state, optimizer, extra, per_parameter, parts)
            return record | {"base": base.unchanged() if base else {}, "wait": bool(wait)}

        def begin() -> tuple[str, dict[str, int | None]]:
            if not self._is_first:
                return "", {}
            if len({record["wait"] for record in records}) > 1:
                raise StagecutError("Only some ranks passed wait=False. Pass the same on all.")
            self._index = _index(state, records)
            self._promised = {key for record in records for key in record["per_parameter"]}
            left_out = dict.fromkeys(map(weight_key, self._index["base"]))
            return new_data_folder(self._folder), _writers(records) | left_out

        records = self._everywhere(collect, to_first=True)
        name, writers = self._everywhere(begin)[0]
        self._data = self._folder / name
        own = (part for part in parts if part.region.numel and writers.get(part.key, mesh.rank) == mesh.rank)
        self._parts = list({(part.key, part.region): part for part in own}.values())
        self._contents: Iterable[list[memoryview]] = ([bytes_of(part.data)] for part in self._parts)

    def take_snapshot(self, memory: SnapshotMemory) -> None:
        """After this, `write` reads nothing that training changes."""

        def copy() -> None:
            self._contents = memory.copy(part.data for part in self._parts)

        self._everywhere(copy, to_first=True)

    def write(self, group: dist.ProcessGroup | None = None) -> None:
        """Replaces the folder's checkpoint in one step. It talks on `group`, or else on the host group."""

        def write_own() -> list[Chunk]:
            return write_parts(self._parts, self._contents, self._data, self._mesh.rank)

        try:
            chunks = self._everywhere(write_own, group, to_first=True)
        except AgreedError:
            self._everywhere(lambda: remove_unused(self._folder) if self._is_first else None, group)
            raise
        self._everywhere(lambda: self._commit(chunks) if self._is_first else None, group)

    def _commit(self, chunks: list[list[Chunk]]) -> None:
        try:
            tensors = describe_tensors(chain.from_iterable(chunks))
            if absent := self._promised - tensors.keys():
                raise StagecutError(
                    f"Only some ranks that hold its parameter gave {min(absent)}. Pass it on all of them."
                )
            commit(self._data, self._index | {"tensors": tensors}, self._choices)
        finally:
            remove_unused(self._folder)

    def _everywhere(
        self, step: Callable[[], T], group: dist.ProcessGroup | None = None, to_first: bool = False
    ) -> list[T]:
        return gather_results(self._mesh, self.failed, step, to_first=to_first, group=group)


def _writers(records: list[dict[str, Any]]) -> dict[str, int | None]:
    """The rank that writes each tensor that is named after its content: the first that has it."""
    writers: dict[str, int | None] = {}
    for rank, record in enumerate(records):
        for key in chain.from_iterable(record[field].values() for field in _SHARED):
            writers.setdefault(key, rank)
    return writers


def _collect(
    state: TrainingState,
    optimizer: Optimizer | None,
    extra: Any,
    per_parameter: PerParameter,
    parts: list[Part],
) -> dict[str, Any]:
    """Adds what this rank may write to `parts`, and returns what the index must say of it."""
    own = {
        "extra": Part.shared("extra", pack(extra, "extra")),
        "generators": Part.shared("generators", pack(capture_generators(state.mesh), "generators")),
    }
    described, moments = (None, []) if optimizer is None else describe_optimizer(optimizer, state.shards)
    parts += [*weights_to_write(state), *moments, *per_parameter_to_write(per_parameter, state.shards)]
    record = {"optimizer": described, "per_parameter": per_parameter_keys(per_parameter, state.shards)}
    for field, shared in zip(
        _SHARED, (own, buffers_to_write(state), extra_states_to_write(state)), strict=True
    ):
        parts += shared.values()
        record[field] = {name: part.key for name, part in shared.items()}
    return record


def _index(state: TrainingState, records: list[dict[str, Any]]) -> dict[str, Any]:
    def by_rank(field: str) -> list[Any]:
        return [record[field] for record in records]

    return {
        "replicas": state.mesh.replicas,
        "width": state.mesh.width,
        "expert_degree": state.mesh.expert_degree,
        "ranks": by_rank("own"),
        "model": describe_model(state, by_rank("buffers")),
        "base": merge_identities(by_rank("base")),
        "extra_states": describe_extra_states(state, by_rank("extra_states")),
        "optimizer": merge_optimizers(by_rank("optimizer")),
    }
