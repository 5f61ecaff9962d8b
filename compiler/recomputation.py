"""Runs a call without keeping its activations, so that nobody can tell that it runs twice."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagecut.compiler.nodes import Effects
from stagecut.compiler.structure import flatten, unflatten

_ABSENT = object()
#: Where a module keeps a buffer or attribute: the table, and the key in it.
_Site = tuple[dict[str, Any], str]


def recomputed(function: Callable[..., Any], effects: Effects, model: nn.Module) -> Callable[..., Any]:
    sites = [site for name in effects.state if (site := _site(model, name))]

    def run(*args: Any, **kwargs: Any) -> Any:
        tensors, layout = flatten((args, kwargs))
        state, generators = [_copy(table.get(key, _ABSENT)) for table, key in sites], _host_generators()
        first_call = [(args, kwargs)]

        def overwritable(inputs: Any) -> list[torch.Tensor]:
            return [each.clone() if place in effects.writes else each for place, each in enumerate(inputs)]

        def attempt(*kept: torch.Tensor) -> Any:
            if first_call:
                args, kwargs = first_call.pop()
                return function(*args, **kwargs)
            # The first call may have filled the lists and dicts that it was given.
            args, kwargs = unflatten(layout, overwritable(kept))
            with _as_before(sites, state, generators):
                return function(*args, **kwargs)

        return checkpoint(attempt, *overwritable(tensors), use_reentrant=False)

    return run


@contextlib.contextmanager
def _as_before(sites: list[_Site], state: list[Any], generators: Any) -> Iterator[None]:
    """The second run changes copies of the state that the first one saw."""
    present, present_generators = [table.get(key, _ABSENT) for table, key in sites], _host_generators()
    _restore(sites, list(map(_copy, state)), generators)
    try:
        yield
    finally:
        _restore(sites, present, present_generators)


def _restore(sites: list[_Site], values: list[Any], generators: Any) -> None:
    for (table, key), value in zip(sites, values, strict=True):
        if value is _ABSENT:
            table.pop(key, None)
        else:
            table[key] = value
    random.setstate(generators[0])
    np.random.set_state(generators[1])


def _host_generators() -> Any:
    return random.getstate(), np.random.get_state()


def _site(model: nn.Module, name: str) -> _Site | None:
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    if key in module._parameters:
        return None
    return (module._buffers if key in module._buffers else vars(module)), key


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return value
