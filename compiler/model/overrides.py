"""Replaces one module's forward in a way that lowering can see through."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


class ForwardOverride:
    """Runs `replacement(inner, *args, **kwargs)` as a module's forward, where `inner` is the one before.

    The module keeps its class, hooks and parameter names. One that is `optional` only saves time.
    """

    def __init__(self, module: nn.Module, replacement: Callable[..., Any], optional: bool = False) -> None:
        self.shadowed = module.__dict__.get("forward")
        # `inspect.signature` follows `__wrapped__`.
        self.inner = self.__wrapped__ = module.forward
        self.replacement, self.optional = replacement, optional
        module.__dict__["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(self.inner, *args, **kwargs)


def overrides_of(module: nn.Module) -> Iterator[ForwardOverride]:
    forward = module.__dict__.get("forward")
    while isinstance(forward, ForwardOverride):
        yield forward
        forward = forward.shadowed


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The forward that the user set on this one instance, if any, beneath all overrides."""
    forward = module.__dict__.get("forward")
    while isinstance(forward, ForwardOverride):
        forward = forward.shadowed
    return forward
