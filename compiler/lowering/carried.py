"""Tensors that the glue keeps in one forward call and reads in a later one, such as a running sum.

Such a value is *carried*: it stays on the piece that computed it, which runs its microbatches in order.
"""

import gc
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import fx

from stagecut.compiler.errors import Reason
from stagecut.compiler.graph.nodes import NodeInfo, is_under, join_path
from stagecut.compiler.graph.primitives import Boxed, Carry, carried
from stagecut.compiler.graph.state_names import unnamed
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.scribe import Scribe, Tracing
from stagecut.compiler.lowering.script import Line, Role, Script, Site
from stagecut.compiler.model.blocks import find_blocks
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.tensors import base_of, storage_id
from stagecut.compiler.python_state.names import acts
from stagecut.compiler.structure import tensors_in

_READS = "it reads a tensor that an earlier forward call kept"
_LATE_WRITES = "and its backward pass writes to tensors"


class CarriedTensors:
    def __init__(self, trace: Tracing, scribe: Scribe, lasting: Collection[int]) -> None:
        """`lasting` has the storages of weights, buffers and the like."""
        self._trace, self._scribe, self._lessons, self._lasting = trace, scribe, scribe.lessons, lasting
        #: The sites that gave each tensor of the first of two runs.
        self._sites: dict[Role, list[Site]] = defaultdict(list)
        #: The call that has kept it, and why it cannot be carried.
        self._kept: dict[Role, tuple[Line, str | None]] = {}
        #: The carried tensors that it has read, with the line.
        self._read: list[tuple[torch.Tensor, Role, str]] = []

    def learn(self, script: Script) -> None:
        """After a run. Only code around blocks is worth opening, and any other module becomes a leaf."""
        kept = {self._scribe.role(each): (line, each) for line in script.calls() for each in _stored_by(line)}
        if not (kept or self._read):
            return
        writes_late = any(map(acts, Reach.of_backward(script.in_backward, script).functions))
        for tensor, role, source in self._read:
            if cause := _LATE_WRITES if writes_late else self._why_misread(tensor, role, script):
                self._lessons.whole.setdefault("", f"{_READS} ({source}), {cause}")
        for line in script.lines:
            for role in line.results:
                self._sites[role].append(line.site)
        gc.collect(0)
        blocks = find_blocks(self._trace.fake_model.skeleton, (), Counter())
        for role, (line, tensor) in kept.items():
            if role in script.batch and not self._sites[role] and self._trace.writes[storage_id(tensor)]:
                cause = f"it keeps a tensor of the batch, and writes to a view of it ({line.call.source})"
                self._lessons.whole.setdefault("", Reason.of(cause, "Keep a `.clone()`."))
            holds_blocks = any(each != line.path and is_under(each, line.path) for each in blocks)
            if line.kind == "module" and (holds_blocks or not line.path):
                cause = _LATE_WRITES if writes_late else self._why_no_copy(tensor, role, line, kept)
                self._kept[role] = line, cause
                if not cause:
                    script.carriable[role] = Carry(line.path, tensor.is_contiguous())

    def _why_no_copy(
        self, tensor: torch.Tensor, role: Role, keeper: Line, kept: Collection[Role]
    ) -> str | None:
        """Why a copy, which the piece makes, would not do."""
        trace, key = self._trace, storage_id(tensor)
        # A view holds its base, though nothing else may.
        others = [
            each
            for each in trace.views_of(tensor)
            if each.tensor() is not base_of(tensor) or each.role in kept
        ]
        if tensor.requires_grad:
            return "with its gradient"
        if role.device or tensor.layout != torch.strided:
            return "which is sparse or on another device"
        if trace.tracked(tensor).dynamic or tensor.shape != role.shape:
            return "whose shape changes"
        if key in self._lasting or len(others) > 1:
            return "which shares its memory"
        return (
            "which loss= writes to"
            if trace.writes[key] != self._scribe.writes_by.get(keeper, trace.writes)[key]
            else None
        )

    def _why_misread(self, tensor: torch.Tensor, role: Role, script: Script) -> str | None:
        if tensor.shape != role.shape or not tensor.is_contiguous():
            return "and changes its shape in place"
        asks = script.calls()[0].call.all_names & {"is_contiguous", "stride", "as_strided"}
        is_dense = role.carry is None or role.carry.is_dense
        return (
            "which is a slice" if not is_dense and (asks or self._trace.writes[storage_id(tensor)]) else None
        )

    def read_in_second_run(self, role: Role) -> None:
        """Of a fake tensor that this run has not made."""
        frame, lessons = self._trace.frame, self._lessons
        keeper, cause = self._kept.get(role, (None, None))
        is_readable = keeper is not None and not cause and self._may_read(keeper.path)
        if role not in self._sites:
            frame.give_up(
                f"it uses a tensor that no recorded call has made ({self._trace.own_line()}), such as a "
                "result of TorchScript, of `Variable` or of another thread, or one from inside a leaf"
            )
        elif keeper and is_readable and lessons.opens_state:
            lessons.rehearsed.update(filter(None, (each.path for each in keeper.outward())))
            lessons.carried.update(self._sites[role])
        else:
            lessons.closed_state |= is_readable
            frame.give_up(self._reason() + (f", {cause}" if cause else ""))

    def read(self, tensor: torch.Tensor, role: Role, details: NodeInfo) -> fx.Node:
        """Of one that an earlier microbatch has kept."""
        trace, carry, source = self._trace, role.carry, self._trace.own_line()
        assert carry is not None
        if not self._may_read(carry.path):
            self.keep_whole()
        self._read.append((tensor, role, source))
        name = join_path(trace.frame.origin.path, unnamed("kept", id(role)))
        details.effects = replace(details.effects, state=(*details.effects.state, name))
        return trace.emit("call_function", carried, (Boxed(role.given), carry.piece, source), {}, details)

    def keep_whole(self) -> None:
        self._lessons.whole.setdefault("", self._reason())

    def _may_read(self, keeper: str) -> bool:
        """Code that runs itself, or runs again in the backward pass, would find another microbatch's."""
        reader, trace = self._scribe.current, self._trace
        is_glue = not (trace.frame.opaque or trace.context().recompute)
        return is_glue and reader is not None and (reader.kind, reader.path) == ("module", keeper)

    def _reason(self) -> str:
        return f"{_READS} ({self._trace.own_line()})"


def _stored_by(line: Line) -> list[torch.Tensor]:
    gained = [each.holder.gained(each.old, each.new, each.key) for each in line.call.changes]
    return [each for each in tensors_in(gained) if isinstance(each, FakeTensor)]
