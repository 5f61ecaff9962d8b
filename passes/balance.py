"""The exact best cuts of a sequence of groups."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]


def span_sums(loads: Sequence[float]) -> Matrix:
    """Entry [i, j] is the load of groups i to j - 1."""
    sums = np.concatenate([[0.0], np.cumsum(loads)])
    return sums[None, :] - sums[:, None]


def best_starts(spans: Sequence[Matrix], legal: Sequence[bool]) -> list[int] | None:
    """The first group of each piece, so that the heaviest piece is as light as it can be.

    `spans[p][i, j]` is the load of piece p if it holds groups i to j - 1, or infinity if it may not.
    Among equal answers the most even one wins. None if there is no answer.
    """
    size = len(legal) + 1
    allowed = np.triu(np.ones((size, size), dtype=bool), 1) & np.array([True, *legal[1:], False])[:, None]
    loads = [np.where(allowed, span, np.inf) for span in spans]
    heaviest, _ = _shortest_path(loads, np.maximum)
    if not np.isfinite(heaviest):
        return None
    return _shortest_path([np.where(load <= heaviest, load**2, np.inf) for load in loads], np.add)[1]


def _shortest_path(
    steps: Sequence[Matrix], combine: Callable[[Matrix, Matrix], Matrix]
) -> tuple[float, list[int]]:
    best = np.full(len(steps[0]), np.inf)
    best[0] = 0.0
    choices = []
    for step in steps:
        totals = combine(best[:, None], step)
        # Ties give the earlier piece more, as the last stage also has the loss.
        choices.append(len(best) - 1 - totals[::-1].argmin(axis=0))
        best = totals.min(axis=0)
    starts = [len(best) - 1]
    for choice in reversed(choices):
        starts.append(int(choice[starts[-1]]))
    return float(best[-1]), starts[:0:-1]
