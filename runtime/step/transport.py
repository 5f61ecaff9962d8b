"""Moves values between pieces, and their gradients back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import TensorSpec
from stagecut.compiler.schedules import Exchange, Transfer
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.step.steps import MicrobatchRun

#: Sends that may be in flight before the oldest is waited for and its memory freed.
_SEND_WINDOW = 4
Values = list[torch.Tensor | None]


@dataclass
class _Message:
    peer: int
    tensors: list[torch.Tensor]
    on_device: list[torch.Tensor]
    #: What goes from host to host, so that reading it waits for no GPU.
    on_host: list[torch.Tensor]
    #: For gradients, which of them exist.
    present: torch.Tensor | None = None
    works: list[Any] = field(default_factory=list)


class Transport:
    """The transfers of one step. Those between two pieces of this rank are only handed over."""

    def __init__(
        self, mesh: Mesh, watch: FailureWatch, piece_stages: Sequence[int], runs: Sequence[MicrobatchRun]
    ) -> None:
        self._mesh, self._watch, self._runs = mesh, watch, runs
        self._ranks = [mesh.rank_of(stage) for stage in piece_stages]
        self._outbox: dict[Transfer, Values] = {}
        self._inbox: dict[Transfer, _Message] = {}
        self._sent: dict[Transfer, _Message] = {}

    def is_local(self, piece: int) -> bool:
        return self._ranks[piece] == self._mesh.rank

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
                posted += [(operation, tensor, message) for tensor in message.on_device if tensor.numel()]
                message.works += [
                    operation(tensor, message.peer, group=self._mesh.host_group)
                    for tensor in message.on_host
                    if tensor.numel()
                ]
        for (_, _, message), work in zip(posted, self._start(posted), strict=True):
            message.works.append(work)

    def _start(self, posted: list[tuple[Any, torch.Tensor, _Message]]) -> list[Any]:
        group = self._mesh.pipeline_group
        # Even a lone operation is a batch, or NCCL would give it another communicator.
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
        crossing = self._runs[transfer.microbatch].variant.crossing
        return crossing.get((transfer.source, transfer.target, transfer.backward), [])

    def _message(self, transfer: Transfer, sending: bool) -> _Message:
        specs, device = self._specs(transfer), self._mesh.device
        peer = self._ranks[transfer.target if sending != transfer.backward else transfer.source]
        values = self._outbox.pop(transfer, []) if sending else [None] * len(specs)
        if not transfer.backward and any(
            each is not None and each.layout != torch.strided for each in values
        ):
            raise StagecutError(
                f"A sparse tensor would go from piece {transfer.source} to piece {transfer.target}. Build it "
                "from its indices and values in each block that uses it, or cut elsewhere."
            )
        tensors = [
            _stored(value, spec, device) if sending else _room_for(spec, device)
            for value, spec in zip(values, specs, strict=True)
        ]
        on_device = [each for each, spec in zip(tensors, specs, strict=True) if not spec.on_host]
        on_host = [each for each, spec in zip(tensors, specs, strict=True) if spec.on_host]
        if not transfer.backward or not specs:
            return _Message(peer, tensors, on_device, on_host)
        present = torch.tensor([value is not None for value in values], dtype=torch.uint8, device="cpu")
        return _Message(peer, tensors, on_device, [*on_host, present], present)


def _room_for(spec: TensorSpec, device: torch.device) -> torch.Tensor:
    return torch.empty(spec.stored_shape, dtype=spec.dtype, device=spec.device_for(device))


def _stored(value: torch.Tensor | None, spec: TensorSpec, device: torch.device) -> torch.Tensor:
    if value is None:
        return _room_for(spec, device).zero_()
    # A conjugate or negation may be only a flag on the tensor, and a gradient may be sparse.
    value = value.to_dense().resolve_conj().resolve_neg()
    ordered = value.permute(spec.memory_order) if spec.memory_order else value
    return ordered.to(spec.device_for(device), non_blocking=not spec.on_host).contiguous()
