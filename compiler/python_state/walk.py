"""Finds the state that code can reach from an object.

It follows an attribute only once some code has named it. So it never walks a data set that merely hangs on
the model, and leaves alone what other threads work on.
"""

import argparse
import builtins
import gc
import io
import logging
import operator
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import nn

from stagecut.compiler.private.modules import (
    BUFFERS,
    CALL,
    CHILDREN,
    CONVERT,
    HOOK_TABLES,
    PARAMETERS,
)
from stagecut.compiler.python_state import contents, holders
from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.compiler.python_state.deputies import Deputy
from stagecut.compiler.python_state.files import file_holder
from stagecut.compiler.python_state.holders import Holder
from stagecut.compiler.python_state.iterators import STATELESS, Position
from stagecut.compiler.python_state.ledger import Ledger
from stagecut.compiler.python_state.names import ASSIGNS
from stagecut.compiler.python_state.output import SHADOWED
from stagecut.compiler.python_state.parts import behind_proxy, parts
from stagecut.compiler.structure import slot_names, tensors_in

IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device, torch.Size})
CONTAINERS = (dict, list, set, deque)
TORCH_KEEPS = frozenset(vars(nn.Module()))
_ADDS_HOOK = ("forward", "forward_pre", "full_backward", "full_backward_pre")
_HOOKS = {table: f"register_{kind}_hook" for table, kind in zip(HOOK_TABLES, _ADDS_HOOK, strict=True)}
#: Attributes of a module that lowering and rehearsals set for themselves.
_STAGED = (CALL, "forward", CONVERT)
SET_BY_ANY_NAME = frozenset({"setattr", "delattr", "vars", "__dict__", "asdict", "astuple"})
#: Ways to an attribute whose name nothing shows.
UNSEEN_NAMES = frozenset(
    {"vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__", "getmembers", "asdict", "astuple"}
)
#: Code that names one of these may reach any attribute of a module, or any child.
_BY_ANY_NAME = frozenset({"getattr", "globals", *UNSEEN_NAMES})
_ANY_CHILD = frozenset(
    {"modules", "named_modules", "children", "named_children", "apply", "get_submodule", CHILDREN, "train"}
)
#: Our own objects, and those that other threads work on.
NOT_FOLLOWED = ("stagecut", "concurrent", "threading", "queue", "multiprocessing", "asyncio")
_PATCHES = frozenset({"setattr", "patch"})
_RECORDS = (*CONTAINERS, types.SimpleNamespace, argparse.Namespace)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
_BUILTINS = vars(builtins)
#: Ways to replace a child or a parameter other than by its name.
_REPLACES = ("setattr", "add_module", "register_module", "register_parameter", "set_submodule", ASSIGNS)
SMALL = 256


