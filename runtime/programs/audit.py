"""Checks, after a step, that nothing in it changed what the rehearsals before it had read."""

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.feedback import IN_THE_LOOP
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import differences
from stagecut.runtime.batches import Microbatch
from stagecut.runtime.programs.checks import Check


class Audit:
    def __init__(self, check: Check, journal: Journal, microbatch: Microbatch) -> None:
        """`journal` is that of a rehearsal of the step that is about to run."""
        self._check, self._microbatch, self._before = check, microbatch, journal.snapshot()

    def verify(self) -> None:
        suspects = self._check.script.fed_back
        changes = [each for each in differences(self._before) if each.names & suspects.keys()]
        changes = [each for each in changes if each.holder.can_redo]
        if not changes:
            return
        with_them = self._check.answer(self._microbatch)
        try:
            for change in changes:
                change.undo()
            without = self._check.answer(self._microbatch)
        finally:
            for change in changes:
                change.redo()
        if with_them != without:
            name = min(changes[0].names & suspects.keys())
            raise StagecutError(
                f"A block, a hook or loss= changed {name} during the step, but the code between blocks had "
                f"already read it ({suspects[name]}), so this step's results are not the model's. "
                + IN_THE_LOOP
            )
