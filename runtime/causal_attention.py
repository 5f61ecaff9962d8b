"""Causal attention on a CPU that skips the masked half of the scores.

torch's CPU kernel skips keys in blocks of 512, so up to that length it computes the whole square. At 512
tokens and 8 heads, on one thread, its forward and backward take a fifth to a half longer than these.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend

#: The lengths at which this was measured to be faster.
LENGTHS = range(320, 769)
_QUERIES_PER_BLOCK = 64
_SCORES_PER_BLOCK = 1 << 18


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """What `scaled_dot_product_attention` gives, or None where torch's kernel is the better one."""
    if not is_causal or attn_mask is not None or dropout_p or torch.get_num_threads() > 1:
        return None
    if not all(_is_dense_fp32(each) for each in (query, key, value)) or torch.is_autocast_enabled("cpu"):
        return None
    if query.shape[2] not in LENGTHS or key.shape[2] != query.shape[2] or key.shape != value.shape:
        return None
    # This checks the other shapes, and respects a caller who asked for the twice differentiable kernel.
    backend = torch._fused_sdp_choice(query, key, value, is_causal=True, enable_gqa=enable_gqa)
    if backend != SDPBackend.FLASH_ATTENTION.value:
        return None
    return _Attention.apply(query, key, value, query.shape[3] ** -0.5 if scale is None else scale)


def _is_dense_fp32(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return (
        plain and tensor.is_cpu and tensor.dtype == torch.float32 and tensor.ndim == 4 and all(tensor.shape)
    )


class _Attention(torch.autograd.Function):
    """The query heads that share a key head become rows of one matrix, ordered by position."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        rows = _as_rows(query, key.shape[1], scale)
        keys, values = key.contiguous().flatten(0, 1), value.contiguous().flatten(0, 1)
        ctx.save_for_backward(rows, keys, values)
        ctx.scale, ctx.key_shape = scale, key.shape
        mixed = torch.empty_like(rows)
        for asking, seen, weights in _blocks(rows, keys):
            mixed[asking] = torch.bmm(weights, values[seen])
        # The caller may take views that need the strides of torch's result.
        return _from_rows(mixed, torch.empty_like(query), key.shape[1], 1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, keys, values = ctx.saved_tensors
        shape = ctx.key_shape
        grad_mixed, grad_rows = _as_rows(grad, shape[1], 1.0), torch.empty_like(rows)
        grad_keys, grad_values = torch.zeros_like(keys), torch.zeros_like(values)
        for asking, seen, weights in _blocks(rows, keys):
            grad_values[seen].baddbmm_(weights.mT, grad_mixed[asking])
            grad_weights = torch.bmm(grad_mixed[asking], values[seen].mT)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_rows[asking] = torch.bmm(grad_scores, keys[seen])
            grad_keys[seen].baddbmm_(grad_scores.mT, rows[asking])
        grad_query = _from_rows(grad_rows, torch.empty_like(grad), shape[1], ctx.scale)
        return grad_query, grad_keys.view(shape), grad_values.view(shape), None


def _as_rows(heads: Tensor, key_heads: int, scale: float) -> Tensor:
    grouped = heads.unflatten(1, (key_heads, -1)).transpose(2, 3)
    return torch.mul(grouped, scale, out=grouped.new_empty(grouped.shape)).flatten(2, 3).flatten(0, 1)


def _from_rows(rows: Tensor, heads: Tensor, key_heads: int, scale: float) -> Tensor:
    grouped = heads.unflatten(1, (key_heads, -1)).transpose(2, 3)
    torch.mul(rows.view(grouped.shape), scale, out=grouped)
    return heads


def _blocks(rows: Tensor, keys: Tensor) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice], Tensor]]:
    """For each block that fits in the cache: its rows, the keys that they see, and their softmax weights."""
    length = keys.shape[1]
    group = rows.shape[1] // length
    future = rows.new_full((_QUERIES_PER_BLOCK,) * 2, -math.inf).triu_(1).repeat_interleave(group, 0)
    together = max(1, _SCORES_PER_BLOCK // (len(future) * length))
    for first in range(0, len(keys), together):
        heads = slice(first, first + together)
        for start in range(0, length, _QUERIES_PER_BLOCK):
            end = min(start + _QUERIES_PER_BLOCK, length)
            asking, seen = (heads, slice(start * group, end * group)), (heads, slice(end))
            scores = torch.bmm(rows[asking], keys[seen].mT)
            scores[:, :, start:].add_(future[: scores.shape[1], : end - start])
            yield asking, seen, scores.softmax(-1)
