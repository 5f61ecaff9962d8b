"""`ChunkedLoss` for a head of which each rank has some classes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from stagecut.passes.division.classes import OwnClasses, class_statistics
from stagecut.passes.fused_loss.chunked_loss import ChunkedLoss, Gradients, operands


@dataclass(frozen=True)
class ChunkedStatistics:
    """The `class_statistics` of this rank's logits, a few rows at a time.

    A logit's gradient needs the other ranks' statistics, so the backward pass makes the logits again.
    """

    loss: ChunkedLoss
    classes: int

    def __call__(self, head: nn.Linear, rows: Tensor, labels: Tensor, start: int) -> Tensor:
        common = self.classes, self.loss.ignore_index, False
        if self.loss.chunks == 1:
            return class_statistics(self.loss.scores(head(rows)), labels, start, *common)
        own = OwnClasses(start, len(head.weight), *common)
        statistics: Tensor = _Chunked.apply(*operands(head, rows), labels, self.loss, own)
        return statistics


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Any, labels: Tensor, loss: ChunkedLoss, own: OwnClasses
    ) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            statistics = torch.cat(
                [
                    own.statistics(loss.scores(functional.linear(rows[part], weight, bias)), labels[part])
                    for part in loss.parts(rows)
                ]
            )
        ctx.save_for_backward(rows, weight, bias, labels, statistics)
        ctx.loss, ctx.own = loss, own
        return statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, labels, statistics = ctx.saved_tensors
        gradients = Gradients(rows, weight, ctx.needs_input_grad[:3])
        with torch.autocast(rows.device.type, enabled=False):
            for part in ctx.loss.parts(rows):
                logits = functional.linear(rows[part], weight, bias)
                with torch.enable_grad():
                    scores = ctx.loss.scores(logits.requires_grad_())
                gradient = ctx.own.gradient(scores, labels[part], statistics[part], incoming[part])
                gradients.add(
                    part, gradient if scores is logits else torch.autograd.grad(scores, logits, gradient)[0]
                )
                del logits, scores, gradient
        return *gradients.results, None, None, None
