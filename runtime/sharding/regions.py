"""Parts of a tensor, in the coordinates of the original."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from stagecut.compiler.model.layouts import Ranges, count, joined


@dataclass(frozen=True)
class Region:
    """A box inside a tensor. It may be empty."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)


@dataclass(frozen=True)
class Selection:
    """Some rows of each dimension. A rank stores them side by side, as one local tensor of `sizes`."""

    ranges: tuple[Ranges, ...]

    @classmethod
    def of(cls, region: Region) -> "Selection":
        return cls(tuple(joined([range(each.start, each.stop)]) for each in region.slices))

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Selection":
        return cls.of(Region.whole(shape))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(count, self.ranges))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def with_rows(self, dim: int, rows: Ranges) -> "Selection":
        return Selection((*self.ranges[:dim], rows, *self.ranges[dim + 1 :]))

    def narrow(self, dim: int, start: int, length: int) -> "Selection":
        """What `narrow` leaves of the local tensor."""
        kept = [
            each[max(0, start - at) : max(0, start + length - at)] for each, at in _placed(self.ranges[dim])
        ]
        return self.with_rows(dim, joined(kept))

    def place_of(self, row: int) -> int:
        """Where the local tensor has that row of dimension 0."""
        return next(at + row - each.start for each, at in _placed(self.ranges[0]) if row in each)

    def views(
        self, local: torch.Tensor, within: "Selection | None" = None
    ) -> Iterator[tuple[Region, torch.Tensor]]:
        """Each box that it has, or shares with `within`: its place in the original, and its local data."""
        by_dim = [
            [
                (start, stop - start, at + start - each.start)
                for each, at in _placed(own)
                for other in (within.ranges[dim] if within else [each])
                if (start := max(each.start, other.start)) < (stop := min(each.stop, other.stop))
            ]
            for dim, own in enumerate(self.ranges)
        ]
        for box in itertools.product(*by_dim):
            offsets, sizes, places = zip(*box, strict=True) if box else ((), (), ())
            yield (
                Region(offsets, sizes),
                local if sizes == self.sizes else local[Region(places, sizes).slices],
            )

    def read(self, whole: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
        """Fills the local tensor from the original, and returns it."""
        for region, view in self.views(local):
            view.copy_(whole[region.slices])
        return local

    def take(self, whole: torch.Tensor) -> torch.Tensor:
        """A new, contiguous local tensor."""
        return self.read(whole, whole.new_empty(self.sizes))

    def write(self, whole: torch.Tensor, local: torch.Tensor) -> None:
        for region, view in self.views(local):
            whole[region.slices].copy_(view)


def _placed(ranges: Ranges) -> Iterator[tuple[range, int]]:
    """Each range, and where it starts in the local tensor."""
    return zip(ranges, itertools.accumulate(map(len, ranges), initial=0), strict=False)
