"""The cross-entropies that lowering sees, from which a microbatch's targets can be counted on the host."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stagecut.compiler.lowering.expressions import Expression
from stagecut.compiler.private.dispatch import FakeTensor

CLASS_LOSSES = (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)


@dataclass(frozen=True)
class Targets:
    labels: Expression
    ignored: int
    class_weights: Expression | None
    is_mean: bool
    #: How many of the trace's guards came before it. `labels` may hold only under those.
    guards: int

    def count(self, batch: Sequence[torch.Tensor]) -> float:
        """What a mean divides by."""
        labels = self.labels.evaluate(batch, {})
        counted = labels != self.ignored
        if self.class_weights is None:
            return float(counted.sum())
        return float(self.class_weights.evaluate(batch, {}).double()[labels[counted].long()].sum())


def targets_of(
    loss: Any, args: Any, kwargs: Any, expression_of: Callable[[torch.Tensor], Expression | None], guards: int
) -> Targets | None:
    """For a call of one of `CLASS_LOSSES`, if its labels are class indices that follow from the batch."""
    bound = inspect.signature(loss).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    labels, weights = expression_of(given["target"]), given["weight"]
    if labels is None or not labels.uses_batch or given["target"].is_floating_point():
        return None
    class_weights = None if weights is None else expression_of(weights)
    if weights is not None and not isinstance(weights, FakeTensor):
        class_weights = Expression.of(weights.cpu)
    is_mean = given["reduction"] == "mean" and False not in (given["size_average"], given["reduce"])
    return Targets(labels, given["ignore_index"], class_weights, is_mean, guards)
