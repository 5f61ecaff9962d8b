"""Tensors that the glue keeps in one forward call and reads in a later one, such as a running sum.

Such a value is *carried*: it stays on the piece that computed it, which runs its microbatches in order.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import fx

from stagecut.compiler.errors import Reason
from stagecut.compiler.graph.nodes import NodeInfo, is_under, join_path
from stagecut.compiler.graph.primitives import Boxed, carried
from stagecut.compiler.graph.state_names import unnamed
from stagecut.compiler.lowering.scribe import Scribe, Tracing
from stagecut.compiler.lowering.script import Line, Role, Script, Site
from stagecut.compiler.model.blocks import find_blocks
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.structure import tensors_in


class CarriedTensors:
    def __init__(self, trace: Tracing, scribe: Scribe, lasting: Collection[int]) -> None:
        """`lasting` has the storages of weights, buffers and the like."""
        self._trace, self._scribe, self._lessons, self._lasting = trace, scribe, scribe.lessons, lasting
        #: The sites that gave each tensor of the first of two runs, and the call that may read it again.
        self._sites: dict[Role, list[Site]] = defaultdict(list)
        self._keepers: dict[Role, Line] = {}

    def offer(self, script: Script) -> None:
        """Between two runs. Only code around blocks is worth opening. Any other module becomes a leaf."""
        for line in script.lines:
            for role in line.results:
                self._sites[role].append(line.site)
        kept = {self._scribe.role(each): (line, each) for line in script.calls() for each in _stored_by(line)}
        blocks = find_blocks(self._trace.fake_model.skeleton, (), Counter()) if kept else []
        memory = Counter(storage_id(tensor) for _, tensor in kept.values())
        for role, (line, tensor) in kept.items():
            key = storage_id(tensor)
            if role in script.batch and not self._sites[role] and self._trace.writes[key]:
                cause = f"it keeps a tensor of the batch, and writes to a view of it ({line.call.source})"
                self._lessons.whole.setdefault("", Reason.of(cause, "Keep a `.clone()`."))
            # The piece keeps a copy, which has neither a gradient nor another tensor's memory.
            is_alone = memory[key] == 1 and key not in self._lasting
            has_blocks = any(each != line.path and is_under(each, line.path) for each in blocks)
            if role in self._sites and is_alone and has_blocks and not (tensor.requires_grad or role.device):
                self._keepers[role] = line

    def read_in_second_run(self, role: Role) -> None:
        """Of a fake tensor that this run has not made."""
        frame, lessons, keeper = self._trace.frame, self._lessons, self._keepers.get(role)
        is_readable = keeper is not None and keeper.kind == "module" and self._may_read(keeper.path)
        if role not in self._sites:
            frame.give_up(
                f"it uses a tensor that no recorded call has made ({self._trace.own_line()}), such as a "
                "result of TorchScript, of `Variable` or of another thread"
            )
        elif keeper and is_readable and lessons.opens_state:
            lessons.rehearsed.update(filter(None, (each.path for each in keeper.outward())))
            lessons.carried.update(dict.fromkeys(self._sites[role], keeper.path))
        else:
            lessons.closed_state |= is_readable
            frame.give_up(self._reason())

    def read(self, role: Role, details: NodeInfo) -> fx.Node:
        """Of one that an earlier microbatch has kept."""
        trace, carry = self._trace, role.carry
        assert carry is not None
        if not self._may_read(carry.path):
            self.keep_whole()
        name = join_path(trace.frame.origin.path, unnamed("kept", id(role)))
        details.effects = replace(details.effects, state=(*details.effects.state, name))
        return trace.emit(
            "call_function", carried, (Boxed(role.given), carry.piece, trace.own_line()), {}, details
        )

    def keep_whole(self) -> None:
        self._lessons.whole.setdefault("", self._reason())

    def _may_read(self, keeper: str) -> bool:
        """Code that runs itself, or runs again in the backward pass, would find another microbatch's."""
        reader, trace = self._scribe.current, self._trace
        is_glue = not (trace.frame.opaque or trace.context().recompute)
        return is_glue and reader is not None and (reader.kind, reader.path) == ("module", keeper)

    def _reason(self) -> str:
        return f"it reads a tensor that an earlier forward call kept ({self._trace.own_line()})"


def _stored_by(line: Line) -> list[torch.Tensor]:
    gained = [each.holder.gained(each.old, each.new, each.key) for each in line.call.changes]
    return [each for each in tensors_in(gained) if isinstance(each, FakeTensor)]
