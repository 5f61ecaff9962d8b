"""Hides compiling from torch's tools that watch a run, such as `FlopCounterMode`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from stagecut.compiler.private.dispatch import no_dispatch_modes
from stagecut.compiler.private.modules import global_forward_hooks

_TOOLS = ("torch.utils.", "torch.distributed._tools.", "torch.distributed.tensor.debug.")


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """They would count the fake model's work, and their hooks would become part of the graph."""
    hidden = [
        (hooks, key, hook)
        for hooks in global_forward_hooks()
        for key, hook in hooks.items()
        if str(getattr(hook, "__module__", "")).startswith(_TOOLS)
    ]
    # Each keeps its place among the user's own hooks.
    for hooks, key, _ in hidden:
        hooks[key] = lambda *args: None
    try:
        with no_dispatch_modes():
            yield
    finally:
        for hooks, key, hook in hidden:
            hooks[key] = hook


@contextlib.contextmanager
def profiled(hook: Callable[..., Any]) -> Iterator[None]:
    """Takes this thread's profile hook from any profiler, and hands it back."""
    previous: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)
        if hasattr(previous, "enable"):
            previous.enable()
