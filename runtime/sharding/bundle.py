"""Split parameters that are needed at the same times, and so travel together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from stagecut.compiler.placement import Unit
from stagecut.runtime.sharding.collectives import buckets, sum_rows
from stagecut.runtime.sharding.held import Held
from stagecut.runtime.sharding.layout import Layout
from stagecut.runtime.sharding.split import Split


@dataclass(frozen=True)
class Spec:
    layout: Layout
    dtype: torch.dtype
    compute_dtype: torch.dtype

    @property
    def split(self) -> Split:
        assert self.layout.split is not None
        return self.layout.split


class Bundle:
    """Parameters of one group and dtype that the same units read. These stay whole: levels 1 and 2."""

    def __init__(self, specs: dict[str, Spec], units: frozenset[str], device: torch.device) -> None:
        self.specs, self.units, self.device = specs, units, device
        self.group = next(iter(specs.values())).split.group
        #: In the order of `specs`, once the model has been taken over.
        self.members: list[Held] = []

    def allocate(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Uninitialised memory for a parameter's shard, and for what the modules compute with."""
        spec = self.specs[name]
        whole = torch.empty(spec.split.shape, dtype=spec.compute_dtype, device=self.device)
        piece = spec.split.own_piece(whole)
        if spec.dtype == spec.compute_dtype and spec.split.dim == 0:
            return piece, whole
        return torch.empty(piece.shape, dtype=spec.dtype, device=self.device), whole

    def request(self) -> None:
        """Starts bringing in the whole values."""

    def gather(self) -> None:
        """Returns when the modules can compute."""

    def release(self) -> None:
        """Frees the whole values."""

    def reduce(self) -> None:
        """Starts moving the whole gradients into the shards' totals. A missing one counts as zeros."""
        reduce_to_shards([held for held in self.members if held.working.requires_grad], [self.group])

    def settle(self, keep: bool = True) -> None:
        """Completes `reduce`."""


def make_bundles(
    specs: Mapping[str, Spec], units: Sequence[Unit], kind: type[Bundle], device: torch.device
) -> list[Bundle]:
    readers = defaultdict(set)
    for unit in units:
        for name in unit.parameters:
            readers[name].add(unit.name)
    alike: dict[tuple, dict[str, Spec]] = defaultdict(dict)
    for name, spec in specs.items():
        if spec.layout.split is not None:
            alike[frozenset(readers[name]), spec.split.group, spec.dtype, spec.compute_dtype][name] = spec
    return [kind(members, key[0], device) for key, members in alike.items()]


def batches(members: Sequence[Held], groups: Sequence[dist.ProcessGroup]) -> Iterator[list[Held]]:
    """Split parameters that can share one transfer, in the order of `groups`."""
    for group in groups:
        for dtype in dict.fromkeys(held.public.dtype for held in members if held.split.group is group):
            alike = [held for held in members if held.split.group is group and held.public.dtype == dtype]
            for indices in buckets([held.working for held in alike]):
                yield [alike[index] for index in indices]


def join_rows(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)


@torch.no_grad()
def reduce_to_shards(members: Sequence[Held], groups: Sequence[dist.ProcessGroup]) -> None:
    for batch in batches(members, groups):
        rows = join_rows([held.split.to_rows(held.take_gradient()) for held in batch])
        summed = torch.empty_like(rows[0])
        sum_rows(rows, summed, batch[0].split.group)
        for held, row in zip(batch, summed.split([held.split.row_shape[1] for held in batch]), strict=True):
            held.add_to_total(held.split.piece_in(row))
