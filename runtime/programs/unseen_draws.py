"""Checks the draws that no recording shows: those of a backward pass, or of a branch that was not taken."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.python_state.contents import Draws
from stagecut.compiler.schedules import Action, Kind
from stagecut.runtime.programs.party import EARLY, Party, are_apart


class UnseenDraws:
    """Of one program."""

    def __init__(
        self, script: Script, unseen: Mapping[Party, Reach], foreseen: Mapping[str, int], glue: Iterable[Line]
    ) -> None:
        """`foreseen` has the piece that changes each state of the graph."""
        self._unseen = unseen
        #: The generators that each party can reach.
        self.holders = {
            party: found
            for party, reach in unseen.items()
            if (found := [each for each in reach.holders().values() if isinstance(each, Draws)])
        }
        self._users: dict[int, set[Party]] = defaultdict(set)
        for party, holders in self.holders.items():
            for holder in holders:
                self._users[id(holder.value)].add(party)
        for name in script.generators.keys() & foreseen:
            self._users[id(script.generators[name])].add(Party(foreseen[name]))
        for change in (each for line in glue for each in line.call.changes):
            self._users[id(change.holder.value)].add(EARLY)

    def refuse_shared(self, party: Party, holder: Draws, in_turns: Callable[[int], bool]) -> None:
        """The party has drawn from this generator."""
        if are_apart(self._users[id(holder.value)] | {party}, in_turns):
            where = party in self._unseen and self._unseen[party].where(holder.names)
            name = min(holder.names - {""}, default="a generator") + (f" ({where})" if where else "")
            raise StagecutError(
                f"Code that lowering did not see run drew from {name}, and so does code of another stage or "
                "pass, so the step's gradients are dropped. Give each place a generator of its own."
            )


class DrawWatch:
    """Of one step."""

    def __init__(self, programs: Iterable[UnseenDraws]) -> None:
        self._programs = list(programs)
        self._holders: dict[Party, dict[int, Draws]] = defaultdict(dict)
        for party, holders in (each for program in self._programs for each in program.holders.items()):
            self._holders[party] |= {id(each.value): each for each in holders}
        self._drawn: list[tuple[Party, Draws]] = []

    @property
    def is_idle(self) -> bool:
        return not (self._holders or self._drawn)

    @contextlib.contextmanager
    def around(self, action: Action) -> Iterator[None]:
        party = Party(action.piece, action.kind is not Kind.FORWARD)
        before: dict[int, Any] = {key: each.read() for key, each in self._holders[party].items()}
        yield
        for key, state in before.items():
            if not self._holders[party][key].has(state, None):
                self._drawn.append((party, self._holders[party].pop(key)))

    def verify(self, in_turns: Callable[[int], bool]) -> None:
        for party, holder in self._drawn:
            for program in self._programs:
                program.refuse_shared(party, holder, in_turns)
