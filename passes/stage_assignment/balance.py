"""The exact best cuts of a sequence of groups."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Chain:
    """The groups to cut: whether a piece may begin at each, and the stage that it is pinned to."""

    legal: Sequence[bool]
    pins: Sequence[int | None]

    def allows(self, starts: Sequence[int], piece_stages: Sequence[int]) -> bool:
        ends = [*starts[1:], len(self.legal)]
        return all(start < end for start, end in zip(starts, ends, strict=True)) and all(
            (start == 0 or self.legal[start]) and {*self.pins[start:end]} <= {None, stage}
            for start, end, stage in zip(starts, ends, piece_stages, strict=True)
        )


def best_starts(
    chain: Chain,
    piece_stages: Sequence[int],
    loads: Sequence[Sequence[float]],
    repeats: Sequence[tuple[int, int, float]] = (),
) -> tuple[int, ...] | None:
    """The first group of each piece, so that the heaviest piece is as light as it can be.

    `loads[p][g]` is the load of group g in piece p. For each `(earlier, later, load)` in `repeats`, a piece
    with both groups is lighter by that load. Among equal answers the most even one wins. None if there is
    no answer.
    """
    pieces, size = len(piece_stages), len(chain.legal)
    least = np.min(loads, axis=0).astype(float)
    for _, later, load in repeats:
        least[later] -= load
    before = _running_sums(least)
    can_begin = np.array([True, *chain.legal[1:], False])
    sums = [_running_sums(each) for each in loads]
    pins = np.array([-1 if pin is None else pin for pin in chain.pins])
    misplaced = {stage: _running_sums((pins >= 0) & (pins != stage)) for stage in set(piece_stages)}

    def span_loads(piece: int, starts: NDArray[np.intp], ends: NDArray[np.intp]) -> Matrix:
        first, last, strays = starts[:, None], ends[None, :], misplaced[piece_stages[piece]]
        spans = sums[piece][last] - sums[piece][first]
        for earlier, later, load in repeats:
            spans -= load * ((first <= earlier) & (later < last))
        return np.where((first < last) & can_begin[first] & (strays[first] == strays[last]), spans, np.inf)

    # Under a limit each cut lies in a window whose width does not grow with the model's depth.
    ceiling, slack = max(each[-1] for each in sums) * _ROUNDING, float(np.max(loads))
    while True:
        limit = (before[-1] / pieces + slack) * _ROUNDING
        inner = [
            np.flatnonzero((before <= cut * limit) & (before[-1] - before <= (pieces - cut) * limit))
            for cut in range(1, pieces)
        ]
        windows = [np.array([0]), *inner, np.array([size])]
        if all(map(len, windows)):
            steps = [span_loads(piece, *windows[piece : piece + 2]) for piece in range(pieces)]
            heaviest, _ = _shortest_path(steps, np.maximum)
            if heaviest <= limit:
                squares = [np.where(step <= heaviest * _ROUNDING, step**2, np.inf) for step in steps]
                path = _shortest_path(squares, np.add)[1]
                return tuple(int(window[at]) for window, at in zip(windows, path, strict=False))
        if limit >= ceiling:
            return None
        slack *= 2


def _running_sums(loads: Sequence[float] | NDArray[np.generic]) -> Matrix:
    return np.concatenate([[0.0], np.cumsum(loads)])


def _shortest_path(
    steps: Sequence[Matrix], combine: Callable[[Matrix, Matrix], Matrix]
) -> tuple[float, list[int]]:
    best = np.zeros(1)
    choices = []
    for step in steps:
        totals = combine(best[:, None], step)
        # Ties give the earlier piece more, as the last stage also has the loss.
        choices.append(len(best) - 1 - totals[::-1].argmin(axis=0))
        best = totals.min(axis=0)
    path = [0]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return float(best[0]), path[:0:-1]
