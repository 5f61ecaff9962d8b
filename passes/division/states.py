"""How a value lies on the ranks of one axis."""

import enum
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from stagecut.passes.division.indices import Indices, count, merged, repeated, without


class Undivided(enum.Enum):
    #: Every rank has the value and its whole gradient.
    WHOLE = "whole"
    #: Every rank has the value, and one term of its gradient.
    SHARED = "shared"
    #: Every rank has one term of the value, and its whole gradient.
    PARTIAL = "partial"


WHOLE, SHARED, PARTIAL = Undivided.WHOLE, Undivided.SHARED, Undivided.PARTIAL


@dataclass(frozen=True)
class Split:
    """Each rank has some indices of one dimension, in order.

    Ranks that share an index each have a term of its gradient. The parts describe the first `period`
    indices and repeat from there, as heads do in [rows x heads].
    """

    dim: int
    size: int
    period: int
    parts: tuple[Indices, ...]

    @classmethod
    def of(cls, dim: int, size: int, parts: Iterable[Iterable[range]]) -> "Split":
        return cls(dim, size, size, tuple(map(merged, parts)))

    @classmethod
    def even(cls, dim: int, size: int, ranks: int, unit: int = 1) -> "Split":
        """Runs of whole units that differ by at most one, the longest first."""
        least, longer = divmod(size // unit, ranks)
        edges = [unit * (rank * least + min(rank, longer)) for rank in range(ranks + 1)]
        return cls.of(dim, size, ([range(*pair)] for pair in itertools.pairwise(edges)))

    @classmethod
    def equal(cls, dim: int, size: int, ranks: int) -> "Split":
        """Runs of one length, so that all ranks have one shape. They overlap if `size` does not divide."""
        length = -(-size // ranks)
        starts = (min(rank * length, size - length) for rank in range(ranks))
        return cls.of(dim, size, ([range(start, start + length)] for start in starts))

    @property
    def repeats(self) -> int:
        return self.size // self.period

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(count(part) * self.repeats for part in self.parts)

    @property
    def overlaps(self) -> bool:
        return sum(map(count, self.parts)) > count(merged(itertools.chain(*self.parts)))

    def shapes(self, whole: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [(*whole[: self.dim], size, *whole[self.dim + 1 :]) for size in self.sizes]

    def along(self, dim: int) -> "Split":
        return replace(self, dim=dim)

    def with_period(self, period: int) -> "Split":
        """The same, written for a multiple of its period."""
        if period == self.period:
            return self
        parts = tuple(repeated(part, self.period, period // self.period) for part in self.parts)
        return replace(self, period=period, parts=parts)

    def spread(self) -> "Split":
        return self.with_period(self.size)

    def owned(self) -> "Split":
        """Each index only on the first rank that has it."""
        parts: list[Indices] = []
        for part in self.parts:
            parts.append(without(part, merged(itertools.chain(*parts))))
        return replace(self, parts=tuple(parts))

    def complete(self) -> "Split":
        """With the indices that no rank has on the first."""
        left = without((range(self.period),), merged(itertools.chain(*self.parts)))
        return replace(self, parts=(merged(self.parts[0] + left), *self.parts[1:]))

    def occupied(self) -> "Split":
        """With an index for each rank that has none, since many kernels refuse an empty tensor."""
        some = next((part[0][:1] for part in self.parts if part), range(1))
        return replace(self, parts=tuple(part or (some,) for part in self.parts))

    def includes(self, other: "Split") -> bool:
        if self.dim != other.dim:
            return False
        mine, theirs = aligned(self, other)
        return not any(map(without, theirs.parts, mine.parts))

    def plain(self) -> "State":
        """`SHARED`, if every rank has every index."""
        return SHARED if all(size == self.size for size in self.sizes) else self


State = Split | Undivided


def aligned(left: Split, right: Split) -> tuple[Split, Split]:
    period = math.lcm(left.period, right.period)
    return left.with_period(period), right.with_period(period)


def join(states: Iterable[State]) -> State:
    """The least state from which each of these follows, with no exchange in the forward pass."""
    distinct = list(dict.fromkeys(states))
    splits = [each for each in distinct if isinstance(each, Split)]
    if not distinct or WHOLE in distinct or PARTIAL in distinct:
        return WHOLE
    if SHARED in distinct or len({each.dim for each in splits}) > 1:
        return SHARED
    period = math.lcm(*(each.period for each in splits))
    by_rank = zip(*(each.with_period(period).parts for each in splits), strict=True)
    parts = tuple(merged(itertools.chain(*own)) for own in by_rank)
    return replace(splits[0], period=period, parts=parts).plain()
