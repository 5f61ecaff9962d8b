"""Containers that a call keeps beyond its end: in a hook, a `ctx`, a checkpoint or an attribute.

A graph hands each call a copy, and its caller a copy of the result, so no later change reaches both.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from stagecut.compiler.errors import Reason
from stagecut.compiler.lowering.containers import behind, containers_in
from stagecut.compiler.lowering.script import Lessons, Line, Unchanged
from stagecut.compiler.python_state.fingerprints import fingerprint
from stagecut.compiler.python_state.journal import Journal

GIVE_OWN = "Give each call an object of its own."


class _Keeping(NamedTuple):
    line: Line
    ids: set[int]
    #: Whether not even a rehearsal could hand over the later contents.
    is_fixed: bool


class KeptContainers:
    """Of one recording or rehearsal."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._keepings: list[_Keeping] = []
        self._watched: list[tuple[Line, Unchanged, Any, list[Any]]] = []
        #: Those that their keeper may go on changing. The journal tells who else does.
        self._lasting: list[tuple[Line, Unchanged, Any]] = []

    def note(self, line: Line, values: Iterable[Any], is_fixed: bool = False) -> set[int]:
        """The call in progress keeps these. Returns the ids of all that they lead to."""
        self._keepings.append(
            kept := _Keeping(line, set(map(id, behind(values, self._journal.knows))), is_fixed)
        )
        return kept.ids

    def kept_before(self, line: Line, containers: Iterable[Any]) -> bool:
        ids = set(map(id, containers))
        return any(each.line.index < line.index and not each.ids.isdisjoint(ids) for each in self._keepings)

    def kept_in(self, line: Line, container: Any) -> list[bool]:
        """`is_fixed` for each way in which a call that has just ended keeps it."""
        inside = (each for each in self._keepings if each.line.index >= line.index)
        return [each.is_fixed for each in inside if id(container) in each.ids]

    def note_arguments(self, line: Line, containers: list[Any]) -> None:
        """Of a call that has just ended. The journal follows the lasting ones that a module is handed."""
        for place, each in enumerate(containers if self._keepings else ()):
            is_followed = line.kind == "module" and self._journal.knows(each)
            if not (isinstance(each, tuple) or is_followed) and (ways := self.kept_in(line, each)):
                self.require(line, Unchanged(place, False, any(ways)), each)

    def require(self, line: Line, unchanged: Unchanged, container: Any) -> None:
        line.call.unchanged.append(unchanged)
        self._watch(line, unchanged, container)

    def follow(self, line: Line, value: Any, in_result: bool) -> None:
        """In a rehearsal. `value` is the result, or a tuple of the arguments."""
        wanted = [each for each in line.call.unchanged if each.in_result == in_result]
        containers = containers_in(value) if wanted else []
        for each in wanted:
            if each.place < len(containers) and (each.is_fixed or line.call.runs_itself):
                self._watch(line, each, containers[each.place])

    def _watch(self, line: Line, unchanged: Unchanged, container: Any) -> None:
        if unchanged.in_result and self._journal.knows(container):
            self._lasting.append((line, unchanged, container))
        else:
            self._watched.append((line, unchanged, container, self._fingerprint(container)))

    def _fingerprint(self, value: Any) -> list[Any]:
        return fingerprint(
            value, lambda each: each is not value and self._journal.knows(each), by_tensors=True
        )

    def take_changed(self) -> list[tuple[Line, Unchanged, Any]]:
        """It lets go of the other containers, and so of their tensors."""
        watched, self._watched = self._watched, []
        return [(line, each, value) for line, each, value, old in watched if self._fingerprint(value) != old]

    def learn(self, lessons: Lessons) -> None:
        edited = [each for each in self._lasting if _is_changed_around(each[0], each[2])]
        for line, unchanged, value in (*self.take_changed(), *edited):
            if unchanged.is_fixed:
                lessons.whole.setdefault(line.site[0], Reason.of(change_in_words(line, value), GIVE_OWN))
            else:
                lessons.rehearsed.add(line.target)


def change_in_words(line: Line, container: Any) -> str:
    return f"it changes a {type(container).__name__} that {line.site[2]} has kept ({line.site[1]})"


def _is_changed_around(line: Line, container: Any) -> bool:
    callers = line.parent.outward() if line.parent else ()
    return any(change.holder.value is container for each in callers for change in each.call.changes)
