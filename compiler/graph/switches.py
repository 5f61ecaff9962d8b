"""torch's process-wide switches that a forward pass may set around some of its calls."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda

from stagecut.compiler.private.dispatch import DETERMINISM_GETTERS, DETERMINISM_SETTERS, SDP_GETTERS

Switches = tuple[Any, ...]

_GETTERS: tuple[Callable[[], Any], ...] = (
    torch.get_default_dtype,
    *SDP_GETTERS,
    *DETERMINISM_GETTERS,
    torch.is_autocast_cache_enabled,
    *(functools.partial(torch.get_autocast_dtype, each) for each in ("cpu", "cuda")),
)
_SETTERS: tuple[Callable[[Any], Any], ...] = (
    torch.set_default_dtype,
    cuda.enable_flash_sdp,
    cuda.enable_mem_efficient_sdp,
    cuda.enable_cudnn_sdp,
    cuda.enable_math_sdp,
    *DETERMINISM_SETTERS,
    torch.set_autocast_cache_enabled,
    *(functools.partial(torch.set_autocast_dtype, each) for each in ("cpu", "cuda")),
)


def switches() -> Switches:
    return tuple(map(operator.call, _GETTERS))


def with_switches(wanted: Switches, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    differing = [
        (write, old, new) for write, old, new in zip(_SETTERS, switches(), wanted, strict=True) if old != new
    ]
    try:
        for write, _, new in differing:
            write(new)
        return function(*args, **kwargs)
    finally:
        for write, old, _ in differing:
            write(old)


def modes_restorer() -> Callable[[], None]:
    """For a forward pass that may be broken off before it sets them back."""
    writers = (*_SETTERS, torch.set_grad_enabled)
    before = (*switches(), torch.is_grad_enabled())

    def restore() -> None:
        for write, old, now in zip(writers, before, (*switches(), torch.is_grad_enabled()), strict=True):
            if old != now:
                write(old)

    return restore
