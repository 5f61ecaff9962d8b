"""The cross-entropies that lowering sees, from which a microbatch's targets can be counted on the host."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.expressions import Expression, Guard
from stagecut.compiler.lowering.script import Line
from stagecut.compiler.private.dispatch import FakeTensor

CLASS_LOSSES = (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)
_TO_PYTHON = (torch.Tensor.tolist, torch.Tensor.numpy)


@dataclass(frozen=True)
class Targets:
    labels: Expression
    ignored: int
    class_weights: Expression | None
    is_mean: bool
    #: How many of the trace's guards came before it. `labels` may hold only under those.
    guards: int
    line: Line

    def count(self, batch: Sequence[torch.Tensor]) -> float:
        """What a mean divides by."""
        weights = self.class_weights.evaluate(batch, {}) if self.class_weights else None
        return float(divisor(self.labels.evaluate(batch, {}), self.ignored, weights))

    def numbers(self) -> set[float]:
        """The Python numbers that the count was made from."""
        found: set[float] = {self.ignored}
        pending = [self.labels]
        for each in pending:
            found.update(item for item in leaves(each.layout) if type(item) in (int, float))
            pending += (part for part in each.parts if part not in pending)
        return found


def divisor(labels: torch.Tensor, ignored: int, class_weights: torch.Tensor | None) -> torch.Tensor:
    counted = labels != ignored
    if class_weights is None:
        return counted.sum()
    return (class_weights.detach().double()[labels.long() * counted] * counted).sum()


def loss_arguments(loss: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(loss).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def targets_of(
    line: Line,
    args: Any,
    kwargs: Any,
    expression_of: Callable[[torch.Tensor], Expression | None],
    guards: Sequence[Guard],
    evaluate: Callable[[Expression], torch.Tensor],
) -> Targets | None:
    """For a call of one of `CLASS_LOSSES`, if its labels are class indices that follow from the batch."""
    given = loss_arguments(line.target, args, kwargs)
    labels, weights = expression_of(given["target"]), given["weight"]
    if labels is None or given["target"].is_floating_point():
        return None
    # Python may have made them from the batch's rows, whose values a guard then fixes.
    read = (each.expression.parts[0] for each in guards if each.expression.function in _TO_PYTHON)
    rows = (evaluate(each) for each in read if each.uses_batch)
    if not (labels.uses_batch or any(each.ndim > 1 and each.dtype == torch.long for each in rows)):
        return None
    class_weights = None if weights is None else expression_of(weights)
    if weights is not None and not isinstance(weights, FakeTensor):
        class_weights = Expression.of(weights.cpu)
    is_mean = given["reduction"] == "mean" and False not in (given["size_average"], given["reduce"])
    return Targets(labels, given["ignore_index"], class_weights, is_mean, len(guards), line)
