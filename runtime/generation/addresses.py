"""Names an object by the way to it, so that another rank finds its own copy."""

import functools
import types
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from torch import Tensor, nn

from stagecut.compiler.private.modules import BUFFERS, CHILDREN, HOOK_TABLES
from stagecut.compiler.python_state.holders import ABSENT, Slots
from stagecut.compiler.python_state.parts import parts
from stagecut.compiler.python_state.walk import IMMUTABLE

#: The key of a root, and then the steps from there.
Address = tuple[Any, ...]
_TABLE = "__dict__"
#: A journal does not list these among the objects that it knows.
_PASSAGES = (BUFFERS, CHILDREN, "__globals__")


def _links(value: Any) -> dict[Any, Any]:
    if isinstance(value, Tensor):
        return {}
    if isinstance(value, type):
        return {**vars(value), **dict(enumerate(value.__bases__))}
    if isinstance(value, dict):
        keys = [(key,) if type(key) in IMMUTABLE else at for at, key in enumerate(value)]
        links: dict[Any, Any] = dict(zip(keys, dict.values(value), strict=True))
    elif isinstance(value, types.FunctionType):
        held = (*(value.__closure__ or ()), *(value.__defaults__ or ()))
        links = {**dict(enumerate(held)), **(value.__kwdefaults__ or {}), "__globals__": value.__globals__}
    else:
        links = dict(enumerate(parts(value, in_full=True)))
    if isinstance(value, np.ndarray):
        links["base"] = value.base
    if type(table := getattr(value, _TABLE, None)) is dict:
        links |= {**table, _TABLE: table}
    for name in HOOK_TABLES if isinstance(value, nn.Module) else ():
        del links[name]  # Their keys may differ between ranks.
    return links | Slots(value).read() | {"__class__": type(value)}


def addresses(
    roots: dict[Any, Any], wanted: Collection[int], knows: Callable[[Any], bool], avoided: Collection[str]
) -> dict[int, Address]:
    """By id. It goes only through objects that it `knows`, and by `avoided` attributes only if it must."""
    found: dict[int, Address] = {}
    missing, seen = set(wanted), set()
    pending = deque((value, (key,)) for key, value in roots.items())
    later: deque[Any] = deque()
    while missing and (pending or later):
        value, address = (pending or later).popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if id(value) in missing:
            missing.remove(id(value))
            found[id(value)] = address
        for step, each in _links(value).items() if missing and address[-1] != _TABLE else ():
            if id(each) in missing or knows(each) or step in _PASSAGES or isinstance(each, type):
                queue = later if step in avoided else pending
                # What is wanted goes first, so that the long lists beside it stay closed.
                (queue.appendleft if id(each) in missing else queue.append)((each, (*address, step)))
    return found


def at(roots: dict[Any, Any], address: Address) -> Any:
    """`ABSENT` if the way ends early."""
    first, *steps = address
    return functools.reduce(
        lambda each, step: _links(each).get(step, ABSENT), steps, roots.get(first, ABSENT)
    )
