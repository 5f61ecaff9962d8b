"""Finds the tensors that the glue keeps in one forward call and reads in a later one, such as a running sum.

Such a value is *carried*: it stays on the piece that computed it, which runs its microbatches in order.
"""

from collections import Counter, defaultdict

import torch

from stagecut.compiler.lowering.script import Lessons, Line, Role, Script, Site
from stagecut.compiler.private.tensors import storage_id


class CarriedTensors:
    """Of one trace."""

    def __init__(self, lessons: Lessons) -> None:
        self._lessons = lessons
        #: All that the first of two runs has made.
        self.earlier: set[Role] = set()
        #: What the first of two runs has kept: the call that kept it, and the sites that gave it.
        self._offered: dict[Role, tuple[Line, list[Site]]] = {}

    def offer(self, script: Script, kept: dict[Role, tuple[Line, torch.Tensor]]) -> None:
        """Between two runs. `kept` has each tensor that a call has stored, other than lasting ones' views."""
        self.earlier = {*script.batch, *(role for line in script.lines for role in line.results)}
        makers: dict[Role, list[Site]] = defaultdict(list)
        for line in script.lines:
            for role in kept.keys() & line.results:
                makers[role].append(line.site)
        # The piece keeps a copy, which has neither a gradient nor another tensor's memory.
        memory = Counter(storage_id(tensor) for _, tensor in kept.values())
        self._offered = {
            role: (line, makers[role])
            for role, (line, tensor) in kept.items()
            if memory[storage_id(tensor)] == 1 and not (tensor.requires_grad or role.device)
            if role in self.earlier
        }

    def accept(self, role: Role, reader: Line | None) -> bool:
        """Whether this call may read the tensor. One that runs itself would find another microbatch's."""
        lessons = self._lessons
        if reader is None or reader.kind != "module":
            return False
        if role.carry:
            return role.carry.path == reader.path
        keeper, sites = self._offered.get(role, (None, []))
        if keeper is None or keeper.path != reader.path:
            return False
        if not lessons.opens_state:
            lessons.closed_state = True
            return False
        lessons.rehearsed.update(filter(None, (each.path for each in keeper.outward())))
        lessons.carried.update(dict.fromkeys(sites, keeper.path))
        return True
