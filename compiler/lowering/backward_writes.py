"""Finds what backward code changes that a graph would hand it a copy of, or share between microbatches."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stagecut.compiler.graph.state_names import unnamed
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import BackwardCode, Script
from stagecut.compiler.python_state.fingerprints import may_change
from stagecut.compiler.python_state.holders import ABSENT, Attributes, cell_value
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.names import ASSIGNS, depends_on, names_changed, names_used


def changed_argument(
    arguments: Sequence[Any],
    code: Sequence[BackwardCode],
    context: Mapping[str, Any],
    journal: Journal,
    script: Script,
) -> str | None:
    """Where that code changes a list or dict among these, or an object that this run has made.

    A graph builds such a container anew for each call, and holds the object that lowering saw. `context`
    has the attributes of a custom function's `ctx`.
    """
    pending, copied = list(arguments) if code else [], set()
    for each in pending:
        if id(each) not in copied and may_change(each) and not isinstance(each, torch.Tensor):
            if isinstance(each, list | tuple | dict):
                pending += each.values() if isinstance(each, dict) else each
            elif journal.knows(each):
                continue
            copied |= {id(each), id(getattr(each, "__dict__", each))}
    if not copied:
        return None
    reach = Reach.of_backward(code, script, context)
    changes, assigns = reach.changes(), reach.assigns()
    for holder in (each for each in reach.holders().values() if id(each.value) in copied):
        names = assigns & holder.read().keys() if isinstance(holder, Attributes) else changes & holder.names
        if names:
            return f"the backward pass changes {min(names)}, which it is handed ({reach.where(names)})"
    return None


def variables_of(hook: Any, journal: Journal) -> list[str]:
    """Names in `Effects` for the variables of this run that a hook both changes and reads."""
    if not isinstance(hook, types.FunctionType):
        return []
    code, found = hook.__code__, []
    for name, cell in zip(code.co_freevars, hook.__closure__ or (), strict=True):
        if name in names_changed(code) and depends_on(code, {name}) and not journal.knows(cell):
            value = cell_value(cell)
            if ASSIGNS + name in names_used(code) or value is ABSENT:
                found.append(unnamed("variable", id(cell)))
            elif not journal.knows(value):
                found.append(unnamed("variable", id(value)))
    return found
