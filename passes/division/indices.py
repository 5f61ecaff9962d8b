"""Sets of indices along one dimension, as ascending ranges that do not touch."""

import bisect
import itertools
from collections.abc import Iterable

Indices = tuple[range, ...]


def merged(ranges: Iterable[range]) -> Indices:
    """The union of any ranges with a step of one."""
    result: list[range] = []
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        if result and each.start <= result[-1].stop:
            result[-1] = range(result[-1].start, max(result[-1].stop, each.stop))
        else:
            result.append(each)
    return tuple(result)


def joined(ranges: Iterable[range]) -> tuple[range, ...]:
    """The same indices in the same order, repeats included, in as few ranges as possible."""
    result: list[range] = []
    for each in filter(None, ranges):
        if result and each.start == result[-1].stop:
            result[-1] = range(result[-1].start, each.stop)
        else:
            result.append(each)
    return tuple(result)


def count(indices: Iterable[range]) -> int:
    return sum(map(len, indices))


def shifted(indices: Indices, by: int) -> Indices:
    return tuple(range(each.start + by, each.stop + by) for each in indices)


def scaled(indices: Indices, factor: int) -> Indices:
    """Each index as `factor` neighbours."""
    return tuple(range(each.start * factor, each.stop * factor) for each in indices)


def coarsened(indices: Iterable[range], factor: int) -> Indices:
    """The runs of `factor` neighbours that hold any of the indices."""
    return merged(range(each.start // factor, -(-each.stop // factor)) for each in indices)


def repeated(indices: Indices, period: int, times: int) -> Indices:
    return merged(each for turn in range(times) for each in shifted(indices, turn * period))


def wrapped(indices: Indices, period: int) -> Indices:
    """The remainders of the indices."""
    pieces = []
    for each in indices:
        start = each.start % period
        pieces += [
            range(start, min(start + len(each), period)),
            range(min(start + len(each) - period, period)),
        ]
    return merged(pieces)


def within(indices: Indices, window: range) -> Indices:
    """Those inside the window, counted from its start."""
    clipped = (range(max(each.start, window.start), min(each.stop, window.stop)) for each in indices)
    return shifted(merged(clipped), -window.start)


def without(indices: Indices, others: Indices) -> Indices:
    left = []
    stops = [each.stop for each in others]
    for each in indices:
        start = each.start
        for other in itertools.islice(others, bisect.bisect_right(stops, start), None):
            if other.start >= each.stop:
                break
            left.append(range(start, other.start))
            start = other.stop
        left.append(range(start, each.stop))
    return merged(left)


def places(wanted: Indices, held: Indices) -> tuple[range, ...]:
    """Where each range of `wanted` lies in a tensor that has the indices `held`, which include them."""
    starts = [each.start for each in held]
    offsets = [0, *itertools.accumulate(map(len, held))]
    found = []
    for each in wanted:
        at = bisect.bisect_right(starts, each.start) - 1
        first = offsets[at] + each.start - starts[at]
        found.append(range(first, first + len(each)))
    return tuple(found)
