"""The objects that another one leads to."""

import contextvars
import functools
import gc
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Collection
from typing import Any

import numpy as np

from stagecut.compiler.python_state.contents import CACHE, LONG, bits_of, entries_of
from stagecut.compiler.python_state.holders import cell_value

_VIEWS: tuple[type, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))


def parts(value: Any, in_full: bool) -> Collection[Any]:
    """What the value holds other than in attributes."""
    if isinstance(value, dict | list | tuple | deque | set | frozenset):
        if len(value) > LONG and not in_full:
            return ()
        if not isinstance(value, dict):
            return value
        return [*entries_of(value), *([value.default_factory] if isinstance(value, defaultdict) else ())]
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        return [bits_of(value).seed_seq]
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
        return [value.fget, value.fset]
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
