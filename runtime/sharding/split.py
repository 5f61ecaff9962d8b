"""How ZeRO divides one tensor over a group, and its form in transfers: one padded row per rank."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist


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

    @property
    def row_shape(self) -> tuple[int, int]:
        return len(self.lengths), math.prod(self.shape) // self.shape[self.dim] * max(self.lengths)

    @property
    def rows_hold_whole(self) -> bool:
        """Whether the rows, read straight through, are the tensor followed by padding."""
        in_order = math.prod(self.shape[: self.dim]) == 1
        return in_order and self.lengths == chunk_lengths(self.shape[self.dim], len(self.lengths))

    @property
    def rows_are_whole(self) -> bool:
        return self.rows_hold_whole and len(set(self.lengths)) == 1

    def pieces(self, whole: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return whole.split_with_sizes(self.lengths, self.dim)

    def own_piece(self, whole: torch.Tensor) -> torch.Tensor:
        return self.pieces(whole)[self.group.rank()]

    def piece_in(self, row: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """A rank's piece, by default this one's, as a view of its row."""
        shape = list(self.shape)
        shape[self.dim] = self.lengths[self.group.rank() if rank is None else rank]
        return row[: math.prod(shape)].view(shape)

    def to_rows(self, whole: torch.Tensor) -> torch.Tensor:
        """A view of the contiguous `whole` where that is possible."""
        if self.rows_are_whole:
            return whole.view(self.row_shape)
        rows = whole.new_empty(self.row_shape)
        for rank, piece in enumerate(self.pieces(whole)):
            self.piece_in(rows[rank], rank).copy_(piece)
            rows[rank, piece.numel() :] = 0
        return rows

    def from_rows(self, rows: torch.Tensor, whole: torch.Tensor) -> None:
        if rows.data_ptr() != whole.data_ptr():
            for rank, piece in enumerate(self.pieces(whole)):
                piece.copy_(self.piece_in(rows[rank], rank))
