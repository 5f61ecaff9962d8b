"""Keeps the whole weights of ZeRO levels 1 and 2 equal to the shards that the optimizer updates."""

from collections.abc import Mapping

import torch

from stagecut.compiler.placement import Placement
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.sharding.bundle import batches, join_rows
from stagecut.runtime.sharding.collectives import any_rank, gather_rows
from stagecut.runtime.sharding.held import Held

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _fingerprint(local: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of the bits sees the smallest change; the sum of the values sees those that wrap it around."""
    bits = local.view(-1).view(_SAME_WIDTH.get(local.itemsize, torch.int64))
    return bits.sum(dtype=bits.dtype), local.sum()


class WholeWeights:
    def __init__(self, held: Mapping[str, Held], placement: Placement, mesh: Mesh) -> None:
        self._held = {name: each for name, each in held.items() if each.layout.split is not None}
        self._names, self._mesh = list(placement.parameters), mesh
        self._gathered: dict[str, tuple[int, tuple[torch.Tensor, torch.Tensor]]] = {}

    def forget(self) -> None:
        self._gathered = {}

    def refresh(self) -> None:
        """Gathers the parameters of which any shard has changed."""
        now = {name: (held.public._version, _fingerprint(held.local)) for name, held in self._held.items()}
        before, self._gathered = self._gathered, {}
        changed = {name for name in now if name not in before or before[name][0] != now[name][0]}
        # Fused optimizers and writes through `.data` leave the version alone, so values decide the rest.
        if unsure := [name for name in now if name not in changed]:
            differs = [a != b for name in unsure for a, b in zip(before[name][1], now[name][1], strict=True)]
            found = torch.stack(differs).view(-1, 2).any(1).tolist()
            changed.update(name for name, flag in zip(unsure, found, strict=True) if flag)
        flags = any_rank([name in changed for name in self._names], self._mesh.host_group)
        stale = [
            self._held[n] for n, flag in zip(self._names, flags, strict=True) if flag and n in self._held
        ]
        for batch in batches(stale, self._mesh.groups):
            _gather(batch)
        self._gathered = {name: (held.public._version, now[name][1]) for name, held in self._held.items()}


def _gather(batch: list[Held]) -> None:
    wholes = [held.working.data for held in batch]
    for held, whole in zip(batch, wholes, strict=True):
        piece, local = held.split.own_piece(whole), held.local
        if piece.data_ptr() != local.data_ptr():
            piece.copy_(local)
    rows = join_rows([held.split.to_rows(whole) for held, whole in zip(batch, wholes, strict=True)])
    gather_rows(rows, batch[0].split.group).wait()
    parts = rows.split([held.split.row_shape[1] for held in batch], dim=1)
    for held, part, whole in zip(batch, parts, wholes, strict=True):
        held.split.from_rows(part, whole)
