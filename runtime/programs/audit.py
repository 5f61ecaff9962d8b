"""Checks that nothing in a step changed what the rehearsals before it had read."""

from collections.abc import Sequence
from typing import Any

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.feedback import IN_THE_LOOP
from stagecut.compiler.lowering.outcome import Outcome
from stagecut.compiler.python_state.contents import Cache
from stagecut.compiler.python_state.ledger import Change, differences
from stagecut.compiler.python_state.walk import UNSEEN_NAMES
from stagecut.runtime.batches import Microbatch
from stagecut.runtime.programs.checks import Check


class Audit:
    """Any change that the glue can see has it rehearsed with and without that change."""

    def __init__(
        self, check: Check, outcome: Outcome, microbatch: Microbatch, later: Sequence[Outcome]
    ) -> None:
        """`outcome` is that of a rehearsal of the step that is about to run, and `later` those after it."""
        self._own = [
            change for each in (outcome, *later)[::-1] for change in each.changes if change.holder.can_redo
        ]
        self._check, self._outcome, self._microbatch = check, outcome, microbatch
        self._before = outcome.journal.snapshot()

    def verify(self) -> None:
        lasting = list(filter(self._may_matter, differences(self._before)))
        self._verify(lasting)
        # A change that lasts is most often the one that was seen in passing, too.
        places = {each.place for each in lasting}
        for change in self._check.parties.passing.changes(self._outcome.journal.holders(), others=True):
            is_tried = change.place in places and change.holder.has(change.new, change.key)
            if not is_tried and self._may_matter(change):
                self._verify([change])

    def _verify(self, changes: list[Change]) -> None:
        if not changes:
            return
        without = self._asked(changes, [])
        # The glue may also compare the state before a call with that after it.
        made = [self._asked(changes, changes, each) for each in (True, False)]
        if any(_differ(without, each) for each in made):
            # What follows from the clock, or the like, says nothing.
            pairs = zip(without, self._asked(changes, []), strict=False)
            without = [one if one == other else None for one, other in pairs]
        if not any(_differ(without, each) for each in made):
            return
        cause = next((each for each in changes if _differ(without, self._asked(changes, [each]))), changes[0])
        names = cause.names & self._check.glue_names or cause.names
        where = next(
            line.call.where(names) for line in self._check.glue if (names | UNSEEN_NAMES) & line.call.names
        )
        raise StagecutError(
            f"A block, a hook or loss= changed {min(names)} during the step, but the code between blocks had "
            f"already read it ({where}), so the step's gradients are dropped. {IN_THE_LOOP}"
        )

    def _may_matter(self, change: Change) -> bool:
        return (
            change.holder.can_redo
            and not (change.names | UNSEEN_NAMES).isdisjoint(self._check.glue_names)
            and bool(change.names)
            and change.place not in self._outcome.borrowed
            and not self._outcome.journal.is_buffer(change)
            # Otherwise it is another thread's work.
            and self._check.parties.can_reach(change)
        )

    def _asked(self, changes: list[Change], made: list[Change], from_the_start: bool = True) -> list[Any]:
        """From the state in which the microbatch began."""
        undone = [each for each in (*changes, *self._own) if not isinstance(each.holder, Cache)]
        now = [Change(each.holder, each.key, each.old, each.holder.read()) for each in undone]
        try:
            for change in undone:
                change.undo()
            return self._check.retry(self._microbatch, changes, made, from_the_start)
        finally:
            for change in now:
                change.redo()


def _differ(ours: list[Any], theirs: list[Any]) -> bool:
    """A rehearsal may end early in a block, and then says nothing of the rest."""
    return any(one not in (other, None) for one, other in zip(ours, theirs, strict=False))
