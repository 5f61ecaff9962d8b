"""Objects that the forward pass makes, hands to a call, and then changes.

A graph would hold the object itself, so that each call saw only its last state.
"""

import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stagecut.compiler.errors import Reason
from stagecut.compiler.lowering.arguments import is_array, leaves
from stagecut.compiler.lowering.kept_containers import GIVE_OWN
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.private.dispatch import no_torch_dispatch
from stagecut.compiler.python_state.fingerprints import fingerprint, may_change
from stagecut.compiler.python_state.journal import Journal


@dataclass
class LocalObjects:
    journal: Journal
    _handed: list[tuple[Line, Any, list[Any]]] = field(default_factory=list)

    def note(self, line: Line, value: Any, in_lowering: bool = False) -> None:
        """The line is given this value. A tensor counts as the array whose memory it shares."""
        if isinstance(value, torch.Tensor):
            if value.dtype == torch.bfloat16:
                return
            with no_torch_dispatch():
                value = value.detach().numpy()
        # Autograd may save a lasting array too.
        is_saved = in_lowering and line.kind == "torch" and isinstance(value, np.ndarray)
        if is_saved or (may_change(value) and not self.journal.knows(value)):
            self._handed.append((line, value, self._fingerprint(line, value)))

    def _fingerprint(self, line: Line, value: Any) -> list[Any]:
        """A module that runs itself gets the object, with whichever tensors that has by then."""
        by_tensors = line.kind == "module"
        return fingerprint(value, lambda each: each is not value and self.journal.knows(each), by_tensors)

    def note_arguments(self, line: Line, layout: Any) -> None:
        outside = (role.outside for role in line.inputs if is_array(role.outside))
        for value in (*leaves(layout), *outside):
            self.note(line, value, in_lowering=True)

    def has(self, value: Any) -> bool:
        return any(each is value for _, each, _ in self._handed)

    def old_ones(self, values: Iterable[Any]) -> dict[int, Any]:
        """The objects that are older than this run, among these or next behind them, by id."""
        found = {}

        def is_old(value: Any) -> bool:
            if self.journal.knows(value):
                found[id(value)] = value
            return id(value) in found

        for value in values:
            fingerprint(value, is_old)
        return found

    @property
    def is_empty(self) -> bool:
        return not self._handed

    def changed(self) -> list[tuple[Line, Any]]:
        return [(line, value) for line, value, old in self._handed if self._fingerprint(line, value) != old]

    def learn(self, script: Script) -> None:
        """A module that is given one runs as a graph, which has only what it read. An array is copied."""
        lessons = script.lessons
        for line, value in self.changed():
            if is_array(value):
                vary_arrays(script)
            if line.kind == "module":
                lessons.rehearsed.add(line.target)
            elif not is_array(value) or _may_save_memory(line):
                what = (
                    "function's variable" if isinstance(value, types.FunctionType) else type(value).__name__
                )
                cause = f"it changes a {what} after handing it to {line.site[2]} ({line.site[1]})"
                lessons.whole.setdefault(line.site[0], Reason.of(cause, GIVE_OWN))


def _may_save_memory(line: Line) -> bool:
    """Whether the backward pass may read an array itself, and so see what it holds by then."""
    is_sum = line.site[2].strip("_") in ("add", "radd", "iadd", "sub", "rsub", "isub")
    return line.kind == "torch" and not is_sum and not all(role.pure for role in line.results)


def vary_arrays(script: Script) -> None:
    """Each microbatch gets a copy of every array, as it was at the call."""
    script.writes_arrays, varying = True, script.lessons.varying
    for line in script.lines:
        values = [*leaves(line.arguments), *(role.outside for role in line.inputs)]
        if not varying[line.site] and any(map(is_array, values)):
            varying[line.site] += 1
