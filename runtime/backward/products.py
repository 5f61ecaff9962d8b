"""The weight gradients of linear and embedding layers, added into `.grad` in its own dtype."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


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
        left, right = self._factors()
        total, dtype = weight.grad, weight.grad_dtype
        # Only CUDA multiplies 16-bit factors straight into an fp32 sum.
        options: dict[str, Any] = {"out_dtype": dtype} if left.is_cuda and dtype != left.dtype else {}
        if not options:
            left, right = left.to(dtype), right.to(dtype)
        if total is None:
            weight.grad = torch.mm(left, right, **options, out=torch.empty_like(weight, dtype=dtype))
        else:
            torch.addmm(total, left, right, **options, out=total)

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
        dtype = weight.grad_dtype or weight.dtype
        # Added one by one in 16 bits, a frequent token's small terms would be lost.
        if dtype.itemsize < 4:
            whole = self.whole(weight)
            weight.grad = whole if weight.grad is None else weight.grad.add_(whole)
            return
        indices, rows = self.indices.reshape(-1), self.rows.reshape(-1, weight.shape[1]).to(dtype)
        if self.padding >= 0:
            rows = rows.masked_fill((indices == self.padding).unsqueeze(1), 0)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=dtype)
        # Each of the two sums in a fixed order on that device alone.
        if weight.is_cpu:
            weight.grad.index_add_(0, indices, rows)
        else:
            weight.grad.index_put_((indices,), rows, accumulate=True)


Product = MatrixProduct | RowSums
