"""One record for each parameter: which of its rows live where on the mesh, and in which dtypes."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from stagecut.compiler.model.axes import CONTEXT, EXPERT, REPLICA, Axis

#: Indices along one dimension, in the order in which a rank holds them.
Ranges = tuple[range, ...]


def count(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))


def joined(ranges: Iterable[range]) -> Ranges:
    """The same indices in the same order, in the fewest ranges."""
    result: list[range] = []
    for each in filter(None, ranges):
        if result and result[-1].stop == each.start:
            each = range(result.pop().start, each.stop)
        result.append(each)
    return tuple(result)


def even_ranges(length: int, parts: int) -> tuple[Ranges, ...]:
    """Contiguous shares, of which the first ones take what is left over."""
    share, extra = divmod(length, parts)
    edges = [index * share + min(index, extra) for index in range(parts + 1)]
    return tuple(joined([range(*ends)]) for ends in itertools.pairwise(edges))


@dataclass(frozen=True)
class Sharding:
    """Index i of the axis holds the concatenation of `ranges[i]` of dimension `dim`."""

    axis: Axis
    dim: int
    ranges: tuple[Ranges, ...]

    @cached_property
    def by_holders(self) -> dict[tuple[int, ...], Ranges]:
        """For each set of indices, the rows that they and no others hold, cut wherever any range ends."""
        edges = sorted({end for own in self.ranges for each in own for end in (each.start, each.stop)})
        places = {edge: place for place, edge in enumerate(edges)}
        holders: list[list[int]] = [[] for _ in edges[1:]]
        for index, own in enumerate(self.ranges):
            for each in own:
                for place in range(places[each.start], places[each.stop]):
                    holders[place].append(index)
        found: dict[tuple[int, ...], list[range]] = {}
        for indices, ends in zip(holders, itertools.pairwise(edges), strict=True):
            found.setdefault(tuple(indices), []).append(range(*ends))
        return {indices: tuple(rows) for indices, rows in found.items()}

    @property
    def overlaps(self) -> bool:
        return any(len(indices) > 1 for indices in self.by_holders)

    def first_held(self, index: int) -> Ranges:
        """The rows that no earlier index holds."""
        rows = [each for indices, own in self.by_holders.items() if indices[0] == index for each in own]
        return joined(sorted(rows, key=lambda each: each.start))


@dataclass(frozen=True)
class ParameterLayout:
    """On an axis that it does not name, every rank holds the same values and computes the same gradient.

    The exceptions are `data` and `context`, over which every gradient is summed.
    """

    shape: tuple[int, ...]
    #: As the model stores it.
    dtype: torch.dtype
    #: What the modules compute with under `precision=`. None if that does not apply.
    cast: torch.dtype | None = None
    #: At most one for each axis, and for each dimension.
    shardings: tuple[Sharding, ...] = ()
    #: The axes on which each rank holds all of it, and computes a term of its gradient.
    summed: tuple[Axis, ...] = ()
    #: For a weight of one expert's own module: the `expert` axis, and the only index that holds it.
    owner: tuple[Axis, int] | None = None

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.cast or self.dtype

    def master_dtype(self, trained: bool) -> torch.dtype:
        """Of what the optimizer updates, and of its gradient. A frozen weight has no master."""
        return torch.float32 if self.cast and trained else self.compute_dtype

    def sharding(self, axis: str) -> Sharding | None:
        return next((each for each in self.shardings if each.axis.name == axis), None)

    @property
    def sliced(self) -> tuple[Sharding, ...]:
        """The shardings that change what the graph reads. An MoE layer deals with its experts itself."""
        return tuple(each for each in self.shardings if each.axis.name != EXPERT)

    def slice_shape(self, indices: Mapping[str, int]) -> tuple[int, ...]:
        """What the graph reads at those indices. An axis that is not given counts as index 0."""
        lengths = {each.dim: count(each.ranges[indices.get(each.axis.name, 0)]) for each in self.sliced}
        return tuple(lengths.get(dim, length) for dim, length in enumerate(self.shape))

    @property
    def held(self) -> float:
        """The elements on the fullest rank, before ZeRO. Experts' modules are spread evenly."""
        lengths = {each.dim: max(map(count, each.ranges)) for each in self.shardings}
        elements = math.prod(lengths.get(dim, length) for dim, length in enumerate(self.shape))
        return elements / self.owner[0].size if self.owner else elements

    @property
    def is_expert(self) -> bool:
        return self.owner is not None or self.sharding(EXPERT) is not None

    @property
    def zero_axes(self) -> tuple[str, ...]:
        """The axes whose ranks sum all of its gradient, and divide it under ZeRO."""
        return (REPLICA, CONTEXT) if self.is_expert else (REPLICA, EXPERT, CONTEXT)

    @property
    def zero_dim(self) -> int | None:
        """The dimension that ZeRO divides, if there is one.

        Not the experts', which may be fewer than the ranks. Nor one with overlapping rows, whose holders
        have them at different places, and must still end with the same elements.
        """
        if 0 in self.shape or not all(own for each in self.shardings for own in each.ranges):
            return None
        taken = {each.dim for each in self.shardings if each.axis.name == EXPERT or each.overlaps}
        return next((dim for dim in range(len(self.shape)) if dim not in taken), None)

    def local(self, whole: torch.Tensor, indices: Mapping[str, int]) -> torch.Tensor:
        """What those indices read, for one process that runs them all and holds the weight whole.

        The gradients of the indices add up to the job's: of equal ones, only index 0's reaches `whole`.
        """
        terms = {CONTEXT, *(axis.name for axis in self.summed), *(each.axis.name for each in self.shardings)}
        if any(index and axis not in terms for axis, index in indices.items()):
            whole = whole.detach().requires_grad_(whole.requires_grad)
        for each in self.shardings:
            if each.axis.name in indices:
                whole = _rows(whole, each.dim, each.ranges[indices[each.axis.name]])
        return whole


def _rows(tensor: torch.Tensor, dim: int, ranges: Sequence[range]) -> torch.Tensor:
    parts = [tensor.narrow(dim, each.start, len(each)) for each in ranges or [range(0)]]
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)


class Zero(NamedTuple):
    """What a ZeRO level divides among the ranks that sum a gradient."""

    #: The master weights and the optimizer's state.
    optimizer: bool
    #: Each microbatch's gradients, as soon as they are complete. If not, they are summed once a step.
    gradients: bool
    #: The weights that the modules compute with, which are then gathered for each call.
    weights: bool

    @classmethod
    def of(cls, level: int, ranks: int) -> "Zero":
        return cls(*(ranks > 1 and level >= least for least in (1, 2, 3)))

    @property
    def keeps_whole_weights(self) -> bool:
        """Whether whole weights stay, and are gathered anew after the optimizer's step."""
        return self.optimizer and not self.weights


UNSHARDED = Zero.of(0, 1)
