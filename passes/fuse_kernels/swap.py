from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

#: What `ir.override` takes.
Apply = Callable[[nn.Module, Callable[..., Any], Any], Callable[..., Any]]


class Swap(NamedTuple):
    """A kernel, and how to know a module that spells it out."""

    label: str
    #: Such a module's call has this operation, and none but `operations`.
    mark: str
    operations: frozenset[str]
    #: The override for a module, if it computes what the kernel does.
    fit: Callable[[nn.Module], Apply | None]
    devices: tuple[str, ...] = ("cpu", "cuda")
