"""What a module does to the containers and objects that it is handed.

One that runs itself gets a copy of each container in each place. If it could tell, it must run as a graph.
"""

import operator
import types
from collections import Counter
from typing import Any

from torch import nn

from stagecut.compiler.lowering.argument_edits import ArgumentEdits, places_in
from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.backward_writes import changed_argument
from stagecut.compiler.lowering.containers import containers_in, has_one_twice, mutable
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.scribe import Scribe
from stagecut.compiler.lowering.script import Line, Unchanged
from stagecut.compiler.python_state.holders import identical
from stagecut.compiler.python_state.names import asks_identity
from stagecut.compiler.python_state.parts import attributes_of
from stagecut.compiler.structure import flatten, layout_key


class Handed:
    """Made before the call, and asked after it. It keeps the arguments alive."""

    def __init__(self, scribe: Scribe, line: Line, arguments: Any, layout: Any) -> None:
        self._scribe, self._line, self._arguments, self._layout = scribe, line, arguments, layout
        self._objects = [(each, attributes_of(each)) for each in leaves(layout) if self._is_plain(each)]
        self.has_users_caller = bool(line.parent and any(each.call.names for each in line.parent.outward()))
        self._values = [*arguments[0], *arguments[1].values()]
        is_followed = self.has_users_caller or not line.target
        self._containers = containers_in(tuple(self._values)) if is_followed else []
        self._places = places_in(arguments) if mutable(self._containers) else None

    def _is_plain(self, value: Any) -> bool:
        kind = type(value)
        is_users = kind is types.SimpleNamespace or self._scribe.script.authors.is_own(kind.__module__)
        return is_users and hasattr(value, "__dict__") and not isinstance(value, nn.Module)

    def is_in(self, result: Any) -> bool:
        """Whether the call hands one of them back."""
        handed = {*map(id, mutable(self._containers)), *map(id, leaves(self._layout))}
        return self.has_users_caller and any(id(each) in handed for each in containers_in(result))

    def note_use(self, frame: Frame) -> bool:
        """Says whether the call must run as a graph."""
        scribe, line = self._scribe, self._line
        inside = list(scribe.script.calls_in([line])) if line.parent and line.call.all_names else []
        code = [code for each in inside for code in each.call.in_backward]
        is_lent = bool(changed_argument(self._values, code, {}, scribe.journal, scribe.script))
        is_edited = self._note_edits(frame)
        is_told_apart = bool(line.call.all_names) and self._tells_copies_apart(frame)
        frame.reusable &= not (is_lent or is_told_apart)
        is_stored = self._stores_one(inside) or self._edits_lasting_one(inside)
        scribe.containers.note_arguments(line, self._containers if line.parent else [])
        is_shared = line.call.changes_arguments and scribe.containers.kept_before(
            line, mutable(self._containers)
        )
        return is_edited or is_lent or is_told_apart or is_stored or is_shared

    def _note_edits(self, frame: Frame) -> bool:
        """A graph would never show its caller a new object that it edits, or a Python value that it sets."""
        call, knows, (tensors, now) = self._line.call, self._scribe.journal.knows, flatten(self._arguments)
        is_changed = layout_key(now) != layout_key(self._layout)
        if mutable(self._containers) and call.all_names:
            is_changed |= any(map(operator.is_not, tensors, frame.inputs))
        is_edited = any(
            not (knows(each) or identical(old, attributes_of(each))) for each, old in self._objects
        )
        call.changes_arguments = is_changed or is_edited
        if not (call.changes_arguments and call.all_names and self._places):
            return is_edited
        call.edits = edits = ArgumentEdits.of(self._places, self._arguments)
        # A rehearsal can go into a leaf that needs no values, and so see what it sets.
        is_followed = frame.opaque and not frame.guesses
        return is_edited or (not is_followed and any(each is not None for each in edits.values.values()))

    def _tells_copies_apart(self, frame: Frame) -> bool:
        containers, scribe = self._containers, self._scribe
        if has_one_twice(mutable(containers)) and (self._line.call.changes_arguments or not frame.opaque):
            return True
        is_lasting = not frame.opaque and any(map(scribe.journal.knows, containers))
        if not (has_one_twice(containers) or is_lasting):
            return False
        calls = scribe.script.calls_in([self._line])
        return any(asks_identity(code) for each in calls for code in each.call.functions)

    def _stores_one(self, inside: list[Line]) -> bool:
        """A lasting one. No edit between steps would reach a copy of it."""
        journal, changes = self._scribe.journal, (each for line in inside for each in line.call.changes)
        gained = [part for each in changes for part in each.holder.gained(each.old, each.new, each.key)]
        stored = self._scribe.containers.note(self._line, gained) if gained else set()
        return any(id(each) in stored and journal.knows(each) for each in mutable(self._containers))

    def _edits_lasting_one(self, inside: list[Line]) -> bool:
        own = set(map(id, self._containers))
        return any(id(each.holder.value) in own for line in inside for each in line.call.changes)

    def shared_in(self, result: Any, frame: Frame) -> list[Unchanged]:
        """The containers that the call keeps or returns twice. Its caller's edit may go to a copy."""
        line, kept, knows = self._line, self._scribe.containers, self._scribe.journal.knows
        containers = containers_in(result) if self.has_users_caller and line.call.all_names else []
        counts, given, found = Counter(map(id, containers)), set(map(id, self._containers)), []
        for place, each in enumerate(containers):
            if not (isinstance(each, tuple) or id(each) in given):
                ways = kept.kept_in(line, each)
                if ways or knows(each) or counts[id(each)] > 1:
                    found.append(Unchanged(place, True, bool(frame.opaque) or any(ways)))
        return found
