"""The kinds of place in which Python keeps state, and how to read and restore each."""

import array
import contextvars
import ctypes
import functools
import gc
import itertools
import operator
import random
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from stagecut.compiler.private.dispatch import no_torch_dispatch, no_torch_function

ABSENT = object()
#: A longer container is a log or a data set. What is in it is followed only once it is known to change.
LONG = 4096
#: Of one longer still, only the length is kept until then.
_LONGEST_COPY = 1 << 17
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
CACHE = type(functools.lru_cache(len))
_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_LARGEST_ARRAY = 1 << 24
#: The one key of a holder that changes as a whole.
_WHOLE = (None,)


class Holder:
    """One mutable object. A state is what `read` returns, and a key is a part that can change by itself."""

    reversible = True
    #: Whether a later state can be written again after an earlier one.
    can_redo = True

    def __init__(self, value: Any) -> None:
        self.value = value
        #: The variables and attributes through which it was reached.
        self.names: set[str] = set()

    def read(self) -> Any:
        raise NotImplementedError

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if old == new else _WHOLE

    def write(self, state: Any, keys: Collection[Any]) -> None:
        raise NotImplementedError

    def gained(self, old: Any, new: Any, key: Any) -> list[Any]:
        """What it holds in the new state and did not in the old."""
        return []


class Deputy:
    """Takes the place of an object that is written in C, and so has no attributes that could be shadowed."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def __enter__(self) -> Any:
        self.real.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        return self.real.__exit__(*error)


class Shadow(Deputy):
    """A function in the place of another, or of none."""

    def __init__(self, real: Any, function: Callable[..., Any]) -> None:
        super().__init__(real)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def itself(value: Any) -> Any:
    return value.real if issubclass(type(value), Deputy) else value


class Attributes(Holder):
    """A `__dict__`, or a module's table of buffers."""

    def read(self) -> Any:
        return dict(self.value)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        if identical(old, new) and identical(old.values(), new.values()):
            return ()
        return [key for key in old | new if itself(old.get(key, ABSENT)) is not itself(new.get(key, ABSENT))]

    def write(self, state: Any, keys: Collection[Any]) -> None:
        for key in keys:
            if (value := itself(state.get(key, ABSENT))) is not ABSENT:
                self.value[key] = value
            else:
                self.value.pop(key, None)

    def gained(self, old: Any, new: Any, key: Any) -> list[Any]:
        return [new.get(key)]


class SomeAttributes(Attributes):
    """Only what the user's code may have set: a library's own entries must stay as the library left them."""

    def __init__(self, value: Any, counts: Callable[[Any, Any], bool]) -> None:
        super().__init__(value)
        self._counts = counts

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return [key for key in super().changed(old, new) if self._counts(key, new.get(key, old.get(key)))]


class ClassAttributes(Attributes):
    def read(self) -> Any:
        return {name: each for name, each in vars(self.value).items() if not name.startswith("__")}

    def write(self, state: Any, keys: Collection[Any]) -> None:
        for key in keys:
            if key in state:
                type.__setattr__(self.value, key, state[key])
            else:
                type.__delattr__(self.value, key)


class LibraryAttribute(Attributes):
    """One attribute of a library's module or class, which the user's code may patch."""

    def __init__(self, value: Any, name: str) -> None:
        super().__init__(value)
        self._name = name

    def read(self) -> Any:
        return {self._name: vars(self.value).get(self._name)}

    def write(self, state: Any, keys: Collection[Any]) -> None:
        setattr(self.value, self._name, itself(state[self._name]))


