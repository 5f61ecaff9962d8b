"""Cross-entropy on a CPU with one tensor of the logits' size, where torch makes three.

Each is fresh memory that the operating system must map, which costs more than the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

_MIN_LOGITS = 1 << 20
#: Below this, a probability has lost digits that its logarithm needs.
_LEAST_PROBABILITY = 1e-30
_UNSUPPORTED = ("weight", "size_average", "reduce")


def cross_entropy(input: Tensor, target: Tensor, *args: Any, **options: Any) -> Tensor:
    """`functional.cross_entropy`, for a graph whose backward runs once."""
    reduction = options.get("reduction", "mean")
    if (
        input.numel() >= _MIN_LOGITS
        and type(input) is Tensor
        and (input.is_cpu and input.dtype == torch.float32 and input.ndim == 2 and input.is_contiguous())
        and (target.dtype == torch.long and target.shape == input.shape[:1])
        and not (args or options.get("label_smoothing"))
        and all(options.get(name) is None for name in _UNSUPPORTED)
        and reduction in ("mean", "sum")
    ):
        return _CrossEntropy.apply(input, target, options.get("ignore_index", -100), reduction)
    return functional.cross_entropy(input, target, *args, **options)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
        probabilities = torch.softmax(logits, 1)
        counted = target != ignore_index
        ctx.save_for_backward(probabilities, target, counted)
        ctx.divisor = counted.sum() if reduction == "mean" else 1
        of_targets = -functional.nll_loss(probabilities, target, ignore_index=ignore_index, reduction="none")
        if (of_targets[counted] < _LEAST_PROBABILITY).any():
            return functional.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)
        return -of_targets[counted].log().sum() / ctx.divisor

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        probabilities, target, counted = ctx.saved_tensors
        shares = torch.where(counted, grad / ctx.divisor, 0).unsqueeze(1)
        columns = (target * counted).unsqueeze(1)
        return probabilities.mul_(shares).scatter_add_(1, columns, -shares), None, None, None
