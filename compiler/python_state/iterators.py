"""Iterators as state. Few can be put back, so lowering looks ahead in those that can be copied."""

import contextlib
import copy
import gc
import itertools
import sys
import types
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from stagecut.compiler.python_state.contents import LONG
from stagecut.compiler.python_state.holders import Holder

#: They keep no position of their own: that of their sources is all.
STATELESS = (map, filter, zip)
#: Once asked for an item past their last, they drop their sequence and cannot go back.
FORGETFUL: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter("")))
#: From Python 3.12 on, a range's iterator keeps only what is left of the range.
_ONE_WAY = (type(iter(range(0))), type(iter(range(2**64)))) if sys.version_info >= (3, 12) else ()
_TOOLS = (itertools.count, itertools.cycle, itertools.repeat, itertools.chain, itertools.islice, enumerate)
_SEQUENCES: tuple[type, ...] = (list, tuple, range, type(iter([])), type(iter(())), type(iter(range(0))))
_PLAIN = frozenset({int, float, bool, str, type(None), *_SEQUENCES, *_TOOLS})


class Position(Holder):
    """Those of sequences can be put back, and most others show that they have moved."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        # The class is asked, since a mock or a proxy makes up any attribute.
        has_state = hasattr(type(value), "__length_hint__") and hasattr(type(value), "__setstate__")
        self.reversible = has_state and type(value) not in _ONE_WAY

    def read(self) -> Any:
        value = self.value
        if self.reversible:
            return value.__reduce__()[2:]
        if type(value) is types.GeneratorType and (frame := value.gi_frame):
            return frame.f_lasti, *map(id, frame.f_locals.values())
        if type(value).__module__ not in ("builtins", "itertools"):
            return repr(value)
        if type(value) is itertools.cycle:
            # After its first round, only this shows where it is.
            with contextlib.suppress(TypeError), warnings.catch_warnings(action="ignore"):
                return Position(value.__reduce__()[1][0]).read(), len(sources(value))
            if not sources(value):
                return object()  # From Python 3.14 on nothing does, so it counts as moved.
        left = (
            value.__length_hint__()
            if hasattr(value, "__length_hint__") and type(value) is not itertools.repeat
            else None
        )
        return repr(value), left, [Position(each).read() for each in sources(value)]

    def write(self, state: Any, keys: Collection[Any]) -> None:
        if self.reversible and state:
            self.value.__setstate__(*state)


class Lookahead(Holder):
    """Hands out the items of a copy, and moves the iterator itself only in `commit`."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._taken = 0

    def read(self) -> Any:
        return self._taken

    def write(self, state: Any, keys: Collection[Any]) -> None:
        self._taken = state

    def take(self, *default: Any) -> Any:
        self._taken += 1
        return next(itertools.islice(copy_of(self.value), self._taken - 1, None), *default)

    def commit(self) -> None:
        for _ in range(self._taken):
            next(self.value, None)
        self._taken = 0


def sources(iterator: Any) -> list[Any]:
    held = gc.get_referents(iterator)
    held += [item for each in held if type(each) is tuple for item in each]
    return [each for each in held if isinstance(each, Iterator)]


def can_look_ahead(iterator: Any) -> bool:
    """Whether it only runs over numbers and texts, so that a copy gives the same items."""
    held = [iterator]
    for each in held:
        if type(each) not in _PLAIN or len(held) > LONG:
            return False
        held += [part for part in gc.get_referents(each) if not isinstance(part, type)]
    try:
        copy_of(iterator)
    except TypeError:
        return False
    return True


def copy_of(iterator: Any) -> Any:
    if type(iterator) is itertools.count:
        parts = repr(iterator).removeprefix("count(").removesuffix(")").split(", ")
        return itertools.count(*(int(each) if each.lstrip("-").isdigit() else float(each) for each in parts))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return copy.deepcopy(iterator)
