"""Finds what calls on one rank did to their arguments, such as a cache, and repeats it on the others."""

import enum
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.python_state.contents import CACHE, holder_of
from stagecut.compiler.python_state.holders import Holder, Slots
from stagecut.compiler.python_state.ledger import differences
from stagecut.compiler.structure import tensors_in
from stagecut.runtime.generation.edits import Edit, Writes
from stagecut.runtime.generation.remote import StandIn

_PLAIN = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}
_NOT_ENTERED = (Tensor, nn.Module, type, enum.Enum, types.FunctionType, types.MethodType, types.ModuleType)
#: What these lead to may differ between ranks, so it is state like a hook's.
_CODE = (
    nn.Module,
    types.FunctionType,
    types.MethodType,
    types.BuiltinMethodType,
    functools.partial,
    CACHE,
    Iterator,
)
_MISSING = object()
#: A dict, a list, or an object's attributes.
Table = Any


def _tables_of(value: Any) -> list[Table]:
    if type(value) in _PLAIN or isinstance(value, _NOT_ENTERED):
        return []
    own = [value] if isinstance(value, dict | list) else []
    return [*own, vars(value)] if hasattr(value, "__dict__") else own


def _items(table: Table) -> Iterable[tuple[Any, Any]]:
    return table.items() if isinstance(table, dict) else enumerate(table)


def replace_tensors(value: Any, replacement: Callable[[Tensor], Tensor], seen: set[int]) -> Any:
    """In place, so that a cache which the caller holds is the one that changes. Only tuples are new."""
    if isinstance(value, Tensor):
        return replacement(value)
    if type(value) is tuple:
        return tuple(replace_tensors(each, replacement, seen) for each in value)
    for table in _tables_of(value):
        if id(table) not in seen:
            seen.add(id(table))
            for key, item in list(_items(table)):
                if (new := replace_tensors(item, replacement, seen)) is not item:
                    table[key] = new
    return value


class Changes(NamedTuple):
    #: A dict, its new items, and the keys that it lost.
    dicts: list[tuple[Table, dict[Any, Any], list[Any]]]
    #: A list, and all that it holds now.
    lists: list[tuple[Table, list[Any]]]
    #: Of tensors, and of any other kind of object.
    edits: list[Edit]
    only_caches: bool

    def apply(self) -> None:
        for table, items, lost in self.dicts:
            for key, item in items.items():
                table[key] = item
            for key in lost:
                table.pop(key, None)
        for table, content in self.lists:
            table[:] = content
        for edit in self.edits:
            edit.apply()


class Arguments:
    """All that some calls were given. Every rank lists the same objects, so a message can name them."""

    def __init__(self, cache_types: tuple[type, ...], runs_here: bool) -> None:
        self.known: list[Any] = []
        #: The functions, modules and iterators among them, and the classes of the other objects.
        self.code: list[Any] = []
        #: Whether any but tensors and caches can be changed.
        self.has_objects = False
        self._cache_types, self._runs_here = cache_types, runs_here
        self._seen: set[int] = set()
        self._tables: list[tuple[Table, Table, bool]] = []
        self._tensors: dict[int, tuple[Tensor, int, bool]] = {}
        self._copies: dict[int, Writes] = {}
        self._states: dict[Holder, Any] = {}

    def add(self, values: Iterable[Any], in_cache: bool = False) -> None:
        for value in values:
            if type(value) in _PLAIN:
                continue
            if isinstance(value, Tensor):
                self._add_tensor(value, in_cache)
            elif isinstance(value, tuple):
                self.add(value, in_cache)
            elif id(value) not in self._seen:
                self._seen.add(id(value))
                self.known.append(value)
                if not in_cache and isinstance(value, _CODE):
                    self.code.append(value)
                    continue
                is_cached = in_cache or isinstance(value, self._cache_types)
                for table in _tables_of(value):
                    self.known.append(table)
                    is_dict = isinstance(table, dict)
                    if self._runs_here:
                        self._tables.append((table, dict(table) if is_dict else list(table), is_cached))
                    self.add(table.values() if is_dict else table, is_cached)
                if not is_cached:
                    self._add_object(value)

    def _add_object(self, value: Any) -> None:
        self.has_objects = True
        if isinstance(value, _NOT_ENTERED) or type(value) in (dict, list):
            return
        self.code.append(type(value))
        # What it has outside its tables, such as an array's numbers or a generator's state.
        contents = None if isinstance(value, dict | list) else holder_of(value, in_full=True)
        if self._runs_here:
            self._states |= {each: each.read() for each in (contents, Slots(value)) if each}
        self.add([*Slots(value).read().values(), *(value if isinstance(value, deque) else ())])

    def _add_tensor(self, tensor: Tensor, in_cache: bool) -> None:
        # Once for each place, since two places may hold one tensor on one rank and two on another.
        self.known.append(tensor)
        if self._runs_here and id(tensor) not in self._tensors and not isinstance(tensor, StandIn):
            self._tensors[id(tensor)] = tensor, version_of(tensor), in_cache
            if tensor.is_inference():
                self._copies[id(tensor)] = Writes(tensor, uncounted=True)

    def expect_uncounted_writes(self) -> None:
        """Before code runs that may write through `.data`."""
        for key in self._tensors.keys() - self._copies.keys():
            self._copies[key] = Writes(self._tensors[key][0], uncounted=True)

    def changes(self, result: Any) -> tuple[Changes, Callable[[Tensor], bool]]:
        """Since each object was added. Also, which tensors are entries of a cache and nothing else."""
        written = {
            key: each for key, (each, before, _) in self._tensors.items() if version_of(each) != before
        }
        for key, writes in self._copies.items():
            if writes.happened():
                written[key] = writes.tensor
        entries = {key for key, each in written.items() if self._tensors[key][2] and _is_entry(each)}
        edits = list(map(Edit.of, differences(self._states)))
        others: list[Any] = [each.new for each in edits]
        edits += [Edit(each, None, (each.detach(),)) for key, each in written.items() if key not in entries]
        changes = Changes([], [], edits, True)
        cached: list[Any] = []
        for table, before, in_cache in self._tables:
            if new := list(_changed(table, before, entries, changes)):
                (cached if in_cache else others).extend(new)
        only_caches = not others and all(self._tensors[key][2] for key in written)
        staying = {id(each) for each in tensors_in(cached) if _is_entry(each)}
        staying -= {id(each) for each in tensors_in((others, result))}
        return changes._replace(only_caches=only_caches), lambda tensor: id(tensor) in staying


def _changed(table: Table, before: Table, written: set[int], changes: Changes) -> Iterator[Any]:
    """Adds the table to `changes` if it differs, and then yields what is new in it."""
    if isinstance(table, dict):
        items = {
            key: item
            for key, item in table.items()
            if before.get(key, _MISSING) is not item or id(item) in written
        }
        if (lost := list(before.keys() - table.keys())) or items:
            changes.dicts.append((table, items, lost))
            yield list(items.values())
    elif list(map(id, table)) != list(map(id, before)) or not written.isdisjoint(map(id, table)):
        changes.lists.append((table, list(table)))
        yield [each for each in table if id(each) in written or not any(each is old for old in before)]


def _is_entry(tensor: Tensor) -> bool:
    """Keys, values and recurrent states, and not a count of them."""
    return not isinstance(tensor, StandIn) and tensor.ndim > 1 and tensor.is_floating_point()
