"""Joins tensors from the pipeline to the caller's autograd graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


class _Results(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, results: Any, trained: Any, receive: Any) -> Any:
        ctx.receive = receive
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(each for each, has in zip(results, trained, strict=True) if not has))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        ctx.receive(gradients)
        return None, None, None, None


def with_backward(
    results: list[torch.Tensor],
    trained: list[bool],
    receive: Callable[[Sequence[torch.Tensor | None]], None],
) -> Any:
    """The `trained` ones get a `grad_fn`, in place, which hands their gradients to `receive`."""
    return _Results.apply(torch.zeros((), device="cpu", requires_grad=True), results, trained, receive)
