"""Which calls of a recording may read a piece of Python state."""

import functools

from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import owners_of


class Readers:
    def __init__(self, script: Script, journal: Journal) -> None:
        self.journal = journal
        #: Of a call's own code, and of the code that it leaves for the backward pass.
        self.reach = functools.cache(lambda line: Reach.of(line, script))
        self.left_by = functools.cache(lambda line: Reach.of_backward(line.call.in_backward, script))

    def may_read(self, line: Line, change: Change) -> bool:
        """A call that writes to another module's attribute or container of that name means its own.

        It may mean both if it gets at that name in two ways.
        """
        if not line.call.names:
            return False
        places = {each.holder for each in line.call.changes if each.names & change.names}
        if change.holder in places:
            return True
        is_below = id(change.holder.value) in self.journal.owners or change.key is None
        return not (places and is_below and _count_ways(line, change) < 2) and self.reach(line).sees(change)

    def reads_in_backward(self, line: Line, change: Change) -> bool:
        if change.is_log or not line.call.in_backward:
            return False
        return self.left_by(line).sees(change) and self.left_by(line).depends_on(change.names)


def _count_ways(line: Line, change: Change) -> int:
    """By which the call's functions get at that name. One that evidently leads to another object is none."""
    count = 0
    for code in line.call.functions:
        count += any(type(each) is str and each in change.names for each in code.co_consts)
        for way in owners_of(code, change.names):
            owner = line.call.callee if len(way) > 1 and way[:1] == code.co_varnames[:1] else None
            for name in way[1:]:
                owner = getattr(owner, "__dict__", {}).get(name)
            table = getattr(owner, "__dict__", {})
            count += table is change.holder.value or change.key not in table
    return count