class Accessed(Holder):
    """An object whose state only its own methods show."""

    def __init__(self, value: Any, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        super().__init__(value)
        self._read, self._write = read, write

    def read(self) -> Any:
        return self._read()

    def write(self, state: Any, keys: Collection[Any]) -> None:
        self._write(state)


def shared_holder(value: Any) -> Holder | None:
    """For what threads and processes share. It is watched only once the model's own thread sets it."""
    if isinstance(value, threading.Event):
        return Accessed(value, value.is_set, lambda state: value.set() if state else value.clear())
    if isinstance(value, Synchronized | ctypes.c_int.__base__):  # type: ignore[operator]
        shared: Any = value
        return Accessed(shared, lambda: shared.value, functools.partial(setattr, shared, "value"))
    return None


def _seeds(value: np.random.SeedSequence) -> Holder:
    options = value.state
    return Accessed(
        value,
        lambda: value.n_children_spawned,
        lambda state: type(value).__init__(value, **{**options, "n_children_spawned": state}),
    )


class CellTable:
    """A closure's cell, as a table with one entry."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def get(self, key: str, default: Any = None) -> Any:
        return cell_value(self._cell)

    def __setitem__(self, key: str, value: Any) -> None:
        self._cell.cell_contents = value


class Slots(Attributes):
    def read(self) -> Any:
        found = ((name, getattr(self.value, name, ABSENT)) for name in slot_names(type(self.value)))
        return {name: each for name, each in found if each is not ABSENT}

    def write(self, state: Any, keys: Collection[Any]) -> None:
        for key in keys:
            if key in state:
                object.__setattr__(self.value, key, state[key])
            else:
                object.__delattr__(self.value, key)


class _Items(Holder):
    """A state lists the items, and for a dict the keys before them."""

    def read(self) -> Any:
        value = self.value
        return [*value, *value.values()] if isinstance(value, dict) else list(value)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if identical(old, new) else _WHOLE

    def write(self, state: Any, keys: Collection[Any]) -> None:
        base: Any = next(
            each for each in (OrderedDict, dict, list, set, deque) if isinstance(self.value, each)
        )
        base.clear(self.value)
        if isinstance(self.value, dict):
            for key, item in zip(state, state[len(state) // 2 :], strict=False):
                base.__setitem__(self.value, key, item)
        else:
            (base.update if base is set else base.extend)(self.value, state)

    def gained(self, old: Any, new: Any, key: Any) -> list[Any]:
        known = set(map(id, old))
        return [each for each in new if id(each) not in known]


class _Length(Holder):
    can_redo = False

    def read(self) -> Any:
        return len(self.value)

    def write(self, state: Any, keys: Collection[Any]) -> None:
        while len(self.value) > state:
            self.value.popitem() if isinstance(self.value, dict) else self.value.pop()

    def gained(self, old: Any, new: Any, key: Any) -> list[Any]:
        items = self.value.values() if isinstance(self.value, dict) else self.value
        return list(itertools.islice(reversed(items), max(0, new - old)))


class _Variable(Holder):
    """A closure's cell, or a context variable."""

    def read(self) -> Any:
        return cell_value(self.value) if isinstance(self.value, types.CellType) else self.value.get(ABSENT)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if itself(old) is itself(new) else _WHOLE

    def write(self, state: Any, keys: Collection[Any]) -> None:
        if not isinstance(self.value, types.CellType):
            self.value.set(contextvars.Context().run(self.value.get, None) if state is ABSENT else state)
        elif state is ABSENT:
            del self.value.cell_contents
        else:
            self.value.cell_contents = itself(state)

    def gained(self, old: Any, new: Any, key: Any) -> list[Any]:
        return [new]


class Array(Holder):
    def read(self) -> Any:
        return self.value.tobytes()

    def write(self, state: Any, keys: Collection[Any]) -> None:
        self.value[...] = np.frombuffer(state, self.value.dtype).reshape(self.value.shape)


class _Objects(_Items):
    """A numpy array of Python objects."""

    def read(self) -> Any:
        return list(self.value.flat)

    def write(self, state: Any, keys: Collection[Any]) -> None:
        for place, item in enumerate(state):
            self.value.flat[place] = item


class _Bytes(Holder):
    def read(self) -> Any:
        return bytes(self.value)

    def write(self, state: Any, keys: Collection[Any]) -> None:
        self.value[:] = array.array(self.value.typecode, state) if type(self.value) is array.array else state


class Draws(Holder):
    """A random generator."""

    def read(self) -> Any:
        value = self.value
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, torch.Generator):
            with no_torch_function(), no_torch_dispatch():
                return value.get_state().numpy().tobytes()
        return value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(False)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if _equal(old, new) else _WHOLE

    def write(self, state: Any, keys: Collection[Any]) -> None:
        value = self.value
        if isinstance(value, random.Random):
            value.setstate(state)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        elif isinstance(value, torch.Generator):
            value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        else:
            value.set_state(state)


