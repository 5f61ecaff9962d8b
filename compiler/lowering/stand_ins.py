"""The tensors without values that a rehearsal answers with, and the values of those that it keeps."""

import copy
import functools
import gc
import weakref

import torch
from torch import nn

from stagecut.compiler.graph.primitives import mark_pending, set_carry
from stagecut.compiler.lowering.outcome import Outcome
from stagecut.compiler.lowering.pending import mark_as_elsewhere
from stagecut.compiler.lowering.script import Line, Role, Script
from stagecut.compiler.private.dispatch import FakeTensor, FakeTensorMode

_META = torch.device("meta")


class _SeemsFake(FakeTensor):
    tolist = torch.Tensor.tolist


class StandIns:
    def __init__(self, script: Script) -> None:
        self._script = script
        #: The tensor that has each role in this run. For the model's own state, that is the real one.
        self.tensors: dict[Role, torch.Tensor] = {}
        #: The first line of the graph itself that gave each.
        self.makers: dict[Role, Line] = {}
        self._devices: dict[int, torch.device] = {}

    def of(self, roles: tuple[Role, ...]) -> list[torch.Tensor]:
        return [self.tensors[role] if role in self.tensors else self._new(role) for role in roles]

    def _new(self, role: Role) -> torch.Tensor:
        tensor = torch.empty(role.shape, dtype=role.dtype, device=_META)
        if role.seems_fake:
            tensor = _SeemsFake(self._fake_mode, tensor, self._script.device)
        if role.device:
            self._devices[id(tensor)] = role.device
        self.tensors[role] = tensor
        return tensor

    @functools.cached_property
    def _fake_mode(self) -> FakeTensorMode:
        return FakeTensorMode()

    def made(self) -> dict[Role, torch.Tensor]:
        """Those that this run has made, or had from the batch."""
        return {role: each for role, each in self.tensors.items() if not role.name and role.outside is None}

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        if id(tensor) in self._devices:
            return self._devices[id(tensor)]
        return self._script.device if tensor.is_meta or isinstance(tensor, nn.Parameter) else tensor.device

    def dummy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A pure result depends on no more of a stand-in than its shape and dtype."""
        if type(tensor) is torch.Tensor and not tensor.is_meta:
            return tensor
        role = next(role for role, each in self.tensors.items() if each is tensor)
        return torch.empty((), dtype=role.dtype, device=self.device_of(tensor)).expand(role.shape)

    def hand_over(self, outcome: Outcome, batch: list[torch.Tensor], computed: bool) -> None:
        """Gives each one that the Python has kept its value, or has the graph do that later."""
        filled = {id(each) for each in outcome.given.values()}
        for role, tensor in self._survivors(filled).items():
            if role in self._script.batch and role not in self.makers:
                value = batch[self._script.batch.index(role)].to(self.device_of(tensor), non_blocking=True)
                torch.utils.swap_tensors(tensor, value.detach())
            elif role.pure and not computed and id(tensor) not in filled:
                outcome.caches = True
            else:
                mark_pending(tensor)
                mark_as_elsewhere(tensor)
                outcome.hands_over = True
                carry, maker = self._script.carriable.get(role), self.makers.get(role)
                if carry and maker and maker.site in self._script.lessons.carried:
                    set_carry(tensor, copy.copy(carry))
                if id(tensor) not in filled and role in self.makers:
                    outcome.kept.add(self.makers[role].site)
                    outcome.note(f"the code keeps a result of {self.makers[role].site[2]}")

    def _survivors(self, expected: set[int]) -> dict[Role, torch.Tensor]:
        references = {role: weakref.ref(each) for role, each in self.made().items() if each.is_meta}
        self.tensors.clear()
        if any(each() is not None and id(each()) not in expected for each in references.values()):
            gc.collect(0)
        return {role: tensor for role, each in references.items() if (tensor := each()) is not None}
