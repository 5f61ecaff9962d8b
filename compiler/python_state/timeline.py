"""Shows each call that runs itself the Python state of its own place in the forward pass.

The glue of all microbatches is rehearsed before the step. Its blocks and backward passes would so find only
what the last one left. Taking the glue's changes back and making them again needs no list of who reads them.
"""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

from stagecut.compiler.python_state.contents import Cache, Draws, as_table
from stagecut.compiler.python_state.holders import ABSENT, Attributes, Holder
from stagecut.compiler.python_state.ledger import Change

_TABLES = (dict, defaultdict, OrderedDict)


def edits_in(changes: Iterable[Change]) -> Iterator[Change]:
    """Those that can be made again, each with the state of its own key alone."""
    for change in changes:
        holder, old, new = change.holder, change.old, change.new
        if isinstance(holder, Cache | Draws) or isinstance(holder.value, Iterator) or not holder.can_redo:
            continue
        keys: Iterable[Any] = (change.key,)
        if not isinstance(holder, Attributes) and type(holder.value) in _TABLES:
            holder, old, new = Attributes(holder.value), as_table(old), as_table(new)
            keys = holder.changed(old, new)
        if isinstance(holder, Attributes):
            for key in keys:
                yield Change(holder, key, {key: old.get(key, ABSENT)}, {key: new.get(key, ABSENT)})
        else:
            yield change


class _Place:
    """One attribute, item or container, with each state that the glue has given it."""

    def __init__(self, first: Change) -> None:
        self._holder: Holder = first.holder
        self._key, self.states = first.key, [first.old]
        self.follows = True

    def show(self, state: Any) -> None:
        # A state that the glue never gave is the work of a block, or of another thread, and stays.
        holder = self._holder
        self.follows = self.follows and any(holder.has(each, self._key) for each in self.states)
        if self.follows:
            holder.write(state, (self._key,))

    @property
    def grows(self) -> bool:
        """As a log does, which blocks may add to."""
        is_container = isinstance(self._holder.value, Sized) and not isinstance(self._holder, Attributes)
        return is_container and len(self.states[0]) != len(self.states[-1])


class Timeline:
    """The edits of one step's rehearsals, in order. Between actions all of them are made."""

    def __init__(self) -> None:
        self._places: dict[tuple[int, Any], _Place] = {}
        self._edits: list[tuple[_Place, Change]] = []
        self._time = 0

    def add(self, edits: list[Change], times: Mapping[Any, int], spared: Collection[Any]) -> "Moments":
        """One microbatch's. `times` counts those before each call. The `spared` places are left alone."""
        start = len(self._edits)
        for edit in edits:
            place = self._places.get(edit.place) or self._places.setdefault(edit.place, _Place(edit))
            place.states.append(edit.new)
            self._edits.append((place, edit))
        for key, place in self._places.items():
            place.follows = place.follows and key not in spared and not place.grows
        self._time = len(self._edits)
        return Moments(self, {call: start + each for call, each in times.items()}, self._time)

    def __len__(self) -> int:
        return len(self._edits)

    def go_to(self, time: int) -> None:
        if time < self._time:
            states = {place: edit.old for place, edit in reversed(self._edits[time : self._time])}
        else:
            states = {place: edit.new for place, edit in self._edits[self._time : time]}
        self._time = time
        for place, state in states.items():
            place.show(state)


@dataclass(frozen=True)
class Moments:
    """Where one microbatch's calls lie in the timeline, and where its forward pass ends."""

    timeline: Timeline
    calls: Mapping[Any, int]
    end: int

    def reach(self, call: Any) -> None:
        if call in self.calls:
            self.timeline.go_to(self.calls[call])

    def leave(self) -> None:
        self.timeline.go_to(len(self.timeline))

    @contextlib.contextmanager
    def after_forward(self) -> Iterator[None]:
        self.timeline.go_to(self.end)
        try:
            yield
        finally:
            self.leave()
