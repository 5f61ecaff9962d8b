"""Notices changes to the Python values that lowering built into a graph.

The forward of an opened module does not run at run time, so a loss weight that it read from an
attribute, a dict or a global would otherwise stay as it was.
"""

import dis
import inspect
import types
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from stagecut.compiler.structure import layout_key

_PLAIN = frozenset({int, float, bool, str, type(None), types.FunctionType, torch.dtype})
_MAX_DEPTH = 5
_MODULE_OWN = frozenset(vars(nn.Module()))


class Settings:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules: list[tuple[nn.Module, set[str], list[str]]] = []
        self._globals: dict[tuple[int, str], Mapping[str, Any]] = {}
        self._cells: list[types.CellType] = []
        by_class: dict[type, set[str]] = {}
        for module in modules:
            kind = type(module)
            if kind not in by_class:
                by_class[kind] = self._names_read_by(kind)
            names = by_class[kind]
            defaults = [name for name in sorted(names) if _is_data(inspect.getattr_static(kind, name, kind))]
            self._modules.append((module, names - _MODULE_OWN, defaults))

    def _names_read_by(self, kind: type) -> set[str]:
        """The names in forward, and in the methods and nearby functions that it names."""
        names: set[str] = set()
        pending = [vars(base).get("forward") for base in kind.__mro__]
        seen = set()
        while pending:
            member: Any = pending.pop()
            function = inspect.unwrap(getattr(member, "fget", member))
            if not isinstance(function, types.FunctionType) or function in seen:
                continue
            seen.add(function)
            self._cells += [cell for cell in function.__closure__ or () if "empty" not in repr(cell)]
            for code in _with_nested(function.__code__):
                names.update(code.co_names)
                pending += [
                    vars(base)[name] for name in code.co_names for base in kind.__mro__ if name in vars(base)
                ]
                for name in (
                    each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"
                ):
                    value = function.__globals__.get(name, kind)
                    if getattr(value, "__globals__", None) is function.__globals__:
                        pending.append(value)
                    elif _is_data(value) and not function.__module__.startswith("torch."):
                        self._globals[id(function.__globals__), name] = function.__globals__
        return names

    def snapshot(self) -> Hashable:
        found: list[Any] = []
        seen: set[int] = set()
        for module, names, defaults in self._modules:
            for name, value in vars(module).items():
                # A tensor attribute is read anew on every run.
                if type(value) in _PLAIN or (name in names and not isinstance(value, torch.Tensor)):
                    _collect(value, found, seen, 0)
            _collect([getattr(type(module), name) for name in defaults], found, set(), 0)
        for (_, name), namespace in self._globals.items():
            _collect(namespace.get(name), found, seen, 0)
        for cell in self._cells:
            _collect(cell.cell_contents, found, seen, 0)
        return tuple(found)


def _is_data(value: Any) -> bool:
    return (
        not callable(value)
        and not isinstance(value, types.ModuleType)
        and not hasattr(type(value), "__get__")
    )


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)


def _collect(value: Any, found: list[Any], seen: set[int], depth: int) -> None:
    if type(value) in _PLAIN:
        found.append(value)
    elif isinstance(value, np.generic | np.ndarray):
        found.append(value.tobytes())
    elif isinstance(value, torch.Tensor):
        # One that requires a gradient was left by the last forward pass, and is no setting.
        found += [] if value.requires_grad else [layout_key(value.untyped_storage())]
    elif isinstance(value, int | float | str):
        found.append(value)
    elif (
        depth < _MAX_DEPTH and id(value) not in seen and not callable(value) and not _is_library_object(value)
    ):
        seen.add(id(value))
        held = value if isinstance(value, dict | list | tuple | set) else getattr(value, "__dict__", ())
        for item in held.values() if isinstance(held, dict) else held:
            if type(item) in _PLAIN:
                found.append(item)
            else:
                _collect(item, found, seen, depth + 1)


def _is_library_object(value: Any) -> bool:
    """Loggers and Python modules reach half of the process, and hold no setting of the model."""
    return isinstance(value, types.ModuleType) or type(value).__module__ == "logging"
