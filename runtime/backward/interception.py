"""Takes over some of the torch calls that a module's own forward makes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stagecut.compiler.private.dispatch import count_dispatch_modes, is_transforming


class Intercept(TorchFunctionMode):
    """Offers some torch calls to handlers, which return None to decline. It suits any subclass's forward."""

    def __init__(self, handlers: dict[Any, Callable[..., Tensor | None]]) -> None:
        super().__init__()
        self._handlers = handlers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = self._handlers.get(func)
        return func(*args, **kwargs) if handler is None else offer(handler, func, *args, **kwargs)


def offer(handler: Callable[..., Tensor | None], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = handler(*args, **kwargs)
    return function(*args, **kwargs) if output is None else output


def is_plain_autograd() -> bool:
    """Whether gradients are on, and no compiler or transform needs to see torch's own operations."""
    return (
        not torch.compiler.is_compiling()
        and torch.is_grad_enabled()
        and not count_dispatch_modes()
        and not is_transforming()
    )
