"""What a call's arguments share. A call that runs itself gets a new copy of each container in each place."""

import gc
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from stagecut.compiler.python_state.fingerprints import may_change
from stagecut.compiler.structure import ITSELF, Branch, Slot, flatten, parts_of, unflatten

#: A search through the objects behind an argument ends after so many, and takes the rest for a hit.
_MAX_OBJECTS = 500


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


def hides(value: Any, tensors: Sequence[torch.Tensor], is_old: Callable[[Any], bool]) -> bool:
    """Whether an argument that is passed as it is, such as a bound method, leads to one of these."""
    found, seen = [value], {id(value)}
    for each in itertools.islice(found, _MAX_OBJECTS):
        if isinstance(each, torch.Tensor):
            if any(each is tensor for tensor in tensors):
                return True
        elif may_change(each) and not (isinstance(each, nn.Module) or is_old(each)):
            is_function = isinstance(each, types.FunctionType)
            own = (each.__closure__, each.__defaults__, each.__kwdefaults__) if is_function else ()
            new = [part for part in own or gc.get_referents(each) if id(part) not in seen]
            seen.update(map(id, new))
            found += new
    return len(found) > _MAX_OBJECTS
