"""torch's process-wide switches that a forward pass may set around some of its calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda

Switches = tuple[Any, ...]

_SWITCHES: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
)


def switches() -> Switches:
    return tuple([read() for read, _ in _SWITCHES])


def with_switches(wanted: Switches, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    differing = [
        (write, old, new)
        for (_, write), old, new in zip(_SWITCHES, switches(), wanted, strict=True)
        if old != new
    ]
    try:
        for write, _, new in differing:
            write(new)
        return function(*args, **kwargs)
    finally:
        for write, old, _ in differing:
            write(old)
