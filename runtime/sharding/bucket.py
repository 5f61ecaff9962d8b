"""Split parameters that the same units read, and that one collective gathers or reduces."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist

from stagecut.compiler.model.overrides import MIN_DEFERRED_ELEMENTS
from stagecut.compiler.model.placement import Unit
from stagecut.compiler.private.tensors import foreach_copy_
from stagecut.runtime.sharding.collectives import gather_rows, wait_for
from stagecut.runtime.sharding.held import Held, cast_masters
from stagecut.runtime.sharding.split import Split
from stagecut.runtime.sharding.sums import ShardSum
from stagecut.runtime.sharding.valueless import NAME, Released
from stagecut.runtime.sharding.weight_classes import add_class

#: From this many elements for each rank, a collective of its own costs less than a copy into a shared one.
_ALONE_ELEMENTS = 1 << 20
#: Matrix kernels are fastest on aligned weights, and grouped ones take no others.
_ALIGNED_ELEMENTS = 128


@dataclass(frozen=True)
class Spec:
    split: Split
    dtype: torch.dtype
    compute_dtype: torch.dtype
    trained: bool
    #: Whether a W action computes its gradient.
    deferred: bool
    #: Whether the optimizer's copy is on the host.
    on_host: bool


class Room(NamedTuple):
    """Uninitialised memory for a parameter."""

    #: What the optimizer updates.
    local: torch.Tensor
    #: What the modules compute with.
    whole: torch.Tensor
    #: Where `local` must be cast to, unless the bucket reads it as it is.
    cast: torch.Tensor | None


class Bucket:
    """Its whole values share one allocation. They travel as one row for each rank, side by side."""

    def __init__(self, specs: dict[str, Spec], units: frozenset[str], device: torch.device) -> None:
        self.specs, self.units, self._device = specs, units, device
        self._first = next(iter(specs.values()))
        self._splits = [spec.split for spec in specs.values()]
        self._widths = [split.width for split in self._splits]
        self._group = self._first.split.group
        self._rank, self._row_shape = self._group.rank(), (self._group.size(), sum(self._widths))
        self._in_order = all(split.rows_hold_whole for split in self._splits)
        in_place = self._in_order and len(specs) == 1
        #: What a gather takes besides the whole values, until it has arrived.
        self.staging_bytes = (
            0 if in_place else math.prod(self._row_shape) * self._first.compute_dtype.itemsize
        )
        self.has_matrix = any(len(split.shape) > 1 for split in self._splits)
        self.deferred = any(spec.deferred for spec in specs.values())
        #: In the order of `specs`, once the model has been taken over.
        self.members: list[Held] = []
        self._arriving: tuple[list[dist.Work], torch.Tensor] | None = None

    @cached_property
    def sum(self) -> ShardSum:
        return ShardSum(self.members)

    @cached_property
    def _slots(self) -> list[torch.Tensor]:
        """Each member's whole value and its padding, as rows."""
        sizes = [self._row_shape[0] * width for width in self._widths]
        starts = [0, *itertools.accumulate(size + -size % _ALIGNED_ELEMENTS for size in sizes)]
        memory = torch.empty(starts.pop(), dtype=self._first.compute_dtype, device=self._device)
        return [
            memory[start : start + size].view(self._row_shape[0], -1)
            for start, size in zip(starts, sizes, strict=True)
        ]

    @cached_property
    def _wholes(self) -> dict[str, torch.Tensor]:
        return {
            name: slot.view(-1)[: math.prod(spec.split.shape)].view(spec.split.shape)
            for (name, spec), slot in zip(self.specs.items(), self._slots, strict=True)
        }

    def allocate(self, name: str) -> Room:
        """Each tensor has a version counter of its own, which gathers leave alone."""
        raise NotImplementedError

    def _with_master(self, name: str, cast: torch.Tensor) -> Room:
        spec = self.specs[name]
        master = torch.empty(cast.shape, dtype=spec.dtype, device="cpu" if spec.on_host else self._device)
        return Room(master, self._wholes[name].data, cast)

    def _fill(self, own_row: torch.Tensor) -> None:
        raise NotImplementedError

    def request(self) -> None:
        """Starts bringing in the whole values."""
        cast_masters(self.members)
        rows = self._slots[0].new_empty(self._row_shape) if self.staging_bytes else self._slots[0]
        self._fill(rows[self._rank])
        self._arriving = gather_rows(rows, self._group), rows

    def gather(self) -> None:
        """Returns when the modules can compute with what was requested."""
        if self._arriving is None:
            return
        (works, rows), self._arriving = self._arriving, None
        wait_for(works)
        if self.staging_bytes:
            self._unpack(rows)

    def _unpack(self, rows: torch.Tensor) -> None:
        if self._in_order:
            torch.split_with_sizes_copy(rows, self._widths, 1, out=self._slots)
            return
        parts = rows.split_with_sizes(self._widths, 1)
        for split, part, whole in zip(self._splits, parts, self._wholes.values(), strict=True):
            split.from_rows(part, whole)


