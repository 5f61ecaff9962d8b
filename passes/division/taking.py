"""The operations that a divided graph adds to torch's and the collectives."""

import itertools
from collections.abc import Sequence

import torch


def take(tensor: torch.Tensor, dim: int, ranges: Sequence[range]) -> torch.Tensor:
    """These ranges of a dimension, one after the other. No index is copied to the device."""
    first = ranges[0] if ranges else range(0)
    if len(ranges) <= 1:
        return tensor.narrow(dim, first.start, len(first))
    step = ranges[1].start - first.start
    pairs = itertools.pairwise(ranges)
    if step > len(first) and all(b.start - a.start == step and len(a) == len(b) for a, b in pairs):
        windows = tensor.narrow(dim, first.start, ranges[-1].stop - first.start).unfold(dim, len(first), step)
        return windows.movedim(-1, dim + 1).flatten(dim, dim + 1)
    return torch.cat([tensor.narrow(dim, each.start, len(each)) for each in ranges], dim)


def zeros_unless(tensor: torch.Tensor, counts: bool) -> torch.Tensor:
    """A rank's term of a sum in which one copy counts. A product with zero would make an infinity NaN."""
    return tensor.masked_fill(tensor.new_full((), not counts, dtype=torch.bool), 0)
