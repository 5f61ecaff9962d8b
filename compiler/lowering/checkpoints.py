"""Finds calls of torch's `checkpoint` whose second run would differ from the first.

A graph recomputes exactly, so only the code around such a call can give the plain model's gradients.
"""

import functools
import itertools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stagecut.compiler.errors import Reason
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.lowering.arguments import same_value
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.scribe import is_state
from stagecut.compiler.lowering.script import USE_RECOMPUTE, Line
from stagecut.compiler.lowering.trace import Trace, source_line
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.python_state.contents import Draws
from stagecut.compiler.python_state.holders import ABSENT, Holder, cell_value
from stagecut.compiler.python_state.ledger import differences
from stagecut.compiler.python_state.names import depends_on

_AS_ARGUMENT = "Pass it to checkpoint as an argument."


@dataclass
class _Region:
    """What one call ran."""

    line: Line
    source: str
    functions: set[types.CodeType]
    called: set[Any]
    #: The Python state when it returned.
    after: dict[Holder, Any]


class Checkpoints:
    """Of one recording."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._regions: list[_Region] = []

    def begin(self, function: Any) -> Callable[[Any], None]:
        """Call what it returns with the checkpoint's result."""
        trace, scribe, caller, source = self._trace, self._trace.scribe, self._trace.frame, source_line()
        line, before = scribe.current, scribe.journal.snapshot()
        nodes, lines, functions = len(caller.graph.nodes), len(scribe.script.lines), set[types.CodeType]()
        scribe.listeners.append(functions)
        trace.recompute_depth += 1

        def end(result: Any) -> None:
            trace.recompute_depth -= 1
            scribe.listeners.pop()
            if not (line and torch.is_grad_enabled()):
                return
            line.call.checkpoints = True
            line.call.checkpointed += differences(before)
            for node in itertools.islice(reversed(caller.graph.nodes), len(caller.graph.nodes) - nodes):
                for name in filter(None, map(self._changed_twice, info(node).effects.state)):
                    cause = f"checkpoint changes {name} a second time ({source})"
                    caller.give_up(Reason.of(cause, USE_RECOMPUTE))
            if scribe.script.reenters and any("is_grad_enabled" in each.co_names for each in functions):
                cause = f"a reentrant checkpoint asks whether gradients are on ({source})"
                caller.give_up(Reason.of(cause, USE_RECOMPUTE))
            if functions or line.call.names:
                inside = [each.target for each in scribe.script.lines[lines:] if each.kind == "module"]
                called = {each for path in inside for each in trace.fake_model.skeleton.subtree(path)}
                self._regions.append(_Region(line, source, functions, called, scribe.journal.snapshot()))
            if variables := self._variables(function):
                scribe.on_leaving[line].append(functools.partial(self._compare, variables, caller, source))

        return end

    def learn(self) -> None:
        """After the forward pass, when the state is what the backward pass will find."""
        scribe = self._trace.scribe
        modules, authors = scribe.script.modules, scribe.script.authors
        paths = {id(module): path for path, module in modules.items()} if self._regions else {}
        for region in self._regions:
            for change in differences(region.after):
                owner = paths.get(id(scribe.journal.owners.get(id(change.holder.value))))
                names = {change.key} if isinstance(change.key, str) else change.names
                if isinstance(change.holder, Draws) or not is_state(change):
                    continue
                if owner not in (
                    None,
                    *region.called,
                    *(each.path for each in region.line.outward()),
                ) or same_value(change.old, change.new):
                    continue
                is_librarys = owner in region.called and not authors.is_own(
                    type(modules[str(owner)]).__module__
                )
                if is_librarys or any(depends_on(code, names) for code in region.functions):
                    cause = f"checkpoint reads another {min(names)} in the backward pass ({region.source})"
                    scribe.lessons.whole.setdefault("", Reason.of(cause, _AS_ARGUMENT))
        self._regions.clear()

    def _changed_twice(self, name: str) -> str | None:
        """`checkpoint` puts back torch's global generators, and nothing else."""
        path, _, attribute = name.rpartition(".")
        modules, script = self._trace.fake_model.modules, self._trace.scribe.script
        if name in script.lessons.contested and name not in self._trace.really_written:
            return None
        if isinstance(script.generators.get(name), torch.Generator):
            return "a generator"
        return name if path in modules and attribute in buffers_of(modules[path]) else None

    def _variables(self, function: Any) -> list[tuple[str, types.CellType, Any]]:
        """Those that it closes over, with their values."""
        found, pending, seen = [], [function], set()
        for each in pending:
            if isinstance(each, functools.partial):
                pending.append(each.func)
            elif isinstance(each, types.FunctionType) and each not in seen:
                seen.add(each)
                for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
                    pending.append(cell_value(cell))
                    found.append((name, cell, self._mark(cell)))
        return found

    def _compare(self, variables: list[tuple[str, types.CellType, Any]], caller: Frame, source: str) -> None:
        for name, cell, old in variables:
            if old is not ABSENT and old is not self._mark(cell):
                cause = f"checkpoint reads another {name} in the backward pass ({source})"
                caller.give_up(Reason.of(cause, _AS_ARGUMENT))

    def _mark(self, cell: types.CellType) -> Any:
        """It keeps no tensor alive."""
        value = cell_value(cell)
        return self._trace.tracked(value) if isinstance(value, torch.Tensor) else value
