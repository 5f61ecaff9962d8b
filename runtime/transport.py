"""Moves values between pieces, and their gradients back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from stagecut.compiler.nodes import TensorSpec
from stagecut.compiler.pieces import spec_of
from stagecut.compiler.schedules import Exchange, Transfer
from stagecut.runtime.failures import FailureWatch
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.steps import Job

#: Sends that may be in flight before the oldest is waited for and its memory freed.
_SEND_WINDOW = 4
_JOIN_BYTES = 1 << 16
Values = list[torch.Tensor | None]


@dataclass
class _Message:
    peer: int
    tensors: list[torch.Tensor]
    #: What the device sends or receives: memory that holds `tensors`.
    buffers: list[torch.Tensor]
    #: For gradients, which of them exist.
    present: torch.Tensor | None = None
    #: What goes from host to host, so that reading it waits for no GPU.
    host_buffer: torch.Tensor | None = None
    works: list[Any] = field(default_factory=list)


class Transport:
    """The transfers of one step. Those between two pieces of this rank are only handed over."""

    def __init__(
        self, mesh: Mesh, watch: FailureWatch, piece_stages: Sequence[int], jobs: Sequence[Job]
    ) -> None:
        self._mesh, self._watch, self._jobs = mesh, watch, jobs
        self._ranks = [mesh.rank_of(stage) for stage in piece_stages]
        self._outbox: dict[Transfer, Values] = {}
        self._inbox: dict[Transfer, _Message] = {}
        self._sent: dict[Transfer, _Message] = {}

    def put(self, transfer: Transfer, values: Values) -> None:
        self._outbox[transfer] = values

    def take(self, transfer: Transfer, action: object) -> Values:
        if transfer in self._outbox:
            return self._outbox.pop(transfer)
        message = self._inbox.pop(transfer)
        self._wait(message, action)
        if transfer.backward and (answered := self._sent.pop(transfer._replace(backward=False), None)):
            self._wait(answered, action)
        specs = self._specs(transfer)
        present = [True] * len(specs) if message.present is None else message.present.tolist()
        return [
            spec.from_memory_order(tensor) if exists else None
            for spec, tensor, exists in zip(specs, message.tensors, present, strict=True)
        ]

    def post(self, exchange: Exchange) -> None:
        posted: list[tuple[Any, Transfer, _Message]]
        posted = [(dist.isend, each, self._message(each, sending=True)) for each in exchange.sends]
        posted += [(dist.irecv, each, self._message(each, sending=False)) for each in exchange.receives]
        operations, owners = [], []
        for operation, transfer, message in posted:
            for tensor in message.buffers:
                if tensor.numel():
                    operations.append(dist.P2POp(operation, tensor, message.peer, self._mesh.pipeline_group))
                    owners.append(message)
            if message.host_buffer is not None:
                message.works.append(
                    operation(message.host_buffer, message.peer, group=self._mesh.host_group)
                )
            if operation is dist.irecv:
                self._inbox[transfer] = message
            else:
                self._sent[transfer] = message
        works = dist.batch_isend_irecv(operations) if operations else []
        for index, owner in enumerate(owners):
            # NCCL gives one handle for the whole batch, and Gloo one for each operation.
            owner.works.append(works[index if len(works) == len(owners) else 0])

    def settle(self, keep: int = _SEND_WINDOW) -> None:
        """The order of exchanges was checked to be safe even if every earlier one is waited for."""
        while len(self._sent) > keep:
            oldest = next(iter(self._sent))
            self._wait(self._sent.pop(oldest), oldest)

    def _wait(self, message: _Message, action: object) -> None:
        self._watch.note(action, message.peer)
        for work in message.works:
            work.wait()

    def _specs(self, transfer: Transfer) -> list[TensorSpec]:
        nodes = self._jobs[transfer.microbatch].variant.pieces[transfer.source].sends.get(transfer.target, [])
        return [spec for spec in map(spec_of, nodes) if spec.requires_grad or not transfer.backward]

    def _message(self, transfer: Transfer, sending: bool) -> _Message:
        specs, device = self._specs(transfer), self._mesh.device
        peer = self._ranks[transfer.target if sending != transfer.backward else transfer.source]
        if sending:
            values = self._outbox.pop(transfer, [])
            tensors = [_stored(value, spec, device) for value, spec in zip(values, specs, strict=True)]
            flags = [value is not None for value in values]
        else:
            tensors = [torch.empty(spec.stored_shape, dtype=spec.dtype, device=device) for spec in specs]
            flags = [False] * len(specs)
        if not transfer.backward or not specs:
            return _Message(peer, tensors, tensors)
        present = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        if device.type != "cpu" or tensors[-1].nbytes > _JOIN_BYTES:
            return _Message(peer, tensors, tensors, present, present)
        # A message costs more than copying a small gradient, so the flags ride at the end of the last one.
        last = tensors[-1]
        joined = torch.cat([last.view(-1), present.to(last.dtype)])
        unpacked = [*tensors[:-1], joined[: last.numel()].view_as(last)]
        return _Message(peer, unpacked, [*tensors[:-1], joined], joined[last.numel() :])


def _stored(value: torch.Tensor | None, spec: TensorSpec, device: torch.device) -> torch.Tensor:
    if value is None:
        return torch.zeros(spec.stored_shape, dtype=spec.dtype, device=device)
    ordered = value.permute(spec.memory_order) if spec.memory_order else value
    return ordered.to(device, non_blocking=True).contiguous()
