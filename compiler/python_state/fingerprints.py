"""Tells whether an object that one run has made was changed later in that run."""

import enum
import gc
import itertools
import logging
import pickle
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stagecut.compiler.python_state.authors import package_of
from stagecut.compiler.python_state.contents import GENERATORS, LONG, Draws, is_large
from stagecut.compiler.python_state.iterators import Position
from stagecut.compiler.python_state.walk import IMMUTABLE, NOT_FOLLOWED

_CONSTANT = (
    type,
    logging.Logger,
    enum.Enum,
    types.ModuleType,
    types.CodeType,
    np.generic,
    np.dtype,
    range,
    types.EllipsisType,
)


def may_change(value: Any) -> bool:
    kind = type(value)
    return not (
        kind in IMMUTABLE or issubclass(kind, _CONSTANT) or package_of(kind.__module__) in NOT_FOLLOWED
    )


def fingerprint(value: Any, is_old: Callable[[Any], bool], by_tensors: bool = False) -> list[Any]:
    """Of all that it leads to, short of old objects, which have a journal. It keeps nothing alive.

    Without `by_tensors`, one tensor is as good as another.
    """
    found, seen, marks = [value], {id(value)}, []
    for each in itertools.islice(found, LONG):
        if is_old(each) or not may_change(each):
            continue
        marks.append(_state(each))
        for part in _parts(each):
            is_plain = type(part) in IMMUTABLE
            marks.append(
                part if is_plain else None if isinstance(part, torch.Tensor) and not by_tensors else id(part)
            )
            if not (is_plain or id(part) in seen or isinstance(part, torch.Tensor)):
                seen.add(id(part))
                found.append(part)
    return marks


def _state(value: Any) -> Any:
    """What the collector does not show."""
    if isinstance(value, np.ndarray):
        return None if is_large(value) else hash(value.tobytes())
    if isinstance(value, GENERATORS) and type(value) is not random.SystemRandom:
        return hash(pickle.dumps(Draws(value).read()))
    if isinstance(value, bytearray):
        return bytes(value)
    return Position(value).read() if isinstance(value, Iterator) else None


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, dict):
        return [*itertools.islice(value, LONG), *itertools.islice(value.values(), LONG)]
    # Asking for its attributes first makes the collector show them in the same way each time.
    getattr(value, "__dict__", None)
    return [] if isinstance(value, types.GeneratorType) else gc.get_referents(value)[:LONG]