class WholeBucket(Bucket):
    """Levels 1 and 2: the whole values stay."""

    def allocate(self, name: str) -> Room:
        spec, whole = self.specs[name], self._wholes[name]
        piece = spec.split.own_piece(whole).data
        if spec.dtype == spec.compute_dtype and spec.split.dim == 0 and not spec.on_host:
            return Room(piece, whole.data, None)
        return self._with_master(name, piece)

    def _fill(self, own_row: torch.Tensor) -> None:
        if self.staging_bytes and self._in_order:
            torch.cat(self._own_rows, out=own_row)
        elif self.staging_bytes:
            parts = own_row.split_with_sizes(self._widths)
            foreach_copy_(list(map(Split.piece_in, self._splits, parts)), self._own_pieces)

    @cached_property
    def _own_rows(self) -> list[torch.Tensor]:
        return [slot[self._rank] for slot in self._slots]

    @cached_property
    def _own_pieces(self) -> list[torch.Tensor]:
        return list(map(Split.own_piece, self._splits, self._wholes.values()))


class GatheredBucket(Bucket):
    """Level 3: the whole values have memory only until `release`. Views of them stay valid."""

    def __init__(self, specs: dict[str, Spec], units: frozenset[str], device: torch.device) -> None:
        super().__init__(specs, units, device)
        self._is_held = False
        #: While it is guarded, the class that each member has when it is whole.
        self._kinds: dict[Held, type] = {}
        # No view can be made of a storage once it is freed.
        self.storage = next(iter(self._wholes.values())).untyped_storage()
        self._nbytes = self.storage.nbytes()
        self.storage.resize_(0)

    @cached_property
    def _shards(self) -> torch.Tensor:
        dtype = self._first.compute_dtype if self._first.on_host else self._first.dtype
        return torch.empty(self._row_shape[1], dtype=dtype, device=self._device)

    def allocate(self, name: str) -> Room:
        row = self._shards.split_with_sizes(self._widths)[list(self.specs).index(name)]
        piece = self.specs[name].split.piece_in(row).data
        if self._first.on_host:
            return self._with_master(name, piece)
        return Room(piece, self._wholes[name].data, None)

    def _fill(self, own_row: torch.Tensor) -> None:
        own_row.copy_(self._shards)

    def request(self) -> None:
        if not self._is_held:
            self._is_held = True
            if not self.staging_bytes:
                self.storage.resize_(self._nbytes)
            super().request()

    def _unpack(self, rows: torch.Tensor) -> None:
        self.storage.resize_(self._nbytes)
        super()._unpack(rows)

    def release(self) -> None:
        if self._arriving is not None:
            (works, _), self._arriving = self._arriving, None
            wait_for(works)
        self._is_held = False
        self.storage.resize_(0)
        for held in self._kinds:
            held.working.__class__ = Released

    def gather(self) -> None:
        super().gather()
        self._restore_classes()

    def guard(self, is_on: bool) -> None:
        """While it is on, a member refuses to be used unless it has been gathered. Begin when it is not."""
        self._restore_classes()
        self._kinds = {held: type(held.working) for held in self.members if is_on}
        for held in self._kinds:
            add_class(held.working, Released)
            vars(held.working)[NAME] = held.shard.info.name

    def _restore_classes(self) -> None:
        for held, kind in self._kinds.items():
            held.working.__class__ = kind


def group_specs(
    specs: Mapping[str, Spec], units: Sequence[Unit]
) -> list[tuple[dict[str, Spec], frozenset[str]]]:
    """The members of each bucket, and the units that read them."""
    readers = defaultdict(set)
    for unit in units:
        for name in unit.parameters:
            readers[name].add(unit.name)
    alike: dict[tuple, dict[str, Spec]] = defaultdict(dict)
    for name, spec in specs.items():
        split = spec.split
        alone = name if split.width >= _ALONE_ELEMENTS else None
        # A large gradient that autograd makes must not stay whole until its neighbours' W action.
        early = not spec.deferred and math.prod(split.shape) >= MIN_DEFERRED_ELEMENTS
        kind = spec.dtype, spec.compute_dtype, spec.trained
        alike[frozenset(readers[name]), split.group, kind, alone, early][name] = spec
    return [(members, key[0]) for key, members in alike.items()]
