"""Replicas that run different parts of a model must still gather and sum its weights in one order."""

import difflib
import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence

from stagecut.compiler.model.placement import Placement, Unit
from stagecut.compiler.partition.placing import joined_units
from stagecut.runtime.job.agreement import combine
from stagecut.runtime.job.mesh import Mesh

#: The units that a forward pass calls, in order, and as often as it calls them.
Route = tuple[Unit, ...]
_MAX_KEPT = 64


class Routes:
    def __init__(self, mesh: Mesh, placement: Placement) -> None:
        self._mesh = mesh
        self._experts = {name for name, layout in placement.layouts.items() if layout.is_expert}
        self._merged: dict[frozenset[int], Route] = {}

    def common(self, own: dict[int, Route], digests: frozenset[int]) -> Route:
        """Collective. `own` has this rank's routes by digest, and `digests` are those of all ranks."""
        if digests not in self._merged:
            if len(self._merged) == _MAX_KEPT:
                del self._merged[next(iter(self._merged))]
            everyones = combine(own, operator.or_, self._mesh.host_group)
            self._merged[digests] = merged([everyones[each] for each in sorted(everyones)], self._experts)
        return self._merged[digests]


def merged(routes: Sequence[Route], experts: Collection[str] = ()) -> Route:
    """A short route that has each of these in it, with gaps.

    Replicas meet at each unit that reads one of the `experts`' weights: none may gather past it first.
    """
    units = joined_units(unit for route in routes for unit in route)
    meetings = {name for name, unit in units.items() if any(each in experts for each in unit.parameters)}
    names: list[str] = []
    for legs in itertools.zip_longest(*(_legs(route, meetings) for route in routes), fillvalue=[]):
        names += functools.reduce(_interleaved, legs)
    return tuple(units[name] for name in names)


def _legs(route: Route, meetings: Collection[str]) -> Iterator[list[str]]:
    """In turn: the units up to a meeting, and that meeting."""
    leg: list[str] = []
    for unit in route:
        if unit.name in meetings:
            yield from (leg, [unit.name])
            leg = []
        else:
            leg.append(unit.name)
    yield leg


def _interleaved(first: list[str], second: list[str]) -> list[str]:
    names = []
    for tag, start, end, low, high in difflib.SequenceMatcher(None, first, second, False).get_opcodes():
        names += first[start:end] if tag == "equal" else first[start:end] + second[low:high]
    return names
