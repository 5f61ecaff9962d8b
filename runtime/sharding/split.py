"""How ZeRO divides one tensor over a group, and its form in transfers: one padded row per rank."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch.nn import functional


def chunk_lengths(length: int, *counts: int) -> tuple[int, ...]:
    """The pieces that DTensor makes when one dimension is sharded over several mesh axes in turn."""
    lengths = [length]
    for count in counts:
        steps = [(whole, -(-whole // count)) for whole in lengths]
        lengths = [max(0, min(step, whole - index * step)) for whole, step in steps for index in range(count)]
    return tuple(lengths)


@dataclass(frozen=True)
class Split:
    group: dist.ProcessGroup
    shape: tuple[int, ...]
    dim: int
    #: The length of each group rank's piece along `dim`.
    lengths: tuple[int, ...]

    @cached_property
    def width(self) -> int:
        """The elements in a row."""
        return math.prod(self.shape) // self.shape[self.dim] * max(self.lengths)

    @cached_property
    def rows_hold_whole(self) -> bool:
        """Whether the rows, read straight through, are the tensor followed by padding."""
        return self._outer == 1 and self.lengths == chunk_lengths(self.shape[self.dim], len(self.lengths))

    @cached_property
    def _outer(self) -> int:
        return math.prod(self.shape[: self.dim])

    @cached_property
    def _is_even(self) -> bool:
        return len(set(self.lengths)) == 1

    def pieces(self, whole: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return whole.split_with_sizes(self.lengths, self.dim)

    def own_piece(self, whole: torch.Tensor) -> torch.Tensor:
        return self.pieces(whole)[self.group.rank()]

    def piece_in(self, row: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """A rank's piece, by default this one's, as a view of its row."""
        shape, size = self._piece_shapes[self.group.rank() if rank is None else rank]
        return (row if size == self.width else row[:size]).view(shape)

    @cached_property
    def _piece_shapes(self) -> list[tuple[tuple[int, ...], int]]:
        shapes = [(*self.shape[: self.dim], length, *self.shape[self.dim + 1 :]) for length in self.lengths]
        return [(shape, math.prod(shape)) for shape in shapes]

    def to_rows(self, whole: torch.Tensor) -> torch.Tensor:
        """A view of the contiguous `whole` where that is possible."""
        count = len(self.lengths)
        if self._is_even and self._outer == 1:
            return whole.view(count, -1)
        if self._is_even:
            return whole.view(self._outer, count, -1).transpose(0, 1).contiguous().view(count, -1)
        if self.rows_hold_whole:
            return functional.pad(whole.view(-1), (0, count * self.width - whole.numel())).view(count, -1)
        rows = whole.new_zeros(count, self.width)
        for rank, piece in enumerate(self.pieces(whole)):
            self.piece_in(rows[rank], rank).copy_(piece)
        return rows

    def from_rows(self, rows: torch.Tensor, whole: torch.Tensor) -> None:
        if self._is_even:
            by_rank = whole.view(self._outer, len(rows), -1).transpose(0, 1)
            by_rank.copy_(rows.view(by_rank.shape))
            return
        for rank, piece in enumerate(self.pieces(whole)):
            piece.copy_(self.piece_in(rows[rank], rank))