class Walk(Ledger):
    def __init__(self, authors: Authors, rewritten: Collection[int]) -> None:
        """`rewritten` has the ids of the large containers that are watched in full all the same."""
        super().__init__()
        self._authors, self._rewritten = authors, rewritten
        self.named: set[str] = {"forward", "__call__"}
        #: The large containers and the iterators in which it may miss a change, by id.
        self.overlooked: dict[int, Any] = {}
        #: The module that a table of attributes, buffers or hooks belongs to, by the table's id.
        self.owners: dict[int, nn.Module] = {}
        self._seen: dict[int, Any] = {}
        #: Values that are behind a name which no code has used yet.
        self._waiting: dict[str, list[Any]] = defaultdict(list)
        #: Those of them that are attributes of a module, with their names.
        self._unnamed: list[tuple[Any, str]] = []
        #: The modules and classes of libraries that the code names, and the name of each shared object.
        self._libraries: list[Any] = []
        self._shared: dict[int, str] = {}
        #: The attributes of libraries' objects by the object's id, and the packages of their classes.
        self._of_libraries: dict[int, Holder] = {}
        self._homes: set[str] = set()
        #: The attributes that are objects of the user's, other than modules.
        self._objects: list[tuple[Any, str]] = []
        self._spaces: list[Mapping[str, Any]] = []

    def use(self, names: Set[str], space: dict[str, Any]) -> None:
        """Code with these globals may use these names from now on."""
        new = names - self.named
        self.named |= new
        found = [(each[name], name) for each in self._spaces for name in new if name in each]
        found += [(sys.modules[name], name) for name in new if name in sys.modules]
        found += [
            (_BUILTINS[name], name) for name in new & _BUILTINS.keys() if self._is_data(_BUILTINS[name])
        ]
        for name in new:
            found += [(each, name) for each in self._waiting.pop(name, ())]
        if not new.isdisjoint(_BY_ANY_NAME):
            found += self._unnamed
        if not new.isdisjoint(UNSEEN_NAMES):
            found += self._objects
        if not new.isdisjoint(_ANY_CHILD):
            found += [(each, "") for each in self._waiting.pop(CHILDREN, ())]
        for library in list(self._libraries):
            found += self._in_library(library, self.named if new & _PATCHES else new)
        self._follow(found + self._in_globals(space) if space else found)

    def watch(self, value: Any, name: str = "", deep: bool = False) -> None:
        """Adds a starting point. With `deep`, all attributes are followed, whether code names them or not."""
        self._follow([(value, name)], deep)

    def watch_hooks(self, hooks: dict[int, Any]) -> None:
        if any(self._is_users_hook(*each) for each in hooks.items()):
            self._add(holders.SomeAttributes(hooks, self._is_users_hook), dict)

    def knows(self, value: Any) -> bool:
        return id(value) in self._seen

    def _follow(self, pending: list[tuple[Any, str]], deep: bool = False) -> None:
        while pending:
            value, name = pending.pop()
            kind = type(value)
            if kind in IMMUTABLE:
                continue
            if issubclass(kind, torch.Tensor):
                self._found_tensor(value, name)
                continue
            if kind in weakref.ProxyTypes or kind is Deputy:
                pending.append((value.real if kind is Deputy else behind_proxy(value), name))
                continue
            if (
                kind in (np.ndarray, np.void)
                and type(value.base) is np.ndarray
                and contents.holder_of(value.base, False)
            ):
                # Views are one state with the array whose memory they have.
                self._seen[id(value)] = value
                pending.append((value.base, name))
                continue
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._hold(value, name)
                pending += self._open(value, name, deep)
            if id(value) in self.overlooked and name in self.named:
                self._named_overlooked(value, name)
            elif id(value) in self.overlooked:
                self._waiting[name].append(value)
            if name and (
                holder := self._holders.get((id(value), Holder)) or self._of_libraries.get(id(value))
            ):
                holder.names.add(name)

    def _hold(self, value: Any, name: str) -> None:
        """A value has been found."""

    def _found_function(self, function: types.FunctionType, name: str) -> bool:
        """It is the user's. Says whether it may run."""
        return True

    def _found_torch_function(self, name: str) -> None:
        """The code may have it under another name."""

    def _found_tensor(self, tensor: torch.Tensor, name: str) -> None:
        """The graph, not the walk, knows what is written to it."""

    def _found_weight(self, weight: torch.Tensor) -> None:
        """It belongs to a module that has been found."""

    def _found_class(self, kind: type) -> None:
        """It is the user's."""

    def _named_overlooked(self, value: Any, name: str) -> None:
        """Code names a value that is not watched in full."""

    def _position(self, iterator: Any, name: str) -> Holder:
        return Position(iterator)

    def _open(self, value: Any, name: str, deep: bool) -> list[tuple[Any, str]]:
        """Starts to watch the value, and returns what can be reached through it."""
        kind = type(value)
        if issubclass(kind, Holder):
            self._add(value, dict)
            return []
        if shared := contents.shared_holder(value):
            self._shared[id(value)] = name
            shared.names.add(name)
            return (
                self._behind_names({ASSIGNS + "value": shared}, False) if kind.__module__ == "ctypes" else []
            )
        if issubclass(kind, io.IOBase):
            if holder := file_holder(value):
                self._add(holder, Holder)
            return []
        if issubclass(kind, logging.Logger):
            self._add(holders.LoggerLevel(value), Holder)
            return []
        if package_of(kind.__module__) in NOT_FOLLOWED:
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
                    self._found_class(base)
                    found += self._behind_names(vars(base), False)
            return found
        if issubclass(kind, nn.Module):
            return self._in_module(value, deep)
        in_full = id(value) in self._rewritten
        found = [(each, name) for each in parts(value, in_full)]
        holder = contents.holder_of(value, in_full)
        if kind in STATELESS:
            found += [(each, name) for each in gc.get_referents(value)]
        elif isinstance(value, Iterator) and not self._authors.is_own(kind.__module__):
            holder = self._position(value, name)
        if (contents.is_large(value) and not in_full) or (holder and not holder.reversible):
            self.overlooked[id(value)] = value
        if holder:
            self._add(holder, Holder)
            if isinstance(holder, contents.Cache) and self._authors.is_own(value.__module__):
                found += [(each, name) for each in holder.results()]
        if kind in _FUNCTIONS and package_of(value.__module__) == "torch":
            self._found_torch_function(value.__name__)
        if kind is types.FunctionType:
            if not self._authors.is_own(value.__globals__.get("__name__")):
                return [(holders.cell_value(cell), name) for cell in value.__closure__ or ()]
            code = value.__code__
            if not self._found_function(value, name):
                return []
            found += zip(value.__closure__ or (), code.co_freevars, strict=True)
            defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
            found += [(each, code.co_name) for each in defaults]
        elif kind in CONTAINERS or kind is tuple or self._is_plain_generator(value):
            return found
        if kind is types.FunctionType or self._authors.is_own(kind.__module__):
            special = "__defaults__" if kind is types.FunctionType else "__class__"
            found += self._behind_names({ASSIGNS + special: holders.Special(value, special)}, False)
        if kind.__dictoffset__ or hasattr(kind, "__slots__") or kind.__module__ == "_thread":
            attributes = getattr(value, "__dict__", None)
            if type(attributes) is dict:
                found += self._in_object(value, name, attributes, deep)
            if slot_names(kind):
                found += self._behind_names(self._first[self._add(holders.Slots(value), object)], deep)
        if self._authors.is_third_party(kind.__module__) and not holder:
            # What a class that is written in C holds.
            found += [(each, name) for each in gc.get_referents(value) if type(each) in (tuple, np.ndarray)]
        elif kind in (operator.attrgetter, operator.methodcaller):
            self.use({part for each in value.__reduce__()[1] for part in str(each).split(".")}, {})
        return [*found, (kind, "")]

    def _in_library(self, library: Any, names: Set[str]) -> list[tuple[Any, str]]:
        """Watches what the code may patch, and returns the modules and classes that it names."""
        found, space, patches = [], vars(library), not self.named.isdisjoint(_PATCHES)
        is_module = isinstance(library, types.ModuleType)
        for name in {each.removeprefix(ASSIGNS) for each in names} - {""}:
            value, is_assigned = space.get(name), ASSIGNS + name in self.named
            if type(value) in IMMUTABLE and not (is_assigned and (is_module or name in space)):
                continue
            self._hold(value, name)
            if issubclass(type(value), types.ModuleType | type) or (
                library is not sys and self._is_data(value)
            ):
                found.append((value, name))
            if patches or is_assigned:
                self._add(holders.LibraryAttribute(library, name), name)
        return found

    def _is_plain_generator(self, value: Any) -> bool:
        return isinstance(value, contents.GENERATORS) and not self._authors.is_own(type(value).__module__)

    def _is_data(self, value: Any) -> bool:
        home, authors = type(value).__module__, self._authors
        return (
            type(value) in _RECORDS
            or authors.is_own(home)
            or (authors.is_third_party(home) and not callable(value))
        )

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
            if hooks and "backward" not in method:
                self.watch_hooks(hooks)
                found += [(hook, "") for hook in hooks.values()]
            found += self._behind_names({method: holders.SomeAttributes(hooks, self._is_users_hook)}, False)
        own = {name: attributes[name] for name in attributes.keys() - TORCH_KEEPS}
        found += self._behind_names(own, deep or not self.named.isdisjoint(_BY_ANY_NAME), small=True)
        self._unnamed += zip(own.values(), own, strict=True)
        # What hangs on a weight is followed. Its own attributes are exchanged with it while lowering.
        for weight in filter(lambda each: each is not None, attributes[PARAMETERS].values()):
            self._found_weight(weight)
            found += self._behind_names(vars(weight), False)
        children = attributes[CHILDREN]
        for table in filter(None, (children, attributes[PARAMETERS])):
            ways = (*_REPLACES, *(ASSIGNS + name for name in table))
            found += self._behind_names(dict.fromkeys(ways, holders.Attributes(table)), deep)
        is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        if (is_list and self._spaces) or not self.named.isdisjoint(_ANY_CHILD):
            return found + [(child, "") for child in children.values()]
        self._waiting[CHILDREN] += children.values()
        return found + self._behind_names(children, False)

    def _in_object(
        self, value: Any, name: str, attributes: dict[str, Any], deep: bool
    ) -> list[tuple[Any, str]]:
        """Only a library's methods change what no code names. The rest may be another thread's work."""
        kind, authors = type(value), self._authors
        # A small record's fields may be read by a name that is computed.
        records = {key: each for key, each in attributes.items() if type(each) in _RECORDS}
        objects = {key: each for key, each in attributes.items() if authors.is_own(type(each).__module__)}
        self._unnamed += zip(records.values(), records, strict=True)
        self._objects += zip(objects.values(), objects, strict=True)
        found = self._behind_names(records, True) if self.named & _BY_ANY_NAME else []
        found += self._behind_names(objects, True) if self.named & UNSEEN_NAMES else []
        plain = (object, types.SimpleNamespace)
        homes = {
            base.__module__
            for base in kind.__mro__
            if base not in plain and not authors.is_own(base.__module__)
        }
        if not (deep or homes):
            self._add(holders.SomeAttributes(attributes, self._is_users_attribute), dict)
            return found + self._behind_names(attributes, False)
        holder = self._add(holders.Attributes(attributes), dict)
        if homes := homes - {"builtins", "abc", "typing", "enum", "argparse"}:
            self._of_libraries[id(value)] = holder
            self._homes.update(map(package_of, homes))
            found += [
                (attributes[each], name) for each in attributes.keys() & authors.used_by_methods.get(kind, ())
            ]
        return found + self._behind_names(
            attributes, deep or kind.__module__.startswith("torch.optim"), small=True
        )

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
            if type(value) in IMMUTABLE or (name[:2] == "__" and name not in self.named):
                continue
            if deep or name in self.named or (small and _is_small(value)):
                found.append((value, name))
            else:
                self._waiting[name].append(value)
        return found

    def _is_users_attribute(self, name: str, value: Any) -> bool:
        if name in _STAGED:
            return False
        named = name in self.named or name == "training" or not self.named.isdisjoint(SET_BY_ANY_NAME)
        return named or bool(tensors_in(value))

    def _is_users_hook(self, key: int, hook: Any) -> bool:
        return self._authors.is_own(getattr(getattr(hook, "func", hook), "__module__", None))


def _is_small(value: Any) -> bool:
    return issubclass(type(value), CONTAINERS) and len(value) <= SMALL
