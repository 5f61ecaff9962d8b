"""Cuts that differ a little from given ones, for a search to try."""

import itertools
from collections.abc import Iterator, Sequence

from stagecut.compiler import Partition
from stagecut.passes.stage_assignment.balance import Chain

#: With more pieces than this, work moves only away from the slowest stage.
_FEW_PIECES = 8
#: A cut passes over a group lighter than this share of the mean one, since moving it would change nothing.
_SLIGHT = 0.1


class CutMoves:
    def __init__(self, chain: Chain, loads: Sequence[float]) -> None:
        self._chain = chain
        self._before = [0.0, *itertools.accumulate(loads)]
        size, slight = len(loads), _SLIGHT * self._before[-1] / len(loads)

        def moved(start: int, step: int) -> int:
            end = start + step
            while 1 < end < size - 1 and (
                not chain.legal[end] or abs(self._before[end] - self._before[start]) < slight
            ):
                end += step
            return min(end, size)

        self._moved = {step: [moved(start, step) for start in range(size)] for step in (-1, 1)}

    def totals(self, partition: Partition) -> list[float]:
        """The load of each stage."""
        totals = [0.0] * (max(partition.piece_stages) + 1)
        for stage, start, end in zip(
            partition.piece_stages, partition.starts, (*partition.starts[1:], -1), strict=True
        ):
            totals[stage] += self._before[end] - self._before[start]
        return totals

    def unevenness(self, partition: Partition) -> list[float]:
        # Rounded, so that sums of the same loads in another order compare as equal.
        scale = self._before[-1] or 1.0
        return sorted((round(total / scale, 9) for total in self.totals(partition)), reverse=True)

    def around(self, partition: Partition, giver: int | None = None) -> Iterator[Partition]:
        """Partitions in which one piece hands a group on towards another, the most even ones first."""
        starts, totals = partition.starts, self.totals(partition)
        giver = totals.index(max(totals)) if giver is None else giver
        found = {}
        for source, target in itertools.permutations(range(len(starts)), 2):
            if len(starts) <= _FEW_PIECES or partition.piece_stages[source] == giver:
                low, high = sorted((source + 1, target + 1))
                moved = self._moved[-1 if source < target else 1]
                cuts = (*starts[:low], *(moved[start] for start in starts[low:high]), *starts[high:])
                found[partition._replace(starts=cuts, recomputed=frozenset())] = high - low
        ranked = sorted(found, key=lambda each: (self.unevenness(each), found[each]))
        return (each for each in ranked if self._chain.allows(each.starts, each.piece_stages))

    def levelled(self, partition: Partition) -> Partition:
        """Moves work between pieces until the stages' totals get no more even."""
        for _ in partition.starts:
            best = next(self.around(partition), partition)
            if self.unevenness(best) >= self.unevenness(partition):
                break
            partition = best
        return partition
