"""Finds the lasting tensors that are one memory in this step, though a program has them under two names.

A program names a tensor by where it was at lowering. Since then the code may have picked another from a list,
swapped two attributes, or been given a view.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.outcome import Outcome
from stagecut.runtime.programs.state_uses import StateUses, moved


class _Use(NamedTuple):
    program: StateUses
    name: str


class Aliases:
    def __init__(self, microbatches: Iterable[tuple[StateUses, Outcome]]) -> None:
        distinct = {id(outcome): (program, outcome) for program, outcome in microbatches}.values()
        by_memory: dict[int, set[_Use]] = defaultdict(set)
        if any(program.overwritten for program, _ in distinct):
            for program, outcome in distinct:
                for name, memory in program.memories(outcome):
                    by_memory[memory].add(_Use(program, name))
        #: The uses of each memory that is written to and has several names.
        self._groups = [
            uses
            for uses in by_memory.values()
            if len(uses) > 1 and any(each.name in each.program.overwritten for each in uses)
        ]
        uses = (each for group in self._groups for each in group)
        #: The names under which a program only reads such a memory.
        self.taken_for_constant = {name for each, name in uses if name not in each.written | each.weights}

    def refuse_views_of_weights(self) -> None:
        """Only the weight's own rank can tell, so the ranks would not lower the model again alike."""
        constants = self.taken_for_constant
        for group in (each for each in self._groups if any(use.name in constants for use in each)):
            for program, name in (each for each in group if each.name in each.program.weights):
                raise StagecutError(
                    f"The model writes to {name} ({min(program.places_of(name).values(), default='')}), and "
                    "reads a view of it that it took earlier. Take the view in `forward`."
                )

    def require_one_place(self) -> None:
        for group in self._groups:
            users = [program.places_of(name) for program, name in group]
            places = {piece: source for each in users for piece, source in each.items()}
            if len(places) > max(map(len, users)):
                raise moved(
                    min(name for _, name in group), "Under several names, the step uses", places.values()
                )
