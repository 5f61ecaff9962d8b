"""What one rehearsal found."""

from dataclasses import dataclass, field
from typing import Any

import torch

from stagecut.compiler.lowering.script import Line, Site
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.output import HeldOutput


@dataclass
class Outcome:
    journal: Journal
    output: HeldOutput = field(default_factory=HeldOutput)
    #: What was different, if the graph is not right for this run.
    problem: str | None = None
    #: The call in which that was, unless new inputs of the graph can mend it.
    where: Line | None = None
    varying: set[Site] = field(default_factory=set)
    kept: set[Site] = field(default_factory=set)
    #: This run's value of each `Given`, and the buffers and tensor attributes that it read.
    given: dict[Any, Any] = field(default_factory=dict)
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    #: What the Python changed for good.
    changes: list[Change] = field(default_factory=list)
    #: All its changes in order, also those that it took back, and how many came before each call.
    edits: list[Change] = field(default_factory=list)
    times: dict[Line, int] = field(default_factory=dict)
    #: The places that calls have changed which will run by themselves.
    borrowed: set[Any] = field(default_factory=set)
    #: The places whose edits must not be taken back during the step.
    spared: set[Any] = field(default_factory=set)
    #: It put values that a rehearsal can compute into a cache, so it must run again with `computes`.
    caches: bool = False
    #: It holds stand-ins, which the graph must fill.
    hands_over: bool = False
    #: It gives the graph hooks or objects of its own, which a backward pass may change.
    lends: bool = False

    @property
    def has_effects(self) -> bool:
        """Whether the next microbatch's Python may do something else, or must run for its own sake."""
        return bool(self.changes or self.output.held or self.journal.overlooked)

    def note(self, problem: str, where: Line | None = None) -> None:
        self.problem, self.where = self.problem or problem, self.where or where
