"""Tells the objects that a run has made from those that were there before it, and so may hold state."""

import gc
import operator
from functools import partial
from typing import Any


def begin_run() -> None:
    """Empties the collector's young generations. It must then stay paused, but for the youngest."""
    gc.collect(1)


def is_old(value: Any) -> bool:
    """False for what the collector does not track, such as a dict of numbers."""
    young = (reversed(gc.get_objects(generation)) for generation in (0, 1))
    return gc.is_tracked(value) and not any(any(map(partial(operator.is_, value), each)) for each in young)
