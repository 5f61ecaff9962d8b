"""Checks the count of targets where no rehearsal reaches the cross-entropy, as in a leaf."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.lowering.targets import Targets, divisor, loss_arguments
from stagecut.runtime.batches import Microbatch


def leaf_that_hides(targets: Targets, script: Script) -> Line | None:
    """The call of the user's that makes the labels only when it runs, after the microbatches are weighted."""
    around = [line for line in targets.line.outward() if line.call]
    leaf = next((line for line in reversed(around) if line.call.runs_itself), None)
    if not (leaf and leaf.call.all_names):
        return None
    before = script.lines[leaf.index : targets.line.index]
    is_reached = all(line.call.entered for line in around) and not any(each.guessed for each in before)
    return None if is_reached else leaf


class TargetSettings:
    """Notices when a number that the count was made from changes. `Recount` finds all other causes."""

    def __init__(self, targets: Targets, script: Script) -> None:
        self._numbers = targets.numbers()
        around = [line for line in targets.line.outward() if line.call]
        callees = [
            script.modules[each.path] if each.kind == "module" else each.call.callee for each in around
        ]
        self._journal = script.journal(*callees, deep=True)

    def problem(self) -> str | None:
        """Why the model must be lowered again."""
        for change in self._journal.changes():
            old, new = change.old, change.new
            if isinstance(old, dict):
                old, new = old.get(change.key), new.get(change.key)
            for one, other in zip(old, new, strict=False) if type(old) is type(new) is list else [(old, new)]:
                if type(one) is type(other) in (int, float) and one in self._numbers and one != other:
                    return f"{min(change.names, default='a number')} changed, which decides the targets"
        return None


class Recount(TorchFunctionMode):
    """Goes around the leaf for one microbatch, and notes what the cross-entropy really divides by."""

    def __init__(self, targets: Targets, microbatch: Microbatch) -> None:
        super().__init__()
        self.line, self._microbatch = targets.line, microbatch
        self._counts: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is self.line.target:
            given = loss_arguments(func, args, kwargs or {})
            labels, known = given["target"], {(each.shape, each.dtype) for each in self.line.inputs}
            if not labels.is_floating_point() and (labels.shape, labels.dtype) in known:
                self._counts.append(divisor(labels, given["ignore_index"], given["weight"]))
        return result

    def ratio(self) -> float | None:
        """Of the real count to the microbatch's weight, if the call was made here."""
        ratios = [float(each) / self._microbatch.weight for each in self._counts]
        return min(ratios, key=lambda each: abs(each - 1), default=None)


def require_right_weights(recounts: Sequence[Recount], has_replicas: bool) -> None:
    """A factor that all microbatches have changes no mean, but other replicas may not have it."""
    ratios = [ratio for each in recounts if (ratio := each.ratio()) is not None] + [1.0] * has_replicas
    if ratios and not math.isclose(min(ratios), max(ratios), rel_tol=1e-4):
        raise StagecutError(
            f"The cross-entropy ({recounts[0].line.site[1]}) counted other targets than the microbatches "
            "were weighted by, so the step's gradients are dropped. Its labels depend on state that only a "
            "leaf reads. Pass `targets=` to `compile`: a function that counts them in a microbatch."
        )
