"""Compares what the calls of two recordings did, and what they stored."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stagecut.compiler.lowering.arguments import leaves, same_value
from stagecut.compiler.lowering.scribe import holds_fakes
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.timeline import edits_in
from stagecut.compiler.structure import Given, tensors_in

#: By its target and how often that has been called, each call with what it did.
Doings = dict[Any, tuple[Line, list[Any]]]
_PLAIN = (int, float, str, torch.dtype, np.generic, np.ndarray)


def doings(script: Script, describe: Callable[[Line], Any] | None = None) -> Doings:
    """By default the site and the numbers of each call that a call makes. None is left out."""
    done: dict[Line, list[Any]] = {line: [] for line in script.calls()}
    for line in script.lines:
        if line.parent and (described := (describe or _numbers)(line)):
            done[line.parent].append(described)
    seen: Counter[Any] = Counter()
    found = {}
    for line in done:
        seen[line.target] += 1
        found[line.target, seen[line.target]] = line, done[line.call.original or line]
    return found


def differing(first: Script, second: Script) -> set[Line]:
    """The calls of the first run whose own Python did something else in the second."""
    ours, theirs = doings(first), doings(second)
    return {line for key, (line, done) in ours.items() if key not in theirs or theirs[key][1] != done}


def computations(script: Script) -> Doings:
    """Only what reaches a result, since filling a cache may look at a shape or compute with constants."""
    used, described = {role for line in script.calls() for role in line.results}, {}
    for line in reversed(script.lines):
        is_effect = bool(line.call) or line.site[2] in ("set_item", "add_hook") or line.site[2].endswith("_")
        if is_effect or any(not role.pure or role in used for role in line.results):
            used.update(line.inputs)
            plain = (each for each in _arguments(line) if isinstance(each, _PLAIN))
            # An alike call's children have other paths.
            name = line.site[2].removeprefix(line.site[0])
            described[line] = line.site[1], name, list(map(_comparable, plain))
    return doings(script, described.get)


def computing_otherwise(script: Script | None, others: Doings) -> Iterator[tuple[Any, Line]]:
    """The calls that both have, and whose `computations` differ."""
    for key, (line, done) in computations(script).items() if script else ():
        if key in others and others[key][1] != done:
            yield key, line


def fills_tensors(change: Change) -> bool:
    return (
        bool(tensors_in(change.holder.results())) if isinstance(change.holder, Cache) else holds_fakes(change)
    )


def can_be_forgotten(change: Change) -> bool:
    """Not a new attribute that is None. The audit sees whether something else takes its place."""
    if type(change.key) is str and change.key not in change.old and change.new.get(change.key) is None:
        return False
    return change.holder.can_redo and change.holder.reversible and not isinstance(change.holder, Draws)


def is_filled_otherwise(script: Script, change: Change) -> bool:
    """Whether a call of this run stored another value in that place, or the change took something away."""
    if isinstance(change.holder.value, list | set) and len(change.new) < len(change.old):
        return True
    stored = {each.key: each.new for each in edits_in([change])}
    again = (each for line in script.calls() for each in line.call.changes if each.place == change.place)
    return any(
        not same_value(_comparable(each.new), _comparable(stored.get(each.key, each.new)))
        for each in edits_in(again)
    )


def _comparable(value: Any) -> Any:
    if type(value) is dict:
        return {key: _comparable(each) for key, each in value.items()}
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray | np.generic) else value


def _arguments(line: Line) -> list[Any]:
    return [each.example if isinstance(each, Given) else each for each in leaves(line.arguments)]


def _numbers(line: Line) -> Any:
    return line.site[1:], [each for each in _arguments(line) if isinstance(each, int | float)]
