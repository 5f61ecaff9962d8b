"""Compares the arguments of a rehearsed call with those in the script."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stagecut.compiler.graph.primitives import add_hook, carry_of, is_pending
from stagecut.compiler.lowering.arguments import is_array, is_mask, may_vary, same_value
from stagecut.compiler.lowering.local_objects import LocalObjects
from stagecut.compiler.lowering.outcome import Outcome
from stagecut.compiler.lowering.script import RESULT, Line, Role, Script
from stagecut.compiler.model.former_weights import current
from stagecut.compiler.private.modules import buffers_of, parameters_of
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.structure import LASTING, Branch, Given, Slot, flatten, parts_of

_PROPERTIES = operator.attrgetter("device", "requires_grad", "layout")


class Comparison:
    """Puts into the outcome each value that is an input of the graph, or should become one."""

    def __init__(
        self, script: Script, tensors: dict[Role, torch.Tensor], outcome: Outcome, stop: Callable[[str], None]
    ) -> None:
        """`stop` is called with a difference that no input can mend, and raises."""
        self._script, self._tensors, self._outcome, self._stop = script, tensors, outcome, stop
        #: What the code will replace and go on using, as it is before that.
        self._replaced = {name: find() for name in script.replaced if (find := script.finder(name))}
        #: The inputs of the graph that are objects of this run.
        self.local_objects = LocalObjects(outcome.journal)

    def match(self, line: Line, arguments: Any) -> None:
        self._compare(line, line.arguments, arguments)

    def match_buffers(self, changes: list[Change]) -> None:
        """After the run. An assignment is no call of torch's, so no line stands for it."""
        expected = {
            (id(buffers_of(self._script.modules[path])), name): (line, role)
            for line, path, name, role in self._script.assigned
            if all(each.call.entered and not each.call.runs_itself for each in line.outward())
        }
        made = {each.place: each.new.get(each.key) for each in changes}
        for place in made.keys() | expected.keys():
            line, role = expected.get(place, (self._script.lines[0], None))
            if role is None or place not in made:
                # A lasting tensor may be in that place already.
                is_same = role is not None and bool(role.name or role.outside is not None)
            else:
                is_same = self._tensors.get(role, made[place]) is made[place]
            if not is_same:
                self._outcome.note(f"the code assigns the buffer {place[1]} otherwise", line)

    def _compare(self, line: Line, expected: Any, value: Any) -> None:
        kind = type(expected)
        if kind is Slot:
            role = line.inputs[expected.index]
            if self._tensors.get(role, self) is not (value := current(value)):
                self._meet(line, role, value)
        elif kind is Branch:
            self._compare_parts(line, expected, value)
        elif kind is Given and not line.specialised and _fits(expected.example, value, line):
            self._give(expected, value)
            if line.target is not add_hook and line.kind != "hook" and not self._script.writes_arrays:
                self.local_objects.note(line, value)
        elif line.target is operator.getitem and is_mask(expected) and is_mask(value):
            if not np.array_equal(expected, value):
                self._stop(f"an array that selects elements has changed ({line.site[1]})")
        elif not self._is_same(expected.example if kind is Given else expected, value):
            self._differ(line, expected, value)

    def _is_same(self, old: Any, new: Any) -> bool:
        """A callee may change a lasting object, so an equal one is another."""
        is_lasting = hasattr(new, "__dict__") and not callable(new) and self._outcome.journal.knows(new)
        return old is new or (not is_lasting and same_value(old, new))

    def _give(self, given: Given, value: Any) -> None:
        if self._script.writes_arrays and is_array(value):
            value = value.copy() if isinstance(value, np.ndarray) else value.clone()
        self._outcome.given[given] = value
        if self._outcome.journal.knows(value):
            self._outcome.given.setdefault(LASTING, {})[id(value)] = value

    def _compare_parts(self, line: Line, expected: Branch, value: Any) -> None:
        kind = type(value)
        if kind is not expected.kind:
            self._stop(f"an argument of {line.site[2]} is a {kind.__name__} now ({line.site[1]})")
        layouts = expected.items
        if kind is tuple or kind is list:
            keys, items = None, value
        elif kind is dict:
            keys, items = tuple(value), value.values()
            if keys and type(keys[0]) is not str and not same_value(expected.keys, keys):
                keys = ()  # 1, 1.0 and True are equal.
        else:
            if not same_value(
                expected.default_factory, value.default_factory if isinstance(value, defaultdict) else None
            ):
                self._stop(f"{line.site[2]} is given a dict with another default ({line.site[1]})")
            keys, items, attributes = parts_of(value)
            keys = (keys, [name for name, _ in attributes])
            items = (*items, *(item for _, item in attributes))
            layouts += tuple(item for _, item in expected.attributes)
            keys = expected.keys if keys == (expected.keys, [name for name, _ in expected.attributes]) else ()
        if keys != expected.keys or len(items) != len(layouts):
            self._stop(f"{line.site[2]} has other arguments now ({line.site[1]})")
        # Most of a rehearsal's time goes here, so the usual cases make no call.
        for layout, item in zip(layouts, items, strict=True):
            if layout is item:
                continue
            if type(layout) is not Branch:
                if type(layout) is not Slot or self._tensors.get(line.inputs[layout.index], self) is not item:
                    self._compare(line, layout, item)
            elif layout.items or layout.kind is not dict or type(item) is not dict or item:
                self._compare_parts(line, layout, item)

    def _meet(self, line: Line, role: Role, value: Any) -> None:
        """A tensor that no line has answered with."""
        is_new = role not in self._tensors and isinstance(value, torch.Tensor)
        if not is_new or carry_of(value) != role.carry or (is_pending(value) and not role.carry):
            self._stop(f"{line.site[2]} is given another tensor ({line.site[1]})")
        if role.carry:
            fits = _like(role, value)
            self._outcome.given[role.given] = value
        elif role.name:
            path, _, name = role.name.rpartition(".")
            module = self._script.modules[path]
            if name in parameters_of(module):
                fits = parameters_of(module)[name] is value
            else:
                fits = (
                    _like(role, value) and self._replaced.get(role.name, getattr(module, name, None)) is value
                )
                fits = fits and value.requires_grad == role.requires_grad
                fits = fits and (value.is_sparse == role.is_sparse or type(value) is not torch.Tensor)
                self._outcome.state[role.name] = value
        elif role.outside is None:
            fits = _like(role, value)
        else:
            old = role.outside
            fits = _like(role, value) and _PROPERTIES(value) == _PROPERTIES(old)
            if role.given and not line.specialised:
                self._give(role.given, value)
                if is_array(value) and not self._script.writes_arrays:
                    self.local_objects.note(line, value)
            elif fits and value is not old:
                self._vary(line, f"{line.site[2]} is given a new tensor ({line.site[1]})", role.given is None)
        if not fits:
            self._stop(f"{line.site[2]} is given another tensor ({line.site[1]})")
        self._tensors[role] = value

    def _differ(self, line: Line, expected: Any, value: Any) -> None:
        old = expected.example if type(expected) is Given else expected
        problem = f"an argument of {line.site[2]} went from {_brief(old)} to {_brief(value)} ({line.site[1]})"
        operation = line.site[2] if line.kind == "torch" else None
        if line.target == RESULT or not may_vary(operation, value) or not _fits(old, value, line):
            self._stop(problem)
        self._vary(line, problem, type(expected) is not Given)

    def _vary(self, line: Line, problem: str, mendable: bool) -> None:
        """Goes on, to find all that must become inputs of the graph."""
        if line.specialised or not mendable:
            self._stop(problem)
        self._outcome.varying.add(line.site)
        self._outcome.note(problem)


def _like(role: Role, tensor: torch.Tensor) -> bool:
    return tensor.shape == role.shape and tensor.dtype == role.dtype


def _fits(old: Any, new: Any, line: Line) -> bool:
    if line.target is add_hook:
        return callable(new)
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return (old.shape, old.dtype) == (new.shape, new.dtype)
    if isinstance(new, float) and new == 0 and line.kind == "torch" and not may_vary(line.site[2], new):
        return False
    return type(old) is type(new) and not flatten(new)[0]


def _brief(value: Any) -> str:
    return repr(value)[:40] if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
