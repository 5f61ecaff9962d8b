"""Moves values between pieces, and their gradients back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from stagecut.compiler.nodes import TensorSpec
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
        posted: list[tuple[Any, torch.Tensor, _Message]] = []
        for operation, transfers, box in (
            (dist.isend, exchange.sends, self._sent),
            (dist.irecv, exchange.receives, self._inbox),
        ):
            for transfer in transfers:
                message = box[transfer] = self._message(transfer, sending=operation is dist.isend)
                posted += [(operation, tensor, message) for tensor in message.buffers if tensor.numel()]
                if message.host_buffer is not None:
                    message.works.append(
                        operation(message.host_buffer, message.peer, group=self._mesh.host_group)
                    )
        for (_, _, message), work in zip(posted, self._start(posted), strict=True):
            message.works.append(work)

    def _start(self, posted: list[tuple[Any, torch.Tensor, _Message]]) -> list[Any]:
        group = self._mesh.pipeline_group
        # A batch only matters between several operations, but NCCL gives a lone one another communicator.
        if self._mesh.device.type == "cpu" and len(posted) == 1:
            operation, tensor, message = posted[0]
            return [operation(tensor, message.peer, group=group)]
        operations = [dist.P2POp(operation, tensor, each.peer, group) for operation, tensor, each in posted]
        works = dist.batch_isend_irecv(operations) if operations else []
        # NCCL gives one handle for the whole batch, and Gloo one for each operation.
        return works if len(works) == len(posted) else works[:1] * len(posted)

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
        crossing = self._jobs[transfer.microbatch].variant.crossing
        return crossing.get((transfer.source, transfer.target, transfer.backward), [])

    def _message(self, transfer: Transfer, sending: bool) -> _Message:
        specs, device = self._specs(transfer), self._mesh.device
        peer = self._ranks[transfer.target if sending != transfer.backward else transfer.source]
        values = self._outbox.pop(transfer, []) if sending else [None] * len(specs)
        tensors = [
            _stored(value, spec, device) if sending else _room_for(spec, device)
            for value, spec in zip(values, specs, strict=True)
        ]
        if not transfer.backward or not specs:
            return _Message(peer, tensors, tensors)
        flags, last = [value is not None for value in values], tensors[-1]
        if not last.is_cpu or last.nbytes > _JOIN_BYTES:
            present = torch.tensor(flags, dtype=torch.uint8, device="cpu")
            return _Message(peer, tensors, tensors, present, present)
        # A message costs more than copying a small gradient, so the flags ride at the end of the last one.
        if sending:
            return _Message(peer, [], [*tensors[:-1], torch.cat([last.view(-1), last.new_tensor(flags)])])
        joined = last.new_empty(last.numel() + len(flags))
        gradient, present = joined.split_with_sizes([last.numel(), len(flags)])
        return _Message(peer, [*tensors[:-1], gradient.view_as(last)], [*tensors[:-1], joined], present)


def _room_for(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    return torch.empty(spec.stored_shape, dtype=spec.dtype, device=device)


def _stored(value: torch.Tensor | None, spec: TensorSpec, device: torch.device) -> torch.Tensor:
    if value is None:
        return torch.zeros(spec.stored_shape, dtype=spec.dtype, device=device)
    ordered = value.permute(spec.memory_order) if spec.memory_order else value
    return ordered.to(device, non_blocking=True).contiguous()
