"""Python's profile hook, through which lowering and rehearsals see functions run."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from stagecut.compiler.private.dispatch import no_torch_function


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


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Our own calls are neither recorded nor watched."""
    watcher = sys.getprofile()
    sys.setprofile(None)
    try:
        with no_torch_function():
            yield
    finally:
        sys.setprofile(watcher)
