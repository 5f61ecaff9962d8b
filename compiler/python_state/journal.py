"""Notes what a run of the model's Python changes, so that it can be undone.

Python reaches an old object only through its arguments, globals and closures, and then by attributes that
its code names. The journal follows the same ways just before each function first runs, and keeps a shallow
copy of what it finds. So it never walks a data set that merely hangs on the model.
"""

import argparse
import gc
import io
import logging
import random
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from stagecut.compiler.private.modules import (
    BUFFERS,
    CALL,
    CHILDREN,
    CONVERT,
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    buffers_of,
)
from stagecut.compiler.python_state import holders
from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.compiler.python_state.holders import Holder
from stagecut.compiler.python_state.iterators import STATELESS, Lookahead, Position, can_look_ahead
from stagecut.compiler.python_state.names import ASSIGNS, names_used
from stagecut.compiler.python_state.output import SHADOWED, HeldOutput
from stagecut.compiler.structure import tensors_in

_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
_CONTAINERS = (dict, list, set, deque)
_TORCH_KEEPS = frozenset(vars(nn.Module()))
_HOOKS = {FORWARD_HOOKS: "register_forward_hook", FORWARD_PRE_HOOKS: "register_forward_pre_hook"}
#: Attributes of a module that lowering and rehearsals set for themselves.
_STAGED = (CALL, "forward", CONVERT)
_SET_BY_ANY_NAME = frozenset({"setattr", "delattr", "vars", "__dict__"})
#: Code that names one of these may reach any attribute of a module, or any child.
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "globals"})
_ANY_CHILD = frozenset(
    {"modules", "named_modules", "children", "named_children", "apply", "get_submodule", CHILDREN, "train"}
)
#: Our own objects, and those that other threads work on.
_NOT_FOLLOWED = ("stagecut", "concurrent", "threading", "queue", "multiprocessing", "asyncio")
_SETS_SHARED = ("set", "clear", "setvalue")
_PATCHES = frozenset({"setattr", "patch"})
_RECORDS = (*_CONTAINERS, types.SimpleNamespace, argparse.Namespace)
_SMALL = 256
_NO_NAMES: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Change:
    holder: Holder
    key: Any
    old: Any
    new: Any

    @property
    def names(self) -> set[str]:
        """Code that names none of these cannot tell that it happened."""
        return {self.key} if isinstance(self.key, str) else self.holder.names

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


