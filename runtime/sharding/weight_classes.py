"""Gives a weight one of our classes without taking the user's subclass of `Parameter` from it."""

import functools

import torch
from torch import nn

from stagecut.compiler.private.tensors import allow_foreach
from stagecut.compiler.python_state.authors import package_of


def add_class(weight: torch.Tensor, ours: type, kind: type | None = None) -> None:
    """Ours comes first, and then `kind`, which by default is the class that it has."""
    weight.__class__ = _combined(ours, kind or type(weight))


@functools.cache
def _combined(ours: type, kind: type) -> type:
    own = [each for each in kind.__mro__ if package_of(each.__module__) not in ("stagecut", "torch")]
    if not issubclass(own[0], nn.Parameter):
        return ours
    combined = type(own[0].__name__, (ours, own[0]), {"__slots__": (), "__module__": __name__})
    allow_foreach(combined)
    return combined