class Cache(Holder):
    """An `lru_cache`. Only the collector shows its table. It copes with entries that vanish from there."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        tables = [each for each in gc.get_referents(value) if type(each) is dict and each is not vars(value)]
        # Results may be dicts too, and come first.
        self._table: dict[Any, Any] = tables[-1]

    def results(self) -> list[Any]:
        held = [*gc.get_referents(self.value), *self._table.values()]
        return [each for each in held if each is not self._table and each is not vars(self.value)]

    def read(self) -> Any:
        return list(self._table)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if identical(old, new) else _WHOLE

    def write(self, state: Any, keys: Collection[Any]) -> None:
        known = set(map(id, state))
        for key in [each for each in self._table if id(each) not in known]:
            del self._table[key]


def is_large(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and value.nbytes > _LARGEST_ARRAY
    return isinstance(value, dict | list | tuple | set | deque) and len(value) > LONG


def holder_of(value: Any, in_full: bool) -> Holder | None:
    """For what the value holds other than in attributes."""
    if isinstance(value, dict | list | set | deque):
        if in_full or len(value) <= _LONGEST_COPY:
            return _Items(value)
        return _Length(value) if isinstance(value, dict | list) else None
    if isinstance(value, bytearray | array.array):
        return _Bytes(value)
    if isinstance(value, types.CellType | contextvars.ContextVar):
        return _Variable(value)
    if isinstance(value, GENERATORS):
        return None if isinstance(value, random.SystemRandom) else Draws(value)
    if isinstance(value, np.ndarray):
        if not value.flags.writeable or (is_large(value) and not in_full):
            return None
        return _Objects(value) if value.dtype.hasobject else Array(value)
    if isinstance(value, np.random.SeedSequence):
        return _seeds(value)
    return Cache(value) if isinstance(value, CACHE) else None


def parts(value: Any, in_full: bool) -> Collection[Any]:
    """What the value holds other than in attributes."""
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        if len(value) > LONG and not in_full:
            return ()
        return [*value, *value.values()] if isinstance(value, dict) else value
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, contextvars.ContextVar):
        return [value.get(None)]
    if type(value) in _VIEWS:
        return gc.get_referents(value)
    if isinstance(value, types.CellType):
        return [cell_value(value)]
    if isinstance(value, types.MethodType | types.BuiltinMethodType | types.MethodWrapperType):
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod | CACHE):
        return [value.__wrapped__]
    return ()


def behind_proxy(proxy: Any) -> Any:
    """Only a method that is bound to it shows the object."""
    try:
        return proxy.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None


def attributes_of(value: Any) -> list[Any]:
    """The values of an object's attributes, and all that is in those that are plain containers."""
    found = list(vars(value).values())
    for each in found:
        if type(each) is list or type(each) is tuple:
            found += each[:LONG] if len(found) < LONG else ()
        elif type(each) is dict and len(found) < LONG:
            found += each.values()
    return found


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def slot_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, each in vars(base).items()
        if isinstance(each, types.MemberDescriptorType)
    ]


def identical(old: Collection[Any], new: Iterable[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))  # type: ignore[arg-type]


def _equal(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return all(_equal(each, new[key]) for key, each in old.items())
    return np.array_equal(old, new) if isinstance(old, np.ndarray) else bool(old == new)
