"""Finds writes inside containers that are too large to copy on every step."""

from typing import Any

import numpy as np

from stagecut.compiler.python_state import contents, holders
from stagecut.compiler.python_state.authors import Authors
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import differences
from stagecut.compiler.python_state.output import HeldOutput
from stagecut.compiler.python_state.parts import parts

_LARGEST_COPY = 1 << 30


class ThoroughJournal(Journal):
    """Lowering's journal. It copies a large container once, and compares it only in `undo`."""

    def __init__(self, authors: Authors, rewritten: dict[int, Any], output: HeldOutput) -> None:
        """It adds to `rewritten` those that have changed, so that later journals watch them in full."""
        super().__init__(authors, rewritten, output)
        self._found = rewritten
        #: By a container's id, the states of all that was reached through it alone.
        self._inside: dict[int, dict[holders.Holder, Any]] = {}
        self._locked: list[np.ndarray] = []

    def _named_overlooked(self, value: Any, name: str) -> None:
        if id(value) in self._inside or not contents.is_large(value):
            return
        states = self._inside[id(value)] = {}
        if isinstance(value, np.ndarray) and value.nbytes > _LARGEST_COPY:
            # A write then fails, with the user's line.
            value.flags.writeable = False
            self._locked.append(value)
            return
        known = set(self._first)
        self._follow([(each, name) for each in parts(value, in_full=True)])
        for each in self._first.keys() - known:
            states[each] = self._first.pop(each)
            del self._last[each]
        if holder := contents.holder_of(value, in_full=True):
            states[holder] = holder.read()

    def undo(self) -> None:
        super().undo()
        while self._locked:
            self._locked.pop().flags.writeable = True
        for key, states in self._inside.items():
            for change in differences(states):
                change.undo()
                self._found[key] = self.overlooked[key]
