"""How to read and restore a place in which Python keeps state: here, attributes and variables."""

import contextvars
import operator
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

from stagecut.compiler.python_state.deputies import itself
from stagecut.compiler.structure import slot_names

ABSENT = object()
#: The one key of a holder that changes as a whole.
WHOLE = (None,)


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
        return () if old == new else WHOLE

    def has(self, state: Any, key: Any) -> bool:
        """Whether that part is now as in this state."""
        return not self.changed(state, self.read())

    def write(self, state: Any, keys: Collection[Any]) -> None:
        raise NotImplementedError

    def gained(self, old: Any, new: Any, key: Any) -> list[Any]:
        """What it holds in the new state and did not in the old."""
        return []


class Attributes(Holder):
    """A `__dict__`, or a module's table of buffers."""

    def read(self) -> Any:
        return dict(self.value)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        if identical(old, new) and identical(old.values(), new.values()):
            return ()
        keys = [key for key in old | new if old.get(key, ABSENT) is not new.get(key, ABSENT)]
        return [key for key in keys if itself(old.get(key, ABSENT)) is not itself(new.get(key, ABSENT))]

    def has(self, state: Any, key: Any) -> bool:
        now = self.value if isinstance(self.value, dict) else self.read()
        return itself(now.get(key, ABSENT)) is itself(state.get(key, ABSENT))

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

    def joined(self, other: "SomeAttributes") -> "SomeAttributes":
        """Of the same table, with the entries that either counts."""
        both = SomeAttributes(self.value, lambda *entry: self._counts(*entry) or other._counts(*entry))
        both.names = self.names | other.names
        return both


class ClassAttributes(Attributes):
    def read(self) -> Any:
        found = vars(self.value).items()
        return {
            name: each for name, each in found if not name.startswith("__") or type(each) in (int, float, str)
        }

    def write(self, state: Any, keys: Collection[Any]) -> None:
        for key in keys:
            if state.get(key, ABSENT) is not ABSENT:
                type.__setattr__(self.value, key, state[key])
            elif key in vars(self.value):
                type.__delattr__(self.value, key)


class LibraryAttribute(Attributes):
    """One attribute of a library's module or class, which the user's code may patch."""

    def __init__(self, value: Any, name: str) -> None:
        super().__init__(value)
        self._name = name

    def read(self) -> Any:
        return {self._name: vars(self.value).get(self._name, ABSENT)}

    def write(self, state: Any, keys: Collection[Any]) -> None:
        if state[self._name] is not ABSENT:
            setattr(self.value, self._name, itself(state[self._name]))
        elif self._name in vars(self.value):
            delattr(self.value, self._name)


class Slots(Attributes):
    def read(self) -> Any:
        found = ((name, getattr(self.value, name, ABSENT)) for name in slot_names(type(self.value)))
        return {name: each for name, each in found if each is not ABSENT}

    def write(self, state: Any, keys: Collection[Any]) -> None:
        for key in keys:
            if state.get(key, ABSENT) is not ABSENT:
                object.__setattr__(self.value, key, state[key])
            elif hasattr(self.value, key):
                object.__delattr__(self.value, key)


class Special(Attributes):
    """One attribute that no `__dict__` has, such as `__class__`."""

    def __init__(self, value: Any, name: str) -> None:
        super().__init__(value)
        self._name = name

    def read(self) -> Any:
        return {self._name: getattr(self.value, self._name)}

    def write(self, state: Any, keys: Collection[Any]) -> None:
        object.__setattr__(self.value, self._name, state[self._name])


class Accessed(Holder):
    """An object whose state only its own methods show."""

    def __init__(self, value: Any, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        super().__init__(value)
        self._read, self._write = read, write

    def read(self) -> Any:
        return self._read()

    def write(self, state: Any, keys: Collection[Any]) -> None:
        self._write(state)


class LoggerLevel(Holder):
    """What decides whether a logger is enabled."""

    def read(self) -> Any:
        return self.value.level, self.value.disabled, self.value.manager.disable

    def write(self, state: Any, keys: Collection[Any]) -> None:
        level, self.value.disabled, self.value.manager.disable = state
        self.value.setLevel(level)


class Variable(Holder):
    """A closure's cell, or a context variable."""

    def read(self) -> Any:
        return cell_value(self.value) if isinstance(self.value, types.CellType) else self.value.get(ABSENT)

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if itself(old) is itself(new) else WHOLE

    def write(self, state: Any, keys: Collection[Any]) -> None:
        if not isinstance(self.value, types.CellType):
            self.value.set(contextvars.Context().run(self.value.get, None) if state is ABSENT else state)
        elif state is ABSENT:
            del self.value.cell_contents
        else:
            self.value.cell_contents = itself(state)

    def gained(self, old: Any, new: Any, key: Any) -> list[Any]:
        return [new]


class CellTable:
    """A closure's cell, as a table with one entry."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def get(self, key: str, default: Any = None) -> Any:
        return cell_value(self._cell)

    def __setitem__(self, key: str, value: Any) -> None:
        self._cell.cell_contents = value


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def identical(old: Collection[Any], new: Iterable[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))  # type: ignore[arg-type]
