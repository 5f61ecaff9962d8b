"""Copies rows, and sums each row's copies in fp32 and in a fixed order. Each is the other's backward.

`index_add`, `scatter_add` and the backward of `index_select` add with atomics on a GPU: in the tensor's
own dtype, and in an order that changes from run to run.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Copies:
    """Copy `i` is of row `origins[i]` of a matrix with `count` rows. A row may have any number of copies."""

    def __init__(self, origins: Tensor, count: int, ascending: bool = False) -> None:
        self.origins, self._count, device = origins, count, origins.device
        by_row, self._order = (
            (origins, torch.arange(len(origins), device=device)) if ascending else origins.sort(stable=True)
        )
        self._starts = torch.searchsorted(by_row, torch.arange(count, device=device))

    def make(self, rows: Tensor) -> Tensor:
        return _Make.apply(self, rows)

    def sum(self, copies: Tensor) -> Tensor:
        return _Sum.apply(self, copies)

    def _sums(self, copies: Tensor) -> Tensor:
        if not copies.numel():
            return copies.new_zeros(self._count, copies.shape[1])
        # One thread adds up each element of a bag, and rounds once at the end.
        return functional.embedding_bag(self._order, copies.detach().contiguous(), self._starts, mode="sum")


class _Make(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Copies, rows: Tensor) -> Tensor:
        ctx.copies = copies
        return rows.index_select(0, copies.origins)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.copies.sum(gradient)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Copies, rows: Tensor) -> Tensor:
        ctx.copies = copies
        return copies._sums(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, ctx.copies.make(gradient)
