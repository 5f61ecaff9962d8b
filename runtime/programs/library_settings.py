"""Notices edits of the libraries' modules that the user's glue calls, such as a pool's output size."""

from itertools import chain
from typing import Any

import numpy as np

from stagecut.compiler.lowering.script import Script
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.python_state.holders import identical

_SHAPING_FLOATS = ("scale_factor", "output_ratio")


class LibrarySettings:
    """A rehearsal skips those modules, and so would answer with the shapes that they used to return."""

    def __init__(self, script: Script, skeleton: Skeleton) -> None:
        self._lessons = script.lessons
        skipped = [
            line
            for line in script.calls()
            if line.kind == "module" and not (line.call.entered or line.call.opaque or line.call.all_names)
        ]
        self._subtrees = [
            skeleton.subtree(line.target)
            for line in skipped
            if line.parent and line.parent.call.entered and any(each.call.names for each in line.outward())
        ]
        # Anywhere, a setting may decide whether a module writes to its buffers.
        with_buffers = [
            path
            for path, each in script.modules.items()
            if buffers_of(each) and type(each).__module__.startswith("torch.")
        ]
        self._attributes = {path: vars(script.modules[path]) for path in chain(*self._subtrees, with_buffers)}
        self._before = {
            path: {name: each.copy() if type(each) is list else each for name, each in own.items()}
            for path, own in self._attributes.items()
        }
        self._lists = [
            each for own in self._attributes.values() for each in own.values() if type(each) is list
        ]
        self._values = self._read()

    def _read(self) -> list[Any]:
        return list(chain(*map(dict.values, self._attributes.values()), *self._lists))

    def problem(self) -> str | None:
        """Why the model must be lowered again. Rehearsals then go into that module."""
        if identical(self._values, values := self._read()):
            return None
        for path, now in self._attributes.items():
            for name, old in self._before[path].items():
                new = now.get(name)
                is_rate = isinstance(old, float) and isinstance(new, float) and name not in _SHAPING_FLOATS
                is_rate = is_rate and (old == 0) == (new == 0)  # At zero a layer may hand back its input.
                if (
                    name != "training"
                    and not is_rate
                    and _is_setting(old)
                    and _is_setting(new)
                    and old != new
                ):
                    self._lessons.followed.update(*(each for each in self._subtrees if path in each))
                    return f"{path}.{name} changed"
        self._values = values
        return None


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str | np.number | None)