class Journal:
    def __init__(
        self,
        authors: Authors,
        rewritten: Collection[int] = (),
        output: HeldOutput | None = None,
        looks_ahead: bool = False,
    ) -> None:
        """`rewritten` has the ids of the large containers that are watched in full all the same.

        With `looks_ahead`, each helper function that can be reached counts as if it had run.
        """
        self._authors, self._rewritten, self._looks_ahead = authors, rewritten, looks_ahead
        self._output = output
        #: The large containers and the iterators in which it may miss a change, by id.
        self.overlooked: dict[int, Any] = {}
        #: Each holder's state when it was found, and when `take` last looked.
        self._first: dict[Holder, Any] = {}
        self._last: dict[Holder, Any] = {}
        self._holders: dict[tuple[int, Any], Holder] = {}
        self._seen: dict[int, Any] = {}
        self.named: set[str] = {"forward", "__call__"}
        #: Values that are behind a name which no code has used yet.
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        #: Those of them that are attributes of a module, with their names.
        self._unnamed: list[tuple[Any, str]] = []
        #: The modules and classes of libraries that the code names, and the name of each shared object.
        self._libraries: list[Any] = []
        self._shared: dict[int, str] = {}
        self._lookaheads: dict[int, Lookahead] = {}
        self._spaces: list[Mapping[str, Any]] = []
        self._names_in: dict[types.CodeType, frozenset[str]] = {}
        #: The user's functions that have run, with their globals.
        self.entered: list[tuple[types.CodeType, dict[str, Any]]] = []
        #: The module that a table of attributes, buffers or hooks belongs to, by the table's id.
        self.owners: dict[int, nn.Module] = {}

    def enter(self, frame: types.FrameType) -> frozenset[str]:
        """Call it before a function runs. Returns the names that it uses, if it is the user's."""
        if self._shared and frame.f_code.co_name in _SETS_SHARED:
            self._watch_shared(frame.f_locals.get("self"))
        names = self._names_in.get(frame.f_code)
        if names is None:
            # What an import does happens once, and must stay.
            module = frame.f_globals.get("__name__")
            if (self._authors.is_own(module) or self._may_draw(frame.f_code, module)) and _is_importing(
                frame
            ):
                return _NO_NAMES
            names = self.expect(frame.f_code, frame.f_globals)
        return names

    def expect(self, code: types.CodeType, space: dict[str, Any]) -> frozenset[str]:
        names = _NO_NAMES
        is_own = self._authors.is_own(space.get("__name__"))
        if self._may_draw(code, space.get("__name__")):
            self._follow([(random.random, "random"), (np.random.rand, "random")])
            names = frozenset({"random"})
        if is_own:
            names = names_used(code)
            self.entered.append((code, space))
            new = names - self.named
            self.named |= new
            found = [(each[name], name) for each in self._spaces for name in new if name in each]
            found += [(sys.modules[name], name) for name in new if name in sys.modules]
            for name in new:
                found += [(each, name) for each in self._waiting.pop(name, ())]
            if not new.isdisjoint(_BY_ANY_NAME):
                found += self._unnamed
            if not new.isdisjoint(_ANY_CHILD):
                found += [(each, "") for each in self._waiting.pop(CHILDREN, ())]
            for library in list(self._libraries):
                found += self._in_library(library, self.named if new & _PATCHES else new)
            self._follow(found + self._in_globals(space))
            self._hold_builtins(space, names)
        self._names_in[code] = names
        return names

    def _may_draw(self, code: types.CodeType, module: Any) -> bool:
        """Whether it may use the global generator of `random` or numpy."""
        if self._authors.is_third_party(module):
            return any("random" in name for name in code.co_names)
        return "random" in code.co_names and package_of(module) not in (
            "stagecut",
            "torch",
            "numpy",
            "random",
        )

    def _hold_builtins(self, space: dict[str, Any], names: Collection[str]) -> None:
        if self._output:
            self._output.hold_builtins(space, names, self._take_item if self._lookaheads else None)

    def _take_item(self, real: Any, iterator: Any, *default: Any) -> Any:
        ahead = self._lookaheads.get(id(iterator))
        return ahead.take(*default) if ahead else real(iterator, *default)

    def _watch_shared(self, value: Any) -> None:
        if id(value) in self._shared and (holder := holders.shared_holder(value)):
            self._add(holder, Holder).names.add(self._shared[id(value)])

    def watch(self, value: Any, name: str = "", deep: bool = False) -> None:
        """Adds a starting point. With `deep`, all attributes are followed, whether code names them or not."""
        self._follow([(value, name)], deep)

    def watch_library_module(self, module: nn.Module) -> None:
        """Its attributes, buffers and small containers. That is enough where no code of the user runs."""
        attributes, buffers = vars(module), vars(module)[BUFFERS]
        self._add(holders.SomeAttributes(attributes, self._is_users_attribute), dict)
        self._add(holders.Attributes(buffers), dict)
        self.owners[id(buffers)] = module
        pending = [attributes[name] for name in attributes.keys() - _TORCH_KEEPS]
        for value in pending:
            is_new = (
                type(value) in _CONTAINERS
                and len(value) <= _SMALL
                and (id(value), Holder) not in self._holders
            )
            if is_new and (holder := holders.holder_of(value, in_full=True)):
                self._add(holder, Holder)
                pending += holders.parts(value, in_full=True)

    def watch_hooks(self, hooks: dict[int, Any]) -> None:
        if any(self._is_users_hook(*each) for each in hooks.items()):
            self._add(holders.SomeAttributes(hooks, self._is_users_hook), dict)

    def watches(self, holder: Holder) -> bool:
        return any((id(holder.value), role) in self._holders for role in (Holder, dict, type, object))

    def knows(self, value: Any) -> bool:
        return id(value) in self._seen

    def is_buffer(self, change: Change) -> bool:
        owner = self.owners.get(id(change.holder.value))
        return owner is not None and change.holder.value is buffers_of(owner)

    def containers(self) -> set[str]:
        """The names of the lists, dicts and the like that it watches."""
        return {name for each in self._first if isinstance(each.value, _CONTAINERS) for name in each.names}

    def places(self, name: str) -> set[int]:
        """The ids of the tables that have this name, and of the objects that it leads to."""
        return {
            id(holder.value)
            for holder, state in self._first.items()
            if name in holder.names
            or (
                isinstance(holder, holders.Attributes)
                and name in state
                and not isinstance(state[name], types.ModuleType | nn.Module | type)
            )
        }

    def is_one_way(self, name: str, value: Any) -> bool:
        """Whether it watches an iterator, of this name or this very one, that cannot take an item back."""
        one_way = (
            each for each in self._first if not each.reversible and id(each.value) not in self._lookaheads
        )
        return any(name in each.names or value is each.value for each in one_way)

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
        return {holder: holder.read() for holder in self._first if not isinstance(holder, holders.Cache)}

    def restore(self, snapshot: dict[Holder, Any]) -> None:
        for change in differences(snapshot):
            change.undo()
        self._last.update(snapshot)

    def _follow(self, pending: list[tuple[Any, str]], deep: bool = False) -> None:
        while pending:
            value, name = pending.pop()
            kind = type(value)
            if kind in _IMMUTABLE or issubclass(kind, torch.Tensor):
                continue
            if kind in weakref.ProxyTypes or kind is holders.Deputy:
                pending.append((value.real if kind is holders.Deputy else holders.behind_proxy(value), name))
                continue
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._hold(value, name)
                pending += self._open(value, name, deep)
            if id(value) in self.overlooked and name in self.named:
                self._named_overlooked(value, name)
            elif id(value) in self.overlooked:
                self._waiting[name].append(value)
            if name and (holder := self._holders.get((id(value), Holder))):
                holder.names.add(name)

    def _hold(self, value: Any, name: str) -> None:
        if self._output:
            self._output.hold(value, self._authors, self._tables_with(value, name))

    def _tables_with(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        for holder in list(self._first):
            table = holders.CellTable(holder.value) if type(holder.value) is types.CellType else holder.value
            if type(table) in (dict, holders.CellTable) and table.get(name) is value:
                yield table, name

    def _named_overlooked(self, value: Any, name: str) -> None:
        """Code names a value that is not watched in full."""

    def _open(self, value: Any, name: str, deep: bool) -> list[tuple[Any, str]]:
        """Starts to watch the value, and returns what can be reached through it."""
        kind = type(value)
        if issubclass(kind, Holder):
            self._add(value, dict)
            return []
        if shared := holders.shared_holder(value):
            self._shared[id(value)] = name
            shared.names.add(name)
            return (
                self._behind_names({ASSIGNS + "value": shared}, False) if kind.__module__ == "ctypes" else []
            )
        if package_of(kind.__module__) in _NOT_FOLLOWED or issubclass(kind, logging.Logger | io.IOBase):
            return []
        is_module = issubclass(kind, types.ModuleType)
        if is_module and self._authors.is_own(value.__name__):
            return self._in_globals(vars(value))
        if is_module or (name and issubclass(kind, type) and not self._authors.is_own(value.__module__)):
            self._libraries.append(value)
            return self._in_library(value, self.named)
        if issubclass(kind, type):
            found: list[tuple[Any, str]] = []
            for base in value.__mro__:
                if self._authors.is_own(base.__module__) and (id(base), type) not in self._holders:
                    self._add(holders.ClassAttributes(base), type)
                    found += self._behind_names(vars(base), False)
            return found
        if issubclass(kind, nn.Module):
            return self._in_module(value, deep)
        in_full = id(value) in self._rewritten
        found = [(each, name) for each in holders.parts(value, in_full)]
        holder = holders.holder_of(value, in_full)
        if kind in STATELESS:
            found += [(each, name) for each in gc.get_referents(value)]
        elif isinstance(value, Iterator) and not self._authors.is_own(kind.__module__):
            holder = self._position(value, name)
        if (holders.is_large(value) and not in_full) or (holder and not holder.reversible):
            self.overlooked[id(value)] = value
        if holder:
            self._add(holder, Holder)
            if isinstance(holder, holders.Cache) and self._authors.is_own(value.__module__):
                found += [(each, name) for each in holder.results()]
        if kind is types.FunctionType:
            if not self._authors.is_own(value.__globals__.get("__name__")):
                return [(holders.cell_value(cell), name) for cell in value.__closure__ or ()]
            code = value.__code__
            # A module's forward and hooks belong to its own call.
            if self._looks_ahead and name not in ("forward", "") and code not in self._names_in:
                self._expect_with_nested(code, value.__globals__)
            found += zip(value.__closure__ or (), code.co_freevars, strict=True)
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            found += [(each, code.co_name) for each in defaults]
        elif kind in _CONTAINERS or kind is tuple or isinstance(value, holders.GENERATORS):
            return found
        if kind.__dictoffset__ or hasattr(kind, "__slots__") or kind.__module__ == "_thread":
            attributes = getattr(value, "__dict__", None)
            if type(attributes) is dict:
                found += self._in_object(kind, attributes, deep)
            if holders.slot_names(kind):
                found += self._behind_names(self._first[self._add(holders.Slots(value), object)], deep)
        return [*found, (kind, "")]

    def _position(self, iterator: Any, name: str) -> Holder:
        position = Position(iterator)
        if position.reversible or not can_look_ahead(iterator):
            return position
        # Only `next` looks ahead. A loop would still move the iterator itself.
        self._add(position, Iterator).names.add(name)
        ahead = self._authors.lookaheads.setdefault(id(iterator), Lookahead(iterator))
        self._lookaheads[id(iterator)] = ahead
        for code, space in self.entered:
            self._hold_builtins(space, names_used(code))
        return ahead

    def _in_library(self, library: Any, names: Set[str]) -> list[tuple[Any, str]]:
        """Watches what the code may patch, and returns the modules and classes that it names."""
        found, space, patches = [], vars(library), not self.named.isdisjoint(_PATCHES)
        for name in {each.removeprefix(ASSIGNS) for each in names} & space.keys():
            value = space[name]
            if type(value) in _IMMUTABLE and ASSIGNS + name not in self.named:
                continue
            self._hold(value, name)
            if issubclass(type(value), types.ModuleType | type):
                found.append((value, name))
            if patches or ASSIGNS + name in self.named:
                self._add(holders.LibraryAttribute(library, name), name)
        return found

    def _expect_with_nested(self, code: types.CodeType, space: dict[str, Any]) -> None:
        self.expect(code, space)
        for each in code.co_consts:
            if isinstance(each, types.CodeType):
                self._expect_with_nested(each, space)

    def _in_module(self, module: nn.Module, deep: bool) -> list[tuple[Any, str]]:
        attributes = vars(module)
        counts = (lambda name, _: name not in _STAGED) if deep else self._is_users_attribute
        self._add(holders.SomeAttributes(attributes, counts), dict)
        self.owners[id(attributes)] = module
        found: list[tuple[Any, str]] = [(type(module), "")]
        if buffers := attributes[BUFFERS]:
            self._add(holders.Attributes(buffers), dict)
            self.owners[id(buffers)] = module
        for name, method in _HOOKS.items():
            hooks = attributes[name]
            self.owners[id(hooks)] = module
            self.watch_hooks(hooks)
            found += [(hook, "") for hook in hooks.values()]
            found += self._behind_names({method: holders.SomeAttributes(hooks, self._is_users_hook)}, False)
        own = {name: attributes[name] for name in attributes.keys() - _TORCH_KEEPS}
        found += self._behind_names(own, deep or not self.named.isdisjoint(_BY_ANY_NAME), small=True)
        self._unnamed += zip(own.values(), own, strict=True)
        children = attributes[CHILDREN]
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        if (is_list and self.entered) or not self.named.isdisjoint(_ANY_CHILD):
            return found + [(child, "") for child in children.values()]
        self._waiting[CHILDREN] += children.values()
        return found + self._behind_names(children, False)

    def _in_object(self, kind: type, attributes: dict[str, Any], deep: bool) -> list[tuple[Any, str]]:
        """Only a library's methods change what no code names. The rest may be another thread's work."""
        plain = (object, types.SimpleNamespace)
        # A small record's fields may be read by a name that is computed.
        records = {name: each for name, each in attributes.items() if type(each) in _RECORDS}
        self._unnamed += zip(records.values(), records, strict=True)
        by_any_name = self._behind_names(records, True) if self.named & _BY_ANY_NAME else []
        if deep or not all(base in plain or self._authors.is_own(base.__module__) for base in kind.__mro__):
            self._add(holders.Attributes(attributes), dict)
            return by_any_name + self._behind_names(
                attributes, deep or kind.__module__.startswith("torch.optim"), small=True
            )
        self._add(holders.SomeAttributes(attributes, self._is_users_attribute), dict)
        return by_any_name + self._behind_names(attributes, False)

    def _is_users_attribute(self, name: str, value: Any) -> bool:
        if name in _STAGED:
            return False
        named = name in self.named or name == "training" or not self.named.isdisjoint(_SET_BY_ANY_NAME)
        return named or bool(tensors_in(value))

    def _is_users_hook(self, key: int, hook: Any) -> bool:
        return self._authors.is_own(getattr(getattr(hook, "func", hook), "__module__", None))

    def _in_globals(self, space: dict[str, Any]) -> list[tuple[Any, str]]:
        if (id(space), dict) in self._holders:
            return []
        self._add(
            holders.SomeAttributes(space, lambda name, _: name in self.named and name not in SHADOWED), dict
        )
        self._spaces.append(space)
        return [(space[name], name) for name in self.named & space.keys()]

    def _behind_names(
        self, table: Mapping[str, Any], deep: bool, small: bool = False
    ) -> list[tuple[Any, str]]:
        found = []
        for name, value in table.items():
            if type(value) in _IMMUTABLE or (name[:2] == "__" and name not in self.named):
                continue
            if deep or name in self.named or (small and type(value) in _CONTAINERS and len(value) <= _SMALL):
                found.append((value, name))
            else:
                self._waiting[name].append(value)
        return found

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


def _is_importing(frame: Any) -> bool:
    """Whether an import, begun by the model's code, is what runs this frame."""
    while frame and not str(frame.f_globals.get("__name__")).startswith("stagecut."):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
