"""Runs collectives between real ranks, as operations of autograd."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagecut.compiler.collectives.moves import Collective, Move, Slices

# Newer torch renamed these two, and warns at the old names.
all_gather_into: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def run_collective(
    collective: Collective, group: dist.ProcessGroup, index: int, overlaps: bool, x: Tensor
) -> Tensor:
    """With `overlaps`, a `replicate` takes on work to do `while_summing` its gradient."""
    forward, backward = collective.moves(x.shape, index)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _moved(x, forward, group, index)
    if overlaps and not torch.compiler.is_compiling() and not any(forward):
        return _Replicate.apply(x, group)
    return _Move.apply(x, forward, backward, group, index)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Move, backward: Move, group: Any, index: int) -> Tensor:
        ctx.back = backward, group, index
        return _moved(x, forward, group, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _moved(grad, *ctx.back), None, None, None, None


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group, ctx.while_summing = group, []
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = _copy(grad)
        work = dist.all_reduce(total, group=ctx.group, async_op=True)
        while ctx.while_summing:
            ctx.while_summing.pop(0)()
        work.wait()
        return total, None


def while_summing(source: Any, action: Callable[[], None]) -> bool:
    """If `source` is the autograd node of a `replicate`, has it do the action while it waits for its sum."""
    actions = getattr(source, "while_summing", None)
    if actions is not None:
        actions.append(action)
    return actions is not None


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _moved(x: Tensor, move: Move, group: dist.ProcessGroup, index: int) -> Tensor:
    sums, split, concat = move
    if split and concat:
        return _exchanged(x, split, concat, group, index)
    if concat:
        own = _padded(x, concat)
        rows = own.new_empty((len(concat.sizes), *own.shape))
        all_gather_into(rows.view(-1), own.view(-1), group=group)
        parts = [rows[at].narrow(concat.dim, 0, size) for at, size in enumerate(concat.sizes)]
        return torch.cat(parts, concat.dim)
    if split and sums:
        rows = torch.stack([_padded(part, split) for part in x.split(split.sizes, split.dim)])
        own = rows.new_empty(rows.shape[1:])
        reduce_scatter_into(own.view(-1), rows.reshape(-1), group=group)
        size = split.sizes[index]
        return own if size == max(split.sizes) else _copy(own.narrow(split.dim, 0, size))
    if split:
        # A view would keep the whole value alive.
        return _copy(x.split(split.sizes, split.dim)[index])
    if sums:
        total = _copy(x)
        dist.all_reduce(total, group=group)
        return total
    return x.view_as(x)


def _padded(part: Tensor, slices: Slices) -> Tensor:
    """Backends gather and scatter equal parts only."""
    shape = list(part.shape)
    shape[slices.dim] = max(slices.sizes) - shape[slices.dim]
    return (torch.cat([part, part.new_zeros(shape)], slices.dim) if shape[slices.dim] else part).contiguous()


def _exchanged(x: Tensor, split: Slices, concat: Slices, group: dist.ProcessGroup, index: int) -> Tensor:
    parts = x.split(split.sizes, split.dim)
    sent, counts = x.new_empty(x.numel()), [part.numel() for part in parts]
    for at, part in enumerate(parts):
        sent.narrow(0, sum(counts[:at]), counts[at]).view(part.shape).copy_(part)
    own = parts[index].shape
    shapes = [(*own[: concat.dim], size, *own[concat.dim + 1 :]) for size in concat.sizes]
    expected = [math.prod(shape) for shape in shapes]
    received = x.new_empty(sum(expected))
    dist.all_to_all_single(received, sent, expected, counts, group=group)
    arrived = received.split(expected)
    return torch.cat([arrived[at].view(shape) for at, shape in enumerate(shapes)], concat.dim)
