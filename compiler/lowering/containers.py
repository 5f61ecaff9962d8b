"""Finds the containers in a value, and the objects that it leads to."""

import gc
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from stagecut.compiler.python_state.fingerprints import may_change
from stagecut.compiler.structure import ITSELF, Branch, Slot, flatten, parts_of, unflatten


def containers_in(value: Any) -> list[Any]:
    """The containers and objects that a copy of it has copies of, once for each place."""
    return list(_containers(value, flatten(value)[1]))


def mutable(containers: Sequence[Any]) -> list[Any]:
    return [each for each in containers if not isinstance(each, tuple)]


def _containers(value: Any, layout: Any) -> Iterator[Any]:
    if isinstance(layout, Branch):
        if not (isinstance(value, slice | types.FunctionType) or (type(value) is tuple and not value)):
            yield value
            if getattr(value, "__dict__", value) is not value:
                yield vars(value)  # It may be an argument too.
        for part, inner in _parts(value, layout):
            yield from _containers(part, inner)


def _parts(value: Any, layout: Branch) -> Iterator[tuple[Any, Any]]:
    _, items, attributes = parts_of(value)
    parts = (*items, *(each for _, each in attributes))
    return zip(parts, (*layout.items, *(each for _, each in layout.attributes)), strict=True)


def has_one_twice(containers: Sequence[Any]) -> bool:
    return len(set(map(id, containers))) < len(containers)


def refilled(value: Any, layout: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """As `unflatten`, but the value's lists, dicts and objects stay the same objects."""
    if isinstance(layout, Slot):
        return tensors[layout.index]
    if not isinstance(layout, Branch) or isinstance(value, slice | types.FunctionType):
        return unflatten(layout, tensors) if isinstance(layout, Branch) else value
    parts = [refilled(part, inner, tensors) for part, inner in _parts(value, layout)]
    items, attributes = parts[: len(layout.items)], parts[len(layout.items) :]
    if isinstance(value, tuple):
        value = unflatten(Branch(layout.kind, None, tuple(map(Slot, range(len(items))))), items)
    elif isinstance(value, list):
        list.__setitem__(value, slice(None), items)
    elif isinstance(value, dict):
        dict.update(value, zip(layout.keys or (), items, strict=True))
    for (name, _), each in zip(layout.attributes, attributes, strict=True):
        if each is not ITSELF:
            object.__setattr__(value, name, each)
    return value


def behind(values: Iterable[Any], is_old: Callable[[Any], bool]) -> list[Any]:
    """These and all that they lead to. It stops at modules, tensors and old objects."""
    found = list(values)
    seen = set(map(id, found))
    for each in found:
        if may_change(each) and not (isinstance(each, nn.Module | torch.Tensor) or is_old(each)):
            new = {id(part): part for part in _referents(each) if id(part) not in seen}
            seen.update(new)
            found += new.values()
    return found


def _referents(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype == object else ()
    # A frame leads to all that its callers have.
    return () if isinstance(value, types.FrameType) else gc.get_referents(value)
