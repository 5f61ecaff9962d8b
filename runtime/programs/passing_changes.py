"""Notes what leaves and backward passes change, since a change that a step takes back would not show."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.python_state.contents import LONG, Cache, Draws
from stagecut.compiler.python_state.holders import Attributes, Holder
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.walk import SET_BY_ANY_NAME

Around = Callable[[], contextlib.AbstractContextManager[None]]


class PassingChanges:
    """Of one program. It keeps the first change of each holder by each call or party."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, Hashable], tuple[Holder, Any, Any]] = {}

    def watch(
        self, author: Hashable, reach: Reach, matters: Callable[[Any, set[str]], bool]
    ) -> Around | None:
        """Returns what goes around the author's code, if anything need.

        `matters` says of a holder's key, and of the names that may change, if other code needs them.
        """
        assigned, changed, holders = reach.assigns(), reach.may_change(), {}
        for key, holder in reach.holders().items():
            names = holder.names & (changed if _is_large(holder.value) else reach.names)
            if isinstance(holder, Attributes):
                names = assigned if SET_BY_ANY_NAME & reach.names else assigned & holder.read().keys()
            if names and not isinstance(holder, Cache | Draws) and matters(key, names):
                holders[key] = holder
        return functools.partial(self._around, author, holders) if holders else None

    @contextlib.contextmanager
    def _around(self, author: Hashable, holders: Mapping[Any, Holder]) -> Iterator[None]:
        before = {key: each.read() for key, each in holders.items() if (key, author) not in self._seen}
        yield
        for key, old in before.items():
            if holders[key].changed(old, new := holders[key].read()):
                self._seen[key, author] = holders[key], old, new

    def clear(self) -> None:
        self._seen.clear()

    def changes(self, holders: Mapping[Any, Holder], others: bool = False) -> list[Change]:
        """As changes of these holders. With `others`, also those of holders that are not among them."""
        return [
            Change(holder, part, old, new)
            for (key, _), (own, old, new) in self._seen.items()
            if (holder := holders.get(key, own if others else None))
            for part in holder.changed(old, new)
        ]


def _is_large(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size > LONG
    return isinstance(value, list | dict) and len(value) > LONG
