"""A rehearsal that only notes what the glue asks for, to learn whether that depends on some state."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.rehearsal import Rehearsal
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.model.objective import Objective
from stagecut.compiler.python_state.contents import Draws
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.timeline import edits_in
from stagecut.compiler.structure import flatten, tensors_in

_VALUES = (int, float, str, np.generic, enum.Enum)


class Retrial(Rehearsal):
    """It makes `changes`, which are among the `audited` ones.

    `from_the_start`, they hold throughout. Otherwise they come at the calls that name them.
    """

    def __init__(
        self,
        script: Script,
        computes: bool,
        audited: Sequence[Change],
        changes: Sequence[Change],
        from_the_start: bool,
    ) -> None:
        super().__init__(script, True, computes)
        self._audited, self._changes, self._from_the_start = audited, changes, from_the_start
        self._asked: list[list[Any]] = []

    def arguments(self, objective: Objective, microbatch: Any) -> list[list[Any]]:
        """Those of each call of the glue, until the code takes another way. Only the `changes` may stay."""
        if self._from_the_start:
            self._make_changes()
        outcome = self.run(objective, microbatch)
        outcome.journal.undo()
        if outcome.problem and not outcome.where:
            self._asked.append(["it has begun to store something, or gives other numbers"])
        return self._asked + [[self._next]] * bool(outcome.where and not self._borrowing)

    def _match(self, line: Line, arguments: Any) -> None:
        if not self._borrowing:
            tensors, layout = flatten(arguments)
            self._asked.append([line.index, *leaves(layout), *(each for each in tensors if not each.is_meta)])
        super()._match(line, arguments)

    def _begin(self, line: Line, arguments: Any) -> bool:
        goes_in = super()._begin(line, arguments)
        is_named = any(each.names & line.call.all_names for each in self._changes)
        if line.call.runs_itself and (self._from_the_start or is_named):
            self._make_changes()
        return goes_in

    def _note_new_structure(self, changes: list[Change]) -> None:
        """It has made those of the leaves itself."""
        made = {each.place for each in self._changes}
        super()._note_new_structure([each for each in changes if each.place not in made])

    def _make_changes(self) -> None:
        for change in self._changes:
            change.redo()

    def _settle(self, batch: Any) -> None:
        """Nothing of this run is kept, but what the glue has stored counts."""
        others = {each.place for each in (*self._changes, *self._borrowed)}
        stored = [each for each in self._journal.changes() if each.place not in others]
        stored = [each for each in stored if not any(_is_beside(each, other) for other in self._audited)]
        gained = [each.holder.gained(each.old, each.new, each.key) for each in stored]
        gained += [[repr(each.new)] for each in stored if isinstance(each.holder, Draws)]
        places = {id(each): place for place, each in enumerate(self._stand_ins.tensors.values())}
        gained.append([places.get(id(each)) for each in tensors_in(gained)])
        self._asked.append([each for each in leaves(flatten(gained)[1]) if isinstance(each, _VALUES)])


def _is_beside(one: Change, other: Change) -> bool:
    """Whether both add to one list, or set other keys of one dict."""
    if one.place != other.place:
        return False
    ours, theirs = ({each.key for each in edits_in([change])} for change in (one, other))
    return (one.is_log and other.is_log) or ours.isdisjoint(theirs)
