"""The attributes that experts compute with, and when a verdict about them must be reached again."""

import enum
import inspect
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from stagecut.compiler.model.overrides import own_forward
from stagecut.compiler.private.modules import CALL
from stagecut.compiler.private.tensors import version_of
from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.compiler.python_state.journal import Journal

TORCH_TABLES = frozenset({*vars(nn.Module()), CALL}) - {"training"}
_SWITCHES = (bool, str, enum.Enum, type(None))
_PLAIN = (int, float, *_SWITCHES, np.number, types.FunctionType, types.BuiltinFunctionType, Tensor)
#: A number may change on every step. After so many new verdicts, the calls must double before the next.
_PROMPT_VERDICTS = 4
_MOST_ITEMS = 4096


def is_record(value: Any) -> bool:
    """Whether it is an object that only holds attributes, such as a config."""
    kind = type(value)
    is_plain = kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not callable(value)
    return kind is types.SimpleNamespace or (
        is_plain and package_of(kind.__module__) not in ("torch", "stagecut", "logging", "threading")
    )


def journal_of(module: nn.Module) -> Journal:
    """Watches what its code can reach beyond its own attributes, in any branch."""
    kinds = dict.fromkeys(map(type, module.modules()))
    journal = Journal(Authors(kinds, ()), looks_ahead=True)
    bases = dict.fromkeys(base for kind in kinds for base in kind.__mro__ if not _is_torchs(base))
    methods = [each for base in bases for name, each in vars(base).items() if name != "__init__"]
    for method in (*methods, *map(own_forward, module.modules())):
        method = getattr(method, "fget", None) or getattr(method, "__func__", method)
        for each in (method, inspect.unwrap(method)) if isinstance(method, types.FunctionType) else ():
            journal.expect_with_nested(each.__code__, each.__globals__)
            journal.watch(each, "root")
    return journal


def _is_torchs(kind: type) -> bool:
    return package_of(kind.__module__) in ("torch", "builtins")


def entries(
    name: str, value: Any, depth: int = 3, fields: Collection[str] | None = None
) -> Iterator[tuple[str, Any]]:
    """The plain values, functions and tensors in a value, each with the way to it.

    Of a record it takes only the `fields`, if those are given.
    """
    if isinstance(value, nn.Parameter):
        return
    if isinstance(value, _PLAIN):
        yield name, value
    elif depth and isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from entries(f"{name}[{key!r}]", each, depth - 1, fields)
    elif depth and is_record(value):
        for key, each in vars(value).items():
            if fields is None or key in fields:
                yield from entries(f"{name}.{key}", each, depth - 1, fields)


class Settings:
    """What a module and its parts hold in the attributes that their code names."""

    def __init__(self, module: nn.Module, names: Collection[str]) -> None:
        self._parts = [
            (f"{path}." * bool(path), vars(each), names_of(each, names))
            for path, each in module.named_modules()
        ]

    def read(self) -> dict[str, Any]:
        """A tensor comes with its version. Nothing waits for a device."""
        return {
            way: Stamp(each) if isinstance(each, Tensor) else each
            for path, own, names in self._parts
            for name in sorted(own.keys() & names)
            for way, each in entries(path + name, own[name], fields=names)
        }


def names_of(module: nn.Module, named: Collection[str]) -> frozenset[str]:
    """Those of its attributes that its forward may read."""
    is_torchs = package_of(type(module).forward.__module__) == "torch"
    return frozenset({*named, "training", *(vars(module) if is_torchs else ())}) - TORCH_TABLES - {"forward"}


class Stamp:
    """Equal for one tensor until it is written to."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._writes = tensor.detach(), version_of(tensor)
        self.identity = id(tensor)

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, Stamp) and (self.identity, self._writes) == (
            other.identity,
            other._writes,
        )
        return is_same and self.tensor.data_ptr() == other.tensor.data_ptr()  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return self.identity


def _described(value: Any) -> Hashable:
    if isinstance(value, Stamp):
        tensor = value.tensor
        is_short = tensor.numel() <= _MOST_ITEMS and not tensor.is_meta
        return tensor.shape, repr(tensor.tolist()) if is_short else None
    # Alike layers each make their own lambda.
    return getattr(value, "__code__", value)  # type: ignore[no-any-return]


class Verdicts:
    """Those about one model's experts. Alike layers share them."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Any] = {}
        self._names: dict[Hashable, frozenset[str]] = {}

    def names_in(self, module: nn.Module) -> frozenset[str]:
        key = tuple(dict.fromkeys(map(type, module.modules())))
        if key not in self._names:
            self._names[key] = frozenset(journal_of(module).named)
        return self._names[key]


class Verdict:
    """The one about a module, for as long as its settings and the form of its calls stay the same."""

    def __init__(self, module: nn.Module, verdicts: Verdicts) -> None:
        self._module, self._known = module, verdicts.known
        self.settings = Settings(module, verdicts.names_in(module))
        self._judged: tuple[Hashable, dict[str, Any]] = None, {}
        self._verdict: Any = None
        self._calls = self._judged_at = self._by_numbers = 0

    def get(self, form: Hashable, judge: Callable[[], Any], arguments: Any = ()) -> Any:
        """Plain `arguments` count as settings."""
        self._calls += 1
        plain = {name: each for name, each in entries("", arguments) if not isinstance(each, Tensor)}
        now = self.settings.read() | plain
        if (form, now) == self._judged or (form == self._judged[0] and self._can_wait(now)):
            return self._verdict
        module = self._module
        parts = tuple(map(type, module.modules())), tuple(each.shape for each in module.parameters())
        buffers = tuple((name, each.shape) for name, each in module.named_buffers())
        key = form, parts, buffers, tuple((name, _described(each)) for name, each in now.items())
        if key not in self._known:
            self._known[key] = judge()
        self._judged, self._verdict, self._judged_at = (form, now), self._known[key], self._calls
        return self._verdict

    def _can_wait(self, now: dict[str, Any]) -> bool:
        old = self._judged[1]
        pairs = ((old[name], each) for name, each in now.items() if name in old and old[name] != each)
        if any(isinstance(each, _SWITCHES) for pair in pairs for each in pair):
            return False
        self._by_numbers += 1
        return self._by_numbers > _PROMPT_VERDICTS and self._calls < 2 * self._judged_at
