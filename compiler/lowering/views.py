"""Gives a tensor an expression after a write to another view of its memory.

So targets can still be counted after `labels[row][:length] = -100`.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from stagecut.compiler.lowering.expressions import Expression
from stagecut.compiler.lowering.script import Role
from stagecut.compiler.structure import Slot, flatten


@dataclass(eq=False)
class _Memory:
    #: That of the tensor which the first view was taken of.
    value: Expression
    #: The count of writes to the storage for which it holds.
    writes: int
    roles: list[Role] = field(default_factory=list)


@dataclass(frozen=True)
class View:
    memory: _Memory
    #: For each element, its number in the memory. Values may decide that, as in `labels[:length]`.
    places: Expression

    @classmethod
    def whole(cls, value: Expression, writes: int, role: Role) -> "View":
        return cls(_Memory(value, writes, [role]), _of(_numbered, value))

    def part(self, result: Expression | None, role: Role) -> "View":
        """The `result` of a call that views its first argument, or None if it hands that back."""
        self.memory.roles.append(role)
        if result is None:
            return self
        return View(self.memory, replace(result, parts=(self.places, *result.parts[1:])))

    def is_current(self, writes: int) -> bool:
        return writes == self.memory.writes

    def value(self, writes: int) -> Expression | None:
        return _of(_read, self.memory.value, self.places) if self.is_current(writes) else None

    def write(self, new: Expression, writes: int, role: Role) -> None:
        """`writes` is the count after the call, which may have written nothing."""
        memory = self.memory
        if writes == memory.writes + 1:
            memory.value, memory.writes = _of(_written, memory.value, self.places, new), writes
            for each in memory.roles if role.varies_with else ():
                each.varies_with = tuple(dict.fromkeys((*each.varies_with, *role.varies_with)))


def _of(function: Any, *parts: Expression) -> Expression:
    layout = flatten((tuple(map(Slot, range(len(parts)))), {}))[1]
    return Expression(function, layout, parts, 0, uses_batch=any(each.uses_batch for each in parts))


def _numbered(value: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(value, dtype=torch.long).copy_(torch.arange(value.numel()).view(value.shape))


def _read(whole: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(places, dtype=whole.dtype).copy_(whole.take(places))


def _written(whole: torch.Tensor, places: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return whole.clone().put_(places, new)
