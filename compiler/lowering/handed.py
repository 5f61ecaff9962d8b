"""What a module does to the containers and objects that it is handed.

One that runs itself gets a copy of each container in each place. If it could tell, it must run as a graph.
"""

import operator
import types
from typing import Any

from torch import nn

from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.backward_writes import changed_argument
from stagecut.compiler.lowering.calls import holds_numbers
from stagecut.compiler.lowering.containers import behind, containers_in, has_one_twice, mutable
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.scribe import Scribe
from stagecut.compiler.lowering.script import Line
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
        is_stored = self._stores_one(inside)
        scribe.local_objects.note_copies(line, self._containers if line.parent else [])
        return is_edited or is_lent or is_told_apart or is_stored

    def _note_edits(self, frame: Frame) -> bool:
        """The graph would never show its caller a new object that it edits, or numbers that it adds."""
        call, knows, (tensors, now) = self._line.call, self._scribe.journal.knows, flatten(self._arguments)
        is_changed = layout_key(now) != layout_key(self._layout)
        if mutable(self._containers) and call.all_names:
            is_changed |= any(map(operator.is_not, tensors, frame.inputs))
        is_edited = any(
            not (knows(each) or identical(old, attributes_of(each))) for each, old in self._objects
        )
        call.changes_arguments = is_changed or is_edited
        is_guessed = is_changed and frame.guesses > 0 and bool(call.names)
        return is_edited or (is_guessed and holds_numbers(now) > holds_numbers(self._layout))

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
        journal, containers = self._scribe.journal, mutable(self._containers)
        changes = (each for line in inside for each in line.call.changes) if containers else ()
        gained = [part for each in changes for part in each.holder.gained(each.old, each.new, each.key)]
        if not gained:
            return False
        self._scribe.local_objects.note_kept(self._line, gained)
        lasting = {id(each) for each in containers if journal.knows(each)}
        return not lasting.isdisjoint(map(id, behind(gained, journal.knows)))


def note_returned_state(scribe: Scribe, line: Line, result: Any, copy: Any) -> None:
    """The caller gets a copy of each container, so an edit would not reach one that the callee keeps."""
    for own, copied in zip(containers_in(result), containers_in(copy), strict=False):
        if scribe.journal.knows(own) and not isinstance(own, tuple):
            scribe.local_objects.require_unchanged(line, copied, is_fixed=True)
