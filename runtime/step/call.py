"""A step whose loss is computed by the caller: it gets the model's results, and brings their gradients."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.schedules import Action
from stagecut.runtime.batches import Microbatches
from stagecut.runtime.programs.variants import Variant

#: The gradient of one result. A number stands for a tensor full of it.
Gradient = torch.Tensor | float | None


class Observer:
    """Follows one run of a call. This one does nothing."""

    #: Whether the call has run before, so that what its glue prints or sends is dropped.
    is_repeat = False

    def rehearsed(self, variants: list[Variant], changes: list[Change]) -> None:
        """The microbatches have their programs, and none has run. Their glue has made these changes."""

    def around(self, action: Action, variant: Variant) -> AbstractContextManager[None]:
        """Goes around the model's own code in each forward and backward pass."""
        return nullcontext()


class Call(Microbatches):
    """Runs in the model's own modes and the caller's grad mode, and weighs nothing.

    The results are the model's own loss, if `with_loss`, and else the tensors of its output. Two calls with
    one `seed` draw alike, whatever the schedule. `gradients(variants)` is asked once the microbatches have
    their programs, for the gradient of each one's results. Without it there is no backward pass.
    """

    def __init__(
        self,
        microbatches: Iterable[Any],
        with_loss: bool,
        seed: int,
        observer: Observer,
        gradients: Callable[[list[Variant]], Sequence[Sequence[Gradient]]] | None = None,
    ) -> None:
        super().__init__(microbatches)
        self.with_loss, self.seed, self.observer, self.gradients = with_loss, seed, observer, gradients

    def gradients_for(self, variants: list[Variant]) -> list[Sequence[Gradient]]:
        """The fillers that follow the real microbatches get zeros, so that they run the same collectives."""
        given = list(self.gradients(variants[: len(self)])) if self.gradients else [()] * len(self)
        zeros = [None if each is None else 0.0 for each in given[-1]]
        return given + [zeros] * (len(variants) - len(given))


def as_tensor(gradient: torch.Tensor | float, result: torch.Tensor) -> torch.Tensor:
    return gradient.to(result) if isinstance(gradient, torch.Tensor) else torch.full_like(result, gradient)
