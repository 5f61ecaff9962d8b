"""A step whose loss is computed by the caller: it gets the model's results, and brings their gradients."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from stagecut.runtime.batches import Microbatches
from stagecut.runtime.programs.variants import Variant

#: The gradient of one result. A number stands for a tensor full of it.
Gradient = torch.Tensor | float | None


class Call(Microbatches):
    """Runs in the model's own modes and the caller's grad mode, and weighs nothing.

    The results are the model's own loss, if `with_loss`, and else the tensors of its output. Two calls with
    one `seed` draw alike, whatever the schedule. `gradients(variants)` is asked once the microbatches have
    their programs, for the gradient of each one's results. Without it there is no backward pass, and if
    gradients are enabled the buffers stay as they are, for the call that will bring them.
    """

    def __init__(
        self,
        microbatches: Iterable[Any],
        with_loss: bool,
        seed: int,
        gradients: Callable[[list[Variant]], Sequence[Sequence[Gradient]]] | None = None,
    ) -> None:
        super().__init__(microbatches)
        self.with_loss, self.seed, self.gradients = with_loss, seed, gradients

    def gradients_for(self, variants: list[Variant]) -> list[Sequence[Gradient]]:
        """The fillers that follow the real microbatches get zeros, so that they run the same collectives."""
        given = list(self.gradients(variants[: len(self)])) if self.gradients else [()] * len(self)
        zeros = [None if each is None else 0.0 for each in given[-1]]
        return given + [zeros] * (len(variants) - len(given))


def as_tensor(gradient: torch.Tensor | float, result: torch.Tensor) -> torch.Tensor:
    return gradient.to(result) if isinstance(gradient, torch.Tensor) else torch.full_like(result, gradient)
