"""Differentiable all-to-alls whose backward runs on every rank of the group, or on none.

Two devices keep the ranks in step. A *link* is an empty tensor that passes from each exchange to the
next, so that autograd reaches an exchange even where no data flows through it. And each exchange saves
its link and reads it back first: under activation checkpointing, every rank then recomputes before the
first backward collective, and none stops recomputing before the last forward one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from stagecut.compiler.collectives.experts import SAME_EXPERT_CALLS
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.compiler.structure import flatten, unflatten
from stagecut.runtime.sharding.collectives import as_bytes

_MOST_DIMENSIONS = 12
_DTYPES = [None, *sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)]


def with_gradient(link: Tensor, needed: bool) -> Tensor:
    """The link, or the start of a new chain if a backward is needed and the link has none."""
    return link if link.requires_grad or not needed else torch.empty_like(link, requires_grad=True)


class Headers:
    """The numbers that ranks swap before they move rows. One size serves all layers, so any two can meet."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, layers: Sequence[ExpertLayer]) -> None:
        self.group, self.device = group, device
        self._callers = [None, *dict.fromkeys(layer.caller for layer in layers)]
        # A notice has a number for each dimension, and grouped rows a count for each expert.
        shares = [layer.count // layer.degree for layer in layers if layer.kind in ("grouped", "embedded")]
        self.width = 8 + max([_MOST_DIMENSIONS, *shares])

    def zeros(self) -> Tensor:
        """A row to tell each rank, and a row to hear from each."""
        return torch.zeros(2, self.group.size(), self.width, dtype=torch.long, device=self.device)

    def swap(self, table: Tensor, caller: str | None) -> Tensor:
        """Fills in what is heard, and returns the table on the host. None ends a series of calls."""
        told, heard = table
        told[:, -1].fill_(self._callers.index(caller))
        dist.all_to_all_single(heard, told, group=self.group)
        # The layer's only host sync: an all-to-all needs its sizes on the host.
        on_host = table.cpu()
        if len(numbers := sorted(set(on_host[1, :, -1].tolist()))) > 1:
            paths = " and ".join(repr(self._callers[number]) for number in numbers if number)
            problem = f"different MoE layers at once: {paths}" if numbers[0] else f"{paths} unequally often"
            raise StagecutError(f"Ranks that share experts called {problem}. {SAME_EXPERT_CALLS}")
        return on_host


@dataclass(frozen=True)
class RowCounts:
    """How many rows go to each rank and come from each."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]

    def reversed(self) -> "RowCounts":
        return RowCounts(self.group, self.received, self.sent)

    def move(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaving = [tensor.contiguous() for tensor in tensors]
        arrived = [tensor.new_empty(sum(self.received), *tensor.shape[1:]) for tensor in tensors]
        transfers = [
            dist.all_to_all_single(target, source, self.received, self.sent, self.group, async_op=True)
            for target, source in zip(arrived, leaving, strict=True)
        ]
        for transfer in transfers:
            transfer.wait()
        return arrived


class ExchangeRows(torch.autograd.Function):
    """Moves the rows of several tensors. `trained`, alike on all ranks, says whose gradients come back."""

    @staticmethod
    def forward(
        ctx: Any, traffic: RowCounts, trained: Sequence[bool], link: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.traffic, ctx.trained = traffic, trained
        ctx.save_for_backward(link)
        arrived = traffic.move(tensors)
        ctx.mark_non_differentiable(*(each for each, kept in zip(arrived, trained, strict=True) if not kept))
        return torch.empty_like(link), *arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        wanted = [each for each, kept in zip(gradients, ctx.trained, strict=True) if kept]
        returned = iter(ctx.traffic.reversed().move(wanted))
        return None, None, None, *(next(returned) if kept else None for kept in ctx.trained)


@dataclass(frozen=True)
class Notice:
    """What one rank tells another before it sends at most one tensor."""

    subject: int
    #: Whether the sender needs this exchange to have a backward, for the sake of any rank.
    needs_backward: bool
    #: Of a request: the dtype of the autocast around the call, and a digest of the expert's settings.
    autocast: torch.dtype | None
    settings: int
    trained: bool
    dtype: torch.dtype | None
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return 0 if self.dtype is None else math.prod(self.shape) * self.dtype.itemsize


def announce(
    payloads: Sequence[Tensor | None],
    headers: Headers,
    caller: str,
    subject: int = 0,
    needs_backward: bool = False,
    autocast: torch.dtype | None = None,
    settings: int = 0,
) -> list[Notice]:
    """Tells each rank about its payload, and returns what each rank has for this one."""
    needs_backward |= any(payload is not None and payload.requires_grad for payload in payloads)
    rows = []
    for payload in payloads:
        row = [subject, int(needs_backward), _DTYPES.index(autocast), settings, 0, 0, 0]
        if payload is not None:
            if payload.dim() > _MOST_DIMENSIONS:
                raise StagecutError(
                    f"An expert's input or output has {payload.dim()} dimensions. "
                    f"Use at most {_MOST_DIMENSIONS}."
                )
            row[4:] = [
                int(payload.requires_grad),
                _DTYPES.index(payload.dtype),
                payload.dim(),
                *payload.shape,
            ]
        rows.append(row + [0] * (headers.width - len(row)))
    table = torch.tensor([rows, rows], device="cpu").to(headers.device, non_blocking=True)
    heard = headers.swap(table, caller)[1]
    return [
        Notice(about, bool(backward), _DTYPES[cast], state, bool(trained), _DTYPES[code], tuple(shape[:dim]))
        for about, backward, cast, state, trained, code, dim, *shape in heard.tolist()
    ]


def _deliver(
    payloads: Sequence[Tensor | None], notices: list[Notice], group: dist.ProcessGroup, device: torch.device
) -> list[Tensor | None]:
    nothing = torch.empty(0, dtype=torch.uint8, device=device)
    pieces = [nothing if payload is None else as_bytes(payload.contiguous()) for payload in payloads]
    traffic = RowCounts(group, [len(piece) for piece in pieces], [notice.size for notice in notices])
    (arrived,) = traffic.move([torch.cat(pieces)])
    delivered: list[Tensor | None] = []
    for notice, piece in zip(notices, arrived.split(traffic.received), strict=True):
        # Each gets memory of its own: it may be unaligned here, and an expert may write into it.
        payload = (
            None if notice.dtype is None else torch.empty(notice.shape, dtype=notice.dtype, device=device)
        )
        if payload is not None:
            as_bytes(payload).copy_(piece)
        delivered.append(payload)
    return delivered


class ExchangePayloads(torch.autograd.Function):
    """Delivers one announced tensor, or None, to each rank. A gradient that is None stays None."""

    @staticmethod
    def forward(
        ctx: Any, headers: Headers, caller: str, notices: list[Notice], link: Tensor, *payloads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        ctx.headers, ctx.caller = headers, caller
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(link)
        arrived = _deliver(payloads, notices, headers.group, link.device)
        pairs = zip(arrived, notices, strict=True)
        ctx.mark_non_differentiable(*(each for each, told in pairs if each is not None and not told.trained))
        return torch.empty_like(link), *arrived

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor | None, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (link,) = ctx.saved_tensors
        notices = announce(gradients, ctx.headers, ctx.caller)
        return None, None, None, None, *_deliver(gradients, notices, ctx.headers.group, link.device)


def attached(output: Any, link: Tensor) -> Any:
    """The same output, such that its backward reaches the link."""
    if not link.requires_grad:
        return output
    leaves, layout = flatten(output)
    floats = [index for index, leaf in enumerate(leaves) if leaf.is_floating_point()]
    if not floats:
        raise StagecutError(
            f"A module that calls partitioned experts returned a {type(output).__name__} with no "
            "float tensor in it. Return the experts' results, or use an expert degree of 1."
        )
    for index, tensor in zip(floats, _Attach.apply(link, *(leaves[each] for each in floats)), strict=True):
        leaves[index] = tensor
    return unflatten(layout, leaves)


class _Attach(torch.autograd.Function):
    """Returns the tensors unchanged, such that the backward of any of them reaches the link."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(link)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return None, *gradients
