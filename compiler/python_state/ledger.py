"""Keeps the earlier states of holders, to tell what has changed and to undo it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from stagecut.compiler.python_state import contents, holders
from stagecut.compiler.python_state.holders import Holder
from stagecut.compiler.structure import tensors_in


@dataclass(frozen=True)
class Change:
    holder: Holder
    key: Any
    old: Any
    new: Any

    @property
    def names(self) -> set[str]:
        """Code that names none of these cannot tell that it happened."""
        return {self.key, *self.holder.names} if isinstance(self.key, str) else self.holder.names

    @property
    def place(self) -> tuple[int, Any]:
        """The same for every journal that watches it."""
        return id(self.holder.value), self.key

    @property
    def is_log(self) -> bool:
        """Whether it only adds to a list."""
        if not isinstance(self.holder.value, list):
            return False
        return isinstance(self.old, int) or holders.identical(self.old, self.new[: len(self.old)])

    def holds(self, wanted: Callable[[torch.Tensor], bool]) -> bool:
        return any(map(wanted, tensors_in(self.holder.gained(self.old, self.new, self.key))))

    def undo(self) -> None:
        self.holder.write(self.old, (self.key,))

    def redo(self) -> None:
        self.holder.write(self.new, (self.key,))


class Ledger:
    def __init__(self) -> None:
        #: Each holder's state when it was found, and when `take` last looked.
        self._first: dict[Holder, Any] = {}
        self._last: dict[Holder, Any] = {}
        self._holders: dict[tuple[int, Any], Holder] = {}

    def watches(self, holder: Holder) -> bool:
        return any((id(holder.value), role) in self._holders for role in (Holder, dict, type, object))

    def holders(self) -> Mapping[Any, Holder]:
        """By a key that is the same in every ledger."""
        return self._holders

    def take(self) -> list[Change]:
        """What has changed since the last call."""
        changes = differences(self._last)
        self._last.update((change.holder, change.new) for change in changes)
        return changes

    def changes(self) -> list[Change]:
        return differences(self._first)

    def undo(self) -> None:
        self.restore(self._first)

    def snapshot(self) -> dict[Holder, Any]:
        """Leaves out `lru_cache`s, which cannot be given entries back."""
        return {holder: holder.read() for holder in self._first if not isinstance(holder, contents.Cache)}

    def restore(self, snapshot: dict[Holder, Any]) -> None:
        for change in differences(snapshot):
            change.undo()
        self._last.update(snapshot)

    def _add(self, holder: Holder, role: Any) -> Holder:
        key = (id(holder.value), role)
        if key not in self._holders:
            self._holders[key] = holder
            self._first[holder] = self._last[holder] = holder.read()
        return self._holders[key]


def differences(states: dict[Holder, Any]) -> list[Change]:
    changes = []
    for holder, old in list(states.items()):
        new = holder.read()
        if keys := holder.changed(old, new):
            changes += [Change(holder, key, old, new) for key in keys]
    return changes
