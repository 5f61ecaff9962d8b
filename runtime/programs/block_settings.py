"""Notices edits of what the user's blocks read. A rehearsal skips blocks, and so would not."""

import enum
import functools
from typing import Any

import torch

from stagecut.compiler.lowering.script import Script
from stagecut.compiler.private.modules import CHILDREN
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import ASSIGNS, depends_on


class BlockSettings:
    """After such an edit a block may return other shapes, or begin to talk to other code."""

    def __init__(self, script: Script) -> None:
        self._script, self._lessons = script, script.lessons
        self._followed = self._lessons.follows_blocks
        skipped = [
            line
            for line in script.calls()
            if line.kind == "module" and line.call.names and not line.call.entered and line.path
        ]
        #: The names in code that a rehearsal could go into, and in code that needs real values.
        self._open = {name for line in skipped if not line.is_in_leaf for name in line.call.names}
        self._closed = {name for line in skipped if line.is_in_leaf for name in line.call.names}
        #: The names of what the model sets itself, and does not only draw from or add to.
        self._assigned = {
            name for name in script.written if ASSIGNS + name in script.calls()[0].call.all_names
        }
        changes = [change for line in script.calls() for change in line.call.changes]
        on_modules = {each.key for each in changes if _is_on_a_module(each)}
        #: The attributes that it changes only on other objects, so that a module's own may be a setting.
        self._elsewhere = {each.key for each in changes} - on_modules
        modules = [script.modules[line.path] for line in skipped]
        self._is_read = functools.cache(
            lambda names: any(depends_on(code, names) for code, _ in script.functions)
        )
        hooks = [line for line in script.calls() if line.kind == "hook"]
        self._in_hooks = {name for line in hooks for name in line.call.names}
        self._journal = (
            script.journal(*modules, *(each.call.callee for each in hooks)) if skipped or hooks else None
        )
        if self._journal:
            self._journal.watch_all_shared()
            self._journal.watch_environment()

    def problem(self) -> str | None:
        """Why the model must be lowered again."""
        for change in self._journal.changes() if self._journal else ():
            if isinstance(change.holder, Cache | Draws):
                continue
            old = change.old.get(change.key) if isinstance(change.old, dict) else None
            is_attached = change.key is not None and old is None
            names = change.names - (self._assigned if is_attached else self._script.written) - {"training"}
            if _is_on_a_module(change):
                names |= change.names & self._elsewhere
            values: list[Any] = change.holder.gained(change.old, change.new, change.key)
            if change.is_log and not any(map(callable, values)) and not self._is_read(frozenset(names)):
                continue
            if names & self._in_hooks and any(map(self._is_new_code, values)):
                return f"a hook calls another function through {min(names & self._in_hooks)}"
            if names & self._open and not self._followed:
                self._lessons.follows_blocks = True
                return f"{min(names & self._open)} changed, which a block reads"
            if names & self._closed and any(_is_switch(old, each) for each in values):
                return f"the setting {min(names & self._closed)} changed"
        return None

    def _is_new_code(self, value: Any) -> bool:
        code = getattr(value, "__code__", None)
        return callable(value) and not any(code is each for each, _ in self._script.functions)


def _is_on_a_module(change: Change) -> bool:
    return isinstance(change.holder.value, dict) and CHILDREN in change.holder.value


def _is_switch(old: Any, new: Any) -> bool:
    """Whether it is likely to pick a branch, and unlikely to change on every step."""
    is_turned = isinstance(old, int | float) and isinstance(new, float) and (old == 0) != (new == 0)
    is_attached = old is None and not isinstance(new, int | float | torch.Tensor | None)
    return isinstance(new, bool | str | enum.Enum) or is_turned or is_attached
