"""A change to Python state or to a tensor, in a form that another rank can repeat."""

import enum
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagecut.compiler.private.tensors import has_values, version_of
from stagecut.compiler.python_state import holders
from stagecut.compiler.python_state.contents import holder_of
from stagecut.compiler.python_state.holders import ABSENT, Holder
from stagecut.compiler.python_state.iterators import Position
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.walk import IMMUTABLE
from stagecut.compiler.structure import parts_of
from stagecut.runtime.sharding.collectives import flat_bytes

_BUILT_IN = (tuple, list, dict, set, frozenset, deque, OrderedDict, defaultdict, types.SimpleNamespace, slice)


class Edit(NamedTuple):
    subject: Any
    #: The name of an attribute, `...` for what a list has gained at its end, or None for all that it holds.
    key: Any
    #: Empty if the attribute was deleted.
    new: tuple[Any, ...]

    @classmethod
    def of(cls, change: Change) -> "Edit":
        if change.is_log and change.holder.can_redo:
            return cls(change.holder.value, ..., (change.new[len(change.old) :],))
        new = change.new if change.key is None else change.new.get(change.key, ABSENT)
        return cls(change.holder.value, change.key, () if new is ABSENT else (new,))

    def apply(self) -> None:
        subject, key = self.subject, self.key
        new: Any = self.new[0] if self.new else ABSENT
        if isinstance(subject, Tensor):
            _overwrite(subject, new)
        elif key is ...:
            subject.extend(new)
        elif key is None:
            (holder_of(subject, in_full=True) or Position(subject)).write(new, holders.WHOLE)
        else:
            _attributes_of(subject, key).write({key: new}, [key])


def adopt(table: dict[str, Any], name: str, value: Any) -> None:
    """In place if it can, since other places may hold the same object."""
    old = table.get(name)
    if isinstance(old, Tensor) and has_values(old) and has_values(value) and old.shape == value.shape:
        _overwrite(old, value)
    elif type(old) is type(value) and (holder := holder_of(value, in_full=True)):
        Edit(old, None, (holder.read(),)).apply()
    else:
        table[name] = value


def _attributes_of(subject: Any, key: str) -> Holder:
    if isinstance(subject, dict):
        return holders.Attributes(subject)
    is_space = isinstance(subject, type | types.ModuleType)
    return holders.LibraryAttribute(subject, key) if is_space else holders.Slots(subject)


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        tensor.data = values
    elif tensor.is_inference():
        with torch.inference_mode():
            tensor.copy_(values)
    else:
        tensor.detach().copy_(values)


class Writes:
    """Tells whether a tensor has been written to."""

    def __init__(self, tensor: Tensor, uncounted: bool) -> None:
        """No version counts a write to an inference tensor, or an `uncounted` one through `.data`."""
        self.tensor, self._version = tensor, version_of(tensor)
        by_value = (uncounted or tensor.is_inference()) and has_values(tensor)
        self._copy = tensor.detach().clone() if by_value else None

    def happened(self) -> bool:
        tensor, old = self.tensor, self._copy
        if version_of(tensor) != self._version:
            return True
        return old is not None and not (
            old.shape == tensor.shape and flat_bytes(old).equal(flat_bytes(tensor))
        )


def is_data(value: Any) -> bool:
    """Whether it holds no other object, and travels as it is."""
    is_numbers = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
    return type(value) in IMMUTABLE or is_numbers or isinstance(value, complex | range | enum.Enum)


def is_built_in(value: Any) -> bool:
    return type(value) in _BUILT_IN


def held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, set | frozenset | deque):
        return value
    keys, items, attributes = parts_of(value)
    return [*(keys or ()), *items, *(each for _, each in attributes)]


def objects_in(values: Iterable[Any], is_old: Callable[[Any], bool]) -> Iterator[Any]:
    """All that these hold, short of what is inside a tensor or an object that `is_old`."""
    found, seen = list(values), set()
    for each in found:
        if type(each) not in IMMUTABLE and id(each) not in seen:
            seen.add(id(each))
            yield each
            is_closed = is_data(each) or isinstance(
                each, Tensor | type | types.FunctionType | types.ModuleType
            )
            found += () if is_closed or is_old(each) else held_by(each)
