"""Refuses a backward pass into a part, which only its owner could run. Gradients in the glue alone work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.generation.edits import Edit, objects_in
from stagecut.runtime.generation.remote import StandIn


@dataclass
class Edge:
    """Of one call that was made with gradients on."""

    path: str
    line: str

    def guard(
        self, sent: Any, edits: Sequence[Edit], given: Sequence[Any], stays: Callable[[Tensor], bool]
    ) -> list[Tensor]:
        """On the owner. Gives the tensors that it sends, and that the call has computed with a gradient."""
        old = set(map(id, given))
        new = [each for each in objects_in([sent], lambda each: id(each) in old) if id(each) not in old]
        found = (*new, *(each.subject for each in edits))
        tensors = {id(each): each for each in found if isinstance(each, Tensor)}.values()
        recorded = [each for each in tensors if not isinstance(each, StandIn) and each.grad_fn]
        for tensor in recorded:
            tensor.grad_fn.register_prehook(self.refuse)  # type: ignore[union-attr]
        return [each for each in recorded if not stays(each)]

    def guard_copies(self, recorded: Sequence[Tensor], given: Sequence[Any]) -> None:
        """On the other ranks, where they come without a history."""
        sources = [each for each in given if isinstance(each, Tensor) and each.requires_grad]
        for tensor in recorded:
            weights = torch.empty((), requires_grad=True)
            _FromAnotherRank.apply(tensor, self, weights, *(each for each in sources if each is not tensor))

    def refuse(self, *gradients: Any) -> NoReturn:
        raise StagecutError(
            f"generate takes a gradient through {self.path} ({self.line}), which runs on one rank of the "
            "pipeline, and no gradient passes between ranks here. Use one stage with no tensor or context "
            "axis: zero=3 divides the weights all the same."
        )


class _FromAnotherRank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, edge: Edge, *sources: Tensor) -> Tensor:
        ctx.edge = edge
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.edge.refuse()
