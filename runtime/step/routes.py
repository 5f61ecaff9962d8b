"""Replicas that run different parts of a model must still gather and sum its weights in one order."""

import difflib
import operator
from collections.abc import Sequence

from stagecut.compiler.model.placement import Unit
from stagecut.compiler.partition.placing import joined_units
from stagecut.runtime.job.agreement import combine
from stagecut.runtime.job.mesh import Mesh

#: The units that a forward pass calls, in order, and as often as it calls them.
Route = tuple[Unit, ...]
_MAX_KEPT = 64


class Routes:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._merged: dict[frozenset[int], Route] = {}

    def common(self, own: dict[int, Route], digests: frozenset[int]) -> Route:
        """Collective. `own` has this rank's routes by digest, and `digests` are those of all ranks."""
        if digests not in self._merged:
            if len(self._merged) == _MAX_KEPT:
                del self._merged[next(iter(self._merged))]
            everyones = combine(own, operator.or_, self._mesh.host_group)
            self._merged[digests] = merged([everyones[each] for each in sorted(everyones)])
        return self._merged[digests]


def merged(routes: Sequence[Route]) -> Route:
    """A short route that has each of these in it, with gaps."""
    units = joined_units(unit for route in routes for unit in route)
    names: list[str] = []
    for route in routes:
        names = _interleaved(names, [unit.name for unit in route])
    return tuple(units[name] for name in names)


def _interleaved(first: list[str], second: list[str]) -> list[str]:
    names = []
    for tag, start, end, low, high in difflib.SequenceMatcher(None, first, second, False).get_opcodes():
        names += first[start:end] if tag == "equal" else first[start:end] + second[low:high]
    return names
