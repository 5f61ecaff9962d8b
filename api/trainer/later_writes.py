"""Finds what the caller writes to weights and buffers between a call and its backward pass.

Autograd keeps the activations of the old values. Of the tensors themselves it keeps no copy: it raises an
error if one that it needs has another version, and else reads what is there by then, as after `.data`.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from stagecut.compiler.private.tensors import has_values
from stagecut.compiler.python_state.holders import Holder
from stagecut.compiler.python_state.ledger import Change, differences
from stagecut.trainer.tensor_holders import Checksum, Contents, Values, own_part

#: The bytes that a call's copies may take on a rank. The largest tensors get a checksum instead.
_ROOM = 64 << 20


class Written(NamedTuple):
    #: Those that the repeat must take back, besides what `ModelState` has copied itself.
    changes: list[Change]
    #: The ids of the tensors whose new values the plain model's backward pass would read.
    unnoticed: set[int]
    #: Why the call cannot be repeated.
    problem: str | None


class LaterWrites:
    """Make it as the first run ends."""

    def __init__(self, tensors: Iterable[tuple[torch.Tensor, str]], states: Mapping[Holder, Any]) -> None:
        """`tensors` come with their names. `states` are those of the holders that there are already."""
        copied: dict[Holder, Any] = {each: old for each, old in states.items() if isinstance(each, Values)}
        self._names: dict[Holder, str] = {}
        known, room = {id(each.value): each for each in copied}, _ROOM
        sized = [(own.nbytes, each, name) for each, name in tensors if has_values(own := own_part(each))]
        for size, tensor, name in sorted(sized, key=operator.itemgetter(0)):
            if id(tensor) not in known:
                room -= size
                known[id(tensor)] = holder = (Values if room >= 0 else Checksum)(tensor)
                self._names[holder] = name
            known[id(tensor)].names.add(name.rpartition(".")[2])
        self._states = copied | {each: each.read() for each in self._names}
        self._traces = {each: each.trace() for each in self._states if isinstance(each, Contents)}

    def find(
        self, is_read: Callable[[Holder], bool], apart: Collection[int], recomputes: Callable[[], bool]
    ) -> Written:
        """`apart` has the ids of the weights of which the modules compute with a copy."""
        changes, unnoticed, problem = [], set(), None
        for change in (each for each in differences(self._states) if is_read(each.holder)):
            holder = change.holder
            assert isinstance(holder, Contents)
            (version, memory), (old_version, old_memory) = holder.trace(), self._traces[holder]
            is_counted = version != old_version
            can_follow = memory == old_memory and not recomputes() and id(holder.value) not in apart
            if not is_counted and (can_follow or holder in self._names):
                unnoticed.add(id(holder.value))
            if name := self._names.get(holder):
                changes.append(change)
                start = f"{name} has changed between a call of the model and its backward pass"
                if isinstance(holder, Checksum):
                    problem = (
                        f"{start}, which repeats the call, and there is no room for a copy of its old "
                        "values. Make that change before the call, or in a callback between steps."
                    )
                elif not (is_counted or can_follow):
                    problem = (
                        f"{start}, through `.data`, so autograd would mix its old and new values. Write to "
                        "it in place under torch.no_grad(), or in a callback between steps."
                    )
        return Written(changes, unnoticed, problem)
