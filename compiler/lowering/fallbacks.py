"""Calls that fail on some values, inside a `try` of the model's. A graph has no `except`."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from stagecut.compiler.errors import StagecutError, fix_for
from stagecut.compiler.lowering.trace import Trace
from stagecut.compiler.python_state.names import is_in_try

FAIL_ON_VALUES = frozenset(
    {"cholesky", "eig", "eigh", "eigvals", "eigvalsh", "inv", "inverse", "lstsq", "pinv", "solve", "svd"}
)


def keep_catcher_whole(trace: Trace) -> str | None:
    """The code with a `try` around the call in progress, unless a cut needs it. Says what a graph lacks."""
    scribe = trace.scribe
    place: FrameType | None = sys._getframe()
    while place and not (scribe.journal.is_users(place.f_code) and is_in_try(place)):
        place = place.f_back
    calls = scribe.current.outward() if scribe.current and place else ()
    catcher = next((line for line in calls if place and place.f_code in line.call.functions), None)
    if place is None or catcher is None:
        return None
    reason = f"it may catch an error that tensors decide ({place.f_code.co_filename}:{place.f_lineno})"
    if not scribe.lessons.opens_state and catcher.kind == "module":
        scribe.lessons.closed_state = True
        scribe.lessons.whole.setdefault(catcher.path, reason)
    return f"No `except` got this, as {catcher.site[2]} runs as a graph, though {reason}. {fix_for(reason)}"


def caught_by_the_model(trace: Trace, function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns what the graph calls."""
    complaint = keep_catcher_whole(trace)
    return refusing_errors(function, complaint) if complaint else function


def refusing_errors(function: Callable[..., Any], complaint: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def refusing(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (RuntimeError, ArithmeticError, AssertionError, IndexError, ValueError) as error:
            raise StagecutError(f"{error}\n{complaint}") from error

    return refusing
