"""Foresees the gradients of a call's results, so that its backward pass need not wait for the loss."""

import math
from collections.abc import Sequence
from itertools import zip_longest

import torch

from stagecut.runtime.programs.variants import Variant
from stagecut.runtime.step.call import Gradient

#: Two numbers this close differ by fp32 rounding.
_TOLERANCE = 1e-6


class Forecast:
    """For a loss that is a sum of the results, such as the mean of log-probabilities.

    Each result's gradient is then one number: a constant over one of the step's `divisors`, such as its
    count of tokens. Steps rule divisors out, and there is a forecast when those that remain agree.
    """

    def __init__(self) -> None:
        #: For each result, the constant that goes with each remaining divisor. None if it has no gradient.
        self._constants: list[dict[int, float] | None] | None = None
        self.has_failed = False
        #: Whether a call has been made while the weights had gradients.
        self.has_met_gradients = False

    def expect(self, divisors: Sequence[float]) -> list[float | None] | None:
        if self.has_failed or self._constants is None:
            return None
        expected: list[float | None] = []
        for constants in self._constants:
            values = [constant / divisors[place] for place, constant in (constants or {}).items()]
            if not all(is_close(values[0], each) for each in values):
                return None
            expected.append(values[0] if values else None)
        return expected

    def give_up(self) -> None:
        self.has_failed = True

    def learn(self, gradients: Sequence[Gradient], divisors: Sequence[float]) -> None:
        if self.has_failed:
            return
        seen = [
            None if each is None else {place: _number(each) * by for place, by in enumerate(divisors)}
            for each in gradients
        ]
        before = seen if self._constants is None else self._constants
        self._constants = [
            new and {place: value for place, value in (old or {}).items() if is_close(value, new[place])}
            for old, new in zip(before, seen, strict=False)
        ]
        has_same_results = [each is None for each in before] == [each is None for each in seen]
        self.has_failed = not has_same_results or {} in self._constants or not any(seen)


def is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_TOLERANCE)


def came_true(expected: Sequence[float | None], gradients: Sequence[Gradient]) -> bool:
    return all(
        sent is each if sent is None or each is None else is_close(_number(each), sent)
        for sent, each in zip_longest(expected, gradients)
    )


def may_run_early(variant: Variant) -> bool:
    """Whether nobody can tell when, or how often, its backward pass runs."""
    backward = (reach for party, reach in variant.check.parties.reaches.items() if party.is_backward)
    return not (variant.check.script.trained_tensors or any(each.has_code for each in backward))


def _number(gradient: torch.Tensor | float) -> float:
    """The value of all its elements, or NaN if they differ."""
    if not isinstance(gradient, torch.Tensor):
        return gradient
    if gradient.is_complex() or not gradient.numel():
        return math.nan
    least, most = torch.stack(gradient.aminmax()).tolist()
    return most if least == most else math.nan
