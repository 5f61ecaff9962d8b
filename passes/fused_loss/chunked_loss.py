"""A linear head and cross-entropy, a few rows at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from stagecut.compiler import StagecutError

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ChunkedLoss:
    """`cross_entropy(on_logits(head(rows)), labels)`, in `chunks` parts."""

    #: Works on each logit by itself.
    on_logits: Sequence[Transform]
    ignore_index: int
    reduction: str
    dtype: torch.dtype
    chunks: int

    def __call__(self, head: nn.Linear, rows: Tensor, labels: Tensor) -> Tensor:
        if self.chunks == 1:
            logits = self.scores(head(rows))
            return functional.cross_entropy(
                logits, labels, ignore_index=self.ignore_index, reduction=self.reduction
            )
        given = operands(head, rows)
        with torch.autocast(rows.device.type, enabled=False):
            loss: Tensor = _Chunked.apply(*given, labels, self, torch.is_grad_enabled())
        return loss

    def scores(self, logits: Tensor) -> Tensor:
        for step in self.on_logits:
            logits = step(logits)
        return logits

    def parts(self, rows: Tensor) -> list[slice]:
        size = math.ceil(len(rows) / self.chunks)
        return [slice(start, start + size) for start in range(0, len(rows), size)]

    def of_chunk(self, logits: Tensor, labels: Tensor, shares: Tensor, train: bool) -> tuple[Tensor, Any]:
        """The summed loss of these rows, and the gradient of their logits. `shares` is 0 where ignored."""
        with torch.set_grad_enabled(train):
            scores = self.scores(logits.requires_grad_(train))
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        log_probabilities = scores.log_softmax(1)
        total = -log_probabilities.gather(1, labels).masked_fill_(shares == 0, 0).sum()
        if not train:
            return total, None
        gradient = log_probabilities.exp_().scatter_add_(1, labels, -torch.ones_like(shares)).mul_(shares)
        return total, gradient if scores is logits else torch.autograd.grad(scores, logits, gradient)[0]


def operands(head: nn.Linear, rows: Tensor) -> list[Any]:
    """The rows, weight and bias, as autocast would give them to the head."""
    found, device = [rows, head.weight, head.bias], rows.device.type
    if torch.is_autocast_enabled(device) and rows.dtype != torch.float64:
        return [each if each is None else each.to(torch.get_autocast_dtype(device)) for each in found]
    return found


class Gradients:
    """Those of the rows, weight and bias that `needs` asks for, from the logits' of one chunk at a time."""

    def __init__(self, rows: Tensor, weight: Tensor, needs: Sequence[bool]) -> None:
        self._rows, self._weight, self._needs = rows, weight, needs
        self.results: list[Any] = [rows.new_empty(rows.shape) if needs[0] else None, None, None]

    def add(self, part: slice, gradient: Tensor) -> None:
        rows, weight, bias = self.results
        if rows is not None:
            torch.mm(gradient, self._weight, out=rows[part])
        if self._needs[1]:
            weight = _add_product(weight, gradient.t(), self._rows[part])
        if self._needs[2]:
            precise = torch.promote_types(gradient.dtype, torch.float32)
            bias = gradient.sum(0, dtype=precise) + (0 if bias is None else bias)
        self.results = [rows, weight, bias]


class _Chunked(torch.autograd.Function):
    """Works out the gradients while it has each chunk's logits, so that no product is done twice."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Any, labels: Tensor, loss: ChunkedLoss, train: bool
    ) -> Tensor:
        needs = [train and need for need in ctx.needs_input_grad[:3]]
        precise = torch.promote_types(loss.dtype, torch.float32)
        counted = labels != loss.ignore_index
        divisor = counted.sum() if loss.reduction == "mean" else counted.new_ones((), dtype=torch.long)
        shares = (counted.to(precise) / divisor.clamp(min=1)).unsqueeze(1)
        labels = labels.masked_fill(~counted, 0).unsqueeze(1)
        total = rows.new_zeros((), dtype=precise)
        gradients = Gradients(rows, weight, needs)
        for part in loss.parts(rows):
            logits = functional.linear(rows[part], weight, bias)
            summed, gradient = loss.of_chunk(logits, labels[part], shares[part], any(needs))
            total += summed
            gradients.add(part, gradient)
            del logits, gradient
        ctx.gradients = gradients.results
        return (total / divisor).to(loss.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise StagecutError(
                "The loss is differentiated twice, as by autograd.grad in the model, and FusedLoss has its "
                "gradients only once. Leave that pass out."
            )
        # With no other reference left, autograd can take them as `.grad` without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if each is None else each.mul_(scale) for each in gradients), None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Sums in fp32 at least, as one product over all rows would."""
    if left.is_cuda and left.dtype.itemsize == 2:  # Only CUDA multiplies these straight into an fp32 sum.
        if total is None:
            return torch.mm(left, right, out_dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    if total is None:
        return torch.mm(left, right).to(torch.promote_types(left.dtype, torch.float32))
    return total.addmm_(left, right) if total.dtype == left.dtype else total.add_(torch.mm(left, right))
