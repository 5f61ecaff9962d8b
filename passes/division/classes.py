"""Kernels for a look-up and a cross-entropy of which each rank has some rows or classes.

A rank reduces its logits to four statistics for each token. Those of all ranks give the token's loss.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

#: The largest logit, the sum of exponentials below it, the label's logit, and the sum of the logits.
STATISTICS = 4


def own_indices(indices: Tensor, start: int, count: int, total: int) -> Tensor:
    """Places among the `count` rows from `start`. Another rank's index gets any of them.

    One that no rank has gets -1, so that the device refuses it on every rank, as it would in the model.
    """
    return (indices - start).remainder(count).masked_fill((indices < 0) | (indices >= total), -1)


def is_foreign(indices: Tensor, start: int, count: int) -> Tensor:
    return (indices < start) | (indices >= start + count)


class OwnClasses:
    """This rank's classes. `smoothing` has their weights in the sum of the logits, if that is needed."""

    def __init__(self, start: int, count: int, total: int, ignored: int, smoothing: Tensor | bool) -> None:
        self._start, self._count, self._total, self._ignored = start, count, total, ignored
        self._smoothing = smoothing.narrow(0, start, count) if isinstance(smoothing, Tensor) else smoothing

    def _places(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        labels = labels.long().unsqueeze(-1)
        labels = labels.masked_fill(labels == self._ignored, 0)
        own = self._start, self._count
        return own_indices(labels, *own, self._total), is_foreign(labels, *own)

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        scores, (places, foreign) = logits.to(precise(logits.dtype)), self._places(labels)
        # All of one rank's logits may be masked with minus infinity.
        largest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
        exponentials = (scores - largest).exp_().sum(-1, keepdim=True)
        chosen, summed = scores.gather(-1, places).masked_fill(foreign, 0), torch.zeros_like(largest)
        if self._smoothing is not False:
            summed = (scores if self._smoothing is True else scores * self._smoothing).sum(-1, keepdim=True)
        return torch.cat([largest, exponentials, chosen, summed], -1)

    def gradient(self, logits: Tensor, labels: Tensor, statistics: Tensor, incoming: Tensor) -> Tensor:
        """The loss does not depend on the shift by the largest logit, so that counts as a constant."""
        (places, foreign), (_, exponentials, chosen, summed) = self._places(labels), incoming.split(1, -1)
        gradient = (logits - statistics[..., :1]).exp_().mul_(exponentials)
        gradient.scatter_add_(-1, places, chosen.masked_fill(foreign, 0))
        if self._smoothing is True:
            gradient.add_(summed)
        elif self._smoothing is not False:
            gradient.addcmul_(summed, self._smoothing)
        return gradient.to(logits.dtype)


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def class_statistics(
    logits: Tensor, labels: Tensor, start: int, total: int, ignored: int, smoothing: Tensor | bool
) -> Tensor:
    classes = OwnClasses(start, logits.shape[-1], total, ignored, smoothing)
    statistics: Tensor = _Statistics.apply(logits, labels, classes)
    return statistics


class _Statistics(torch.autograd.Function):
    """It keeps one tensor of the logits' size, where autograd would keep two."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, classes: OwnClasses) -> Tensor:
        statistics, ctx.classes = classes.statistics(logits, labels), classes
        ctx.save_for_backward(logits, labels, statistics)
        return statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        return ctx.classes.gradient(*ctx.saved_tensors, incoming), None, None


def label_weights(labels: Tensor, ignored: int, weight: Tensor | None) -> Tensor:
    """What each token adds to the divisor of a mean."""
    labels = labels.long()
    counted = labels != ignored
    return counted if weight is None else weight.take(labels * counted) * counted


def token_losses(
    statistics: Tensor, labels: Tensor, total: int, ignored: int, weight: Tensor | None, smoothing: float
) -> Tensor:
    """From the statistics of all ranks, side by side."""
    largest, exponentials, chosen, summed = statistics.unflatten(-1, (-1, STATISTICS)).unbind(-1)
    shift = largest.detach().amax(-1)
    normaliser = (exponentials * (largest.detach() - shift.unsqueeze(-1)).exp()).sum(-1).log()
    losses = normaliser + (shift - chosen.sum(-1))
    if weight is not None:
        losses = losses * label_weights(labels, ignored, weight)
    if smoothing:
        spread = (normaliser + shift) * (total if weight is None else weight.sum()) - summed.sum(-1)
        losses = (1 - smoothing) * losses + smoothing / total * spread
    return losses.masked_fill(labels.long() == ignored, 0)
