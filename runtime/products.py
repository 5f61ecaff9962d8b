"""The arithmetic of linear and embedding layers, written into tensors that the caller owns.

Figures are for GPT-2 small at 128 tokens, on one thread of an AMD EPYC.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20
_WIDE_OUTPUT = 8192
_FEW_ROWS = 512
_COLUMNS_PER_THREAD = 512


def prefer_huge_pages(fresh: Tensor) -> Tensor:
    """Asks Linux to map a large, still untouched CPU tensor in 2 MiB pages. It is only a hint.

    The head's gradient takes 180 ms in a new tensor with it, 310 ms without, and 120 ms in a used tensor.
    """
    if fresh.nbytes >= 2 * _HUGE_PAGE_BYTES and fresh.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -fresh.data_ptr() % _HUGE_PAGE_BYTES
        length = (fresh.nbytes - skipped) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
        _madvise()(fresh.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return fresh


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return function


def write_affine(output: Tensor, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    """output = rows @ matrix + bias."""
    width = output.shape[1]
    if width < _WIDE_OUTPUT or len(rows) > _FEW_ROWS or not output.is_cpu or output.dtype != torch.float32:
        _write_block(output, rows, matrix, bias)
        return
    # Few rows against a vocabulary run faster in blocks that stay in the cache: 137 ms against 193 ms.
    # Swapping the operands (168 ms) gained less, and blocks gained nothing in either backward product.
    step = _COLUMNS_PER_THREAD * torch.get_num_threads()
    for start in range(0, width, step):
        block = slice(start, start + step)
        _write_block(output[:, block], rows, matrix[:, block], None if bias is None else bias[block])


def _write_block(output: Tensor, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(rows, matrix, out=output)
    else:
        torch.addmm(bias, rows, matrix, out=output)


@dataclass(frozen=True, slots=True)
class MatrixProduct:
    """A linear weight's gradient: `left.T @ right`, over all leading dimensions."""

    left: Tensor
    right: Tensor

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.left, self.right

    def whole(self, weight: Tensor) -> Tensor:
        return torch.mm(*self._factors())

    def add_to(self, weight: Tensor) -> None:
        if weight.grad is None:
            weight.grad = torch.mm(*self._factors(), out=prefer_huge_pages(torch.empty_like(weight)))
        else:
            weight.grad.addmm_(*self._factors())

    def _factors(self) -> tuple[Tensor, Tensor]:
        return self.left.reshape(-1, self.left.shape[-1]).t(), self.right.reshape(-1, self.right.shape[-1])


@dataclass(frozen=True, slots=True)
class RowSums:
    """An embedding's gradient: the sum of `rows` for each index but `padding`, which is -1 for none."""

    indices: Tensor
    rows: Tensor
    padding: int

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.indices, self.rows

    def whole(self, weight: Tensor) -> Tensor:
        return torch.ops.aten.embedding_dense_backward(
            self.rows, self.indices, len(weight), self.padding, False
        )

    def add_to(self, weight: Tensor) -> None:
        # On a GPU index_add_ sums in no fixed order, and in 16 bits it loses a frequent token's small terms.
        if not weight.is_cpu or weight.element_size() < 4:
            whole = self.whole(weight)
            weight.grad = whole if weight.grad is None else weight.grad.add_(whole)
            return
        indices, rows = self.indices.reshape(-1), self.rows.reshape(-1, weight.shape[1])
        if self.padding >= 0:
            rows = rows.masked_fill((indices == self.padding).unsqueeze(1), 0)
        if weight.grad is None:
            weight.grad = prefer_huge_pages(torch.empty_like(weight)).zero_()
        weight.grad.index_add_(0, indices, rows)


Product = MatrixProduct | RowSums
