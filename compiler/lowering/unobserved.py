"""Hides compiling from torch's tools that watch a run, such as `FlopCounterMode`."""

import contextlib
from collections.abc import Iterator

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
        if _is_a_tools(hook)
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


def users_global_hooks() -> list[int]:
    """The numbers of the other hooks that run for every module."""
    return [key for hooks in global_forward_hooks() for key, hook in hooks.items() if not _is_a_tools(hook)]


def _is_a_tools(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(_TOOLS)
