"""Compares what the calls of two recordings did."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stagecut.compiler.lowering.arguments import examples
from stagecut.compiler.lowering.script import Line, Script

#: The `numbered` calls, each with what it did.
Doings = dict[Any, tuple[Line, list[Any]]]
_PLAIN = (int, float, str, torch.dtype, np.generic, np.ndarray)


def doings(script: Script, describe: Callable[[Line], Any] | None = None) -> Doings:
    """By default the site and the numbers of each call that a call makes. None is left out."""
    done: dict[Line, list[Any]] = {line: [] for line in script.calls()}
    for line in script.lines:
        if line.parent and (described := (describe or _numbers)(line)):
            done[line.parent].append(described)
    return {key: (line, done[line.call.original or line]) for key, line in numbered(script).items()}


def numbered(script: Script) -> dict[Any, Line]:
    """Each call by its target and how often that has been called."""
    seen: Counter[Any] = Counter()
    found = {}
    for line in script.calls():
        seen[line.target] += 1
        found[line.target, seen[line.target]] = line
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
            plain = (each for each in examples(line.arguments) if isinstance(each, _PLAIN))
            # An alike call's children have other paths.
            name = line.site[2].removeprefix(line.site[0])
            described[line] = line.site[1], name, list(map(comparable_value, plain))
    return doings(script, described.get)


def computing_otherwise(script: Script | None, others: Doings) -> Iterator[tuple[Any, Line]]:
    """The calls that both have, and whose `computations` differ."""
    for key, (line, done) in computations(script).items() if script else ():
        if key in others and others[key][1] != done:
            yield key, line


def comparable_value(value: Any) -> Any:
    if type(value) is dict:
        return {key: comparable_value(each) for key, each in value.items()}
    return (value.shape, value.tobytes()) if isinstance(value, np.ndarray | np.generic) else value


def _numbers(line: Line) -> Any:
    return line.site[1:], [each for each in examples(line.arguments) if isinstance(each, int | float)]
