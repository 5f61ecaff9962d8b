"""Holders for what an object has other than in attributes: items, bytes and a generator's state."""

import array
import contextvars
import ctypes
import functools
import gc
import itertools
import mmap
import random
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Collection
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import numpy as np
import torch

from stagecut.compiler.private.dispatch import no_torch_dispatch, no_torch_function
from stagecut.compiler.python_state.holders import WHOLE, Accessed, Holder, Variable, identical

#: A longer container is a log or a data set. What is in it is followed only once it is known to change.
LONG = 4096
#: Of one longer still, only the length is kept until then.
_LONGEST_COPY = 1 << 17
_LARGEST_ARRAY = 1 << 24
GENERATORS = (
    random.Random,
    np.random.Generator,
    np.random.BitGenerator,
    np.random.RandomState,
    torch.Generator,
)
CACHE = type(functools.lru_cache(len))


class _Items(Holder):
    """A state lists the items, and for a dict the keys before them."""

    def read(self) -> Any:
        value = self.value
        return entries_of(value) if isinstance(value, dict) else list(value)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if identical(old, new) else WHOLE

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


class Array(Holder):
    def read(self) -> Any:
        return self.value.shape, np.ndarray.tobytes(self.value)

    def write(self, state: Any, keys: Collection[Any]) -> None:
        if self.value.shape != state[0]:
            self.value.resize(state[0], refcheck=False)
        np.asarray(self.value)[...] = np.frombuffer(state[1], self.value.dtype).reshape(state[0])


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
        if type(self.value) is array.array:
            state = array.array(self.value.typecode, state)
        is_resizable = isinstance(self.value, bytearray | array.array)
        (self.value if is_resizable else memoryview(self.value).cast("B"))[:] = state


class Draws(Holder):
    """A random generator."""

    def read(self) -> Any:
        value = self.value
        if isinstance(value, random.Random):
            return value.getstate()
        if isinstance(value, torch.Generator):
            with no_torch_function(), no_torch_dispatch():
                return value.get_state().numpy().tobytes()
        if isinstance(value, np.random.RandomState):
            return value.get_state(False)
        return bits_of(value).state

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if _equal(old, new) else WHOLE

    def write(self, state: Any, keys: Collection[Any]) -> None:
        value = self.value
        if isinstance(value, random.Random):
            value.setstate(state)
        elif isinstance(value, np.random.Generator | np.random.BitGenerator):
            bits_of(value).state = state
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

    @property
    def is_small(self) -> bool:
        """Whether it keeps fewer entries than by default."""
        size = self.value.cache_info().maxsize
        return size is not None and size < 128

    def results(self) -> list[Any]:
        held = [*gc.get_referents(self.value), *self._table.values()]
        return [each for each in held if each is not self._table and each is not vars(self.value)]

    def read(self) -> Any:
        return list(self._table)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if identical(old, new) else WHOLE

    def write(self, state: Any, keys: Collection[Any]) -> None:
        if not state:
            self.value.cache_clear()
        known = set(map(id, state))
        for key in [each for each in self._table if id(each) not in known]:
            del self._table[key]


def bits_of(generator: np.random.Generator | np.random.BitGenerator) -> np.random.BitGenerator:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator


def entries_of(table: dict[Any, Any]) -> list[Any]:
    """The keys and then the values that it stores. A subclass's own methods may compute or import others."""
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    keys = list(base.__iter__(table))
    return [*keys, *(table.values() if type(table) is dict else (dict.get(table, each) for each in keys))]


def as_table(state: list[Any]) -> dict[Any, Any]:
    """A dict's state, which lists the keys and then the values."""
    return dict(zip(state, state[len(state) // 2 :], strict=False))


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
    if isinstance(value, ctypes.Array | ctypes.Structure | memoryview | mmap.mmap):
        view = memoryview(value)
        return (
            _Bytes(value)
            if view.c_contiguous and not view.readonly and view.nbytes < _LARGEST_ARRAY
            else None
        )
    if isinstance(value, bytearray | array.array):
        return _Bytes(value)
    if isinstance(value, types.CellType | contextvars.ContextVar):
        return Variable(value)
    if isinstance(value, GENERATORS):
        return None if isinstance(value, random.SystemRandom) else Draws(value)
    if isinstance(value, np.ndarray):
        if not value.flags.writeable or (is_large(value) and not in_full):
            return None
        return _Objects(value) if value.dtype.hasobject else Array(value)
    if isinstance(value, np.random.SeedSequence):
        return _seeds(value)
    return Cache(value) if isinstance(value, CACHE) else None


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


def _equal(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return all(_equal(each, new[key]) for key, each in old.items())
    return np.array_equal(old, new) if isinstance(old, np.ndarray) else bool(old == new)
