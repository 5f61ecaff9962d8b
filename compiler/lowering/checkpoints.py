"""Finds calls of torch's `checkpoint` whose second run would differ from the first.

A graph recomputes exactly, so only the code around such a call can give the plain model's gradients.
"""

import functools
import itertools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import Reason
from stagecut.compiler.graph.nodes import Effects, info
from stagecut.compiler.graph.state_names import kind_of
from stagecut.compiler.lowering.arguments import same_value
from stagecut.compiler.lowering.containers import behind
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.script import USE_RECOMPUTE, Line
from stagecut.compiler.lowering.trace import Trace, source_line
from stagecut.compiler.private.watched import CheckpointCall
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.fingerprints import fingerprint
from stagecut.compiler.python_state.holders import ABSENT, Holder, cell_value
from stagecut.compiler.python_state.ledger import differences
from stagecut.compiler.python_state.names import depends_on
from stagecut.compiler.python_state.walk import CONTAINERS

_AS_ARGUMENT = "Pass it to checkpoint as an argument that stays as it is, or use the Recompute pass."


@dataclass
class _Region:
    """What one call ran, and the state when that was last compared."""

    line: Line
    source: str
    functions: set[types.CodeType]
    modules: set[Any]
    reads: set[str]
    state: dict[Holder, Any]
    #: How long the trace's list of written tensors was.
    writes: int

    def reason(self, name: str) -> Reason:
        return Reason.of(
            f"checkpoint reads another {name} in the backward pass ({self.source})", _AS_ARGUMENT
        )


class Checkpoints:
    """Of one recording."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._regions: list[_Region] = []

    def begin(self, call: CheckpointCall) -> Callable[[Any], None]:
        """Call what it returns with the checkpoint's result."""
        trace, scribe, caller, source = self._trace, self._trace.scribe, self._trace.frame, source_line()
        line, before, writes = scribe.current, scribe.journal.snapshot(), len(trace.written_names)
        nodes, lines, functions = len(caller.graph.nodes), len(scribe.script.lines), set[types.CodeType]()
        scribe.listeners.append(functions)
        scribe.script.checkpoint_calls[line] += 1
        trace.recompute_depth += 1

        def end(result: Any) -> None:
            trace.recompute_depth -= 1
            scribe.listeners.pop()
            if not (line and torch.is_grad_enabled()):
                return
            line.call.checkpoints = True
            line.call.checkpointed += differences(before)
            made = itertools.islice(reversed(caller.graph.nodes), len(caller.graph.nodes) - nodes)
            effects = [info(node).effects for node in made]
            for what in self._differences(call, effects, functions, trace.written_names[writes:]):
                caller.give_up(Reason.of(f"checkpoint {what} ({source})", USE_RECOMPUTE))
            if functions or line.call.names:
                inside = [each.target for each in scribe.script.lines[lines:] if each.kind == "module"]
                modules = {each for path in inside for each in trace.fake_model.skeleton.subtree(path)}
                reads = {name for each in effects for name in each.reads}
                state, count = scribe.journal.snapshot(), len(trace.written_names)
                self._regions.append(region := _Region(line, source, functions, modules, reads, state, count))
                scribe.containers.note(line, [call.function, *call.arguments], is_fixed=True)
                marks = [(name, mark, mark()) for name, mark in self._variables(call)]
                scribe.on_leaving[line].append(functools.partial(self._leave, region, caller, marks))
                if line.parent and (objects := self._objects_of(call)):
                    scribe.on_leaving[line].append(functools.partial(self._pass_on, region, line, objects))

        return end

    def learn(self) -> None:
        """After the forward pass, when the state is what the backward pass will find."""
        while self._regions:
            for name in self._changed(region := self._regions.pop()):
                self._trace.scribe.lessons.whole.setdefault("", region.reason(name))

    def _differences(
        self, call: CheckpointCall, effects: list[Effects], functions: set[types.CodeType], written: list[str]
    ) -> Iterator[str]:
        """Those that the region shows by itself. `checkpoint` puts back only torch's global generators."""
        script = self._trace.scribe.script
        for name in written:
            if name not in script.weights:
                yield f"changes {'a tensor' if kind_of(name) else name} a second time"
        generators = (script.generators.get(name) for each in effects for name in each.state)
        draws = not call.preserves_draws and any(each.random for each in effects)
        if draws or any(isinstance(each, torch.Generator) for each in generators):
            yield "changes a generator a second time"
        if script.reenters and any("is_grad_enabled" in each.co_names for each in functions):
            yield "runs code that asks whether gradients are on"
        contexts = getattr(call.contexts, "func", call.contexts)
        is_users = isinstance(contexts, types.FunctionType) and script.authors.is_own(contexts.__module__)
        if is_users and "create_selective_checkpoint_contexts" not in contexts.__code__.co_names:
            yield "has a context of its own for the second run"

    def _leave(self, region: _Region, caller: Frame, marks: list[tuple[str, Any, Any]]) -> None:
        """What the caller itself has changed needs only the caller to stay whole."""
        changed = [name for name, mark, old in marks if old is not None and mark() != old]
        for name in (*changed, *self._changed(region)):
            caller.give_up(region.reason(name))
        region.state, region.writes = self._trace.scribe.journal.snapshot(), len(self._trace.written_names)

    def _objects_of(self, call: CheckpointCall) -> list[Any]:
        """The lists, dicts and the like that it has from this run."""
        knows = self._trace.scribe.journal.knows
        found = behind([call.function, *call.arguments], knows)
        return [each for each in found if self._is_container(each) and not knows(each)]

    def _is_container(self, value: Any) -> bool:
        is_users = self._trace.scribe.script.authors.is_own(type(value).__module__)
        is_object = is_users and not isinstance(value, nn.Module | torch.Tensor)
        return is_object or isinstance(value, (*CONTAINERS, types.SimpleNamespace))

    def _pass_on(self, region: _Region, line: Line, objects: list[Any], old: Any = None) -> None:
        """As each call around it ends, since one of those may have lent it an object and changed that."""
        now = self._contents(objects)
        if old is not None and now != old:
            self._trace.frame.give_up(region.reason("object"))
        if line.parent:
            check = functools.partial(self._pass_on, region, line.parent, objects, now)
            self._trace.scribe.on_leaving[line.parent].append(check)

    def _changed(self, region: _Region) -> Iterator[str]:
        """The lasting state that it reads, and that has changed since."""
        scribe = self._trace.scribe
        modules, authors = scribe.script.modules, scribe.script.authors
        for name in region.reads.intersection(self._trace.written_names[region.writes :]):
            yield kind_of(name) or name
        for change in differences(region.state):
            if (
                isinstance(change.holder, Draws | Cache)
                or change.is_log
                or same_value(change.old, change.new)
            ):
                continue
            owner = scribe.journal.owners.get(id(change.holder.value))
            is_called = any(owner is modules[each] for each in region.modules)
            is_near = (
                owner is None or is_called or any(owner is modules[at.path] for at in region.line.outward())
            )
            names = {change.key} if isinstance(change.key, str) else change.names
            is_read = any(depends_on(code, names) for code in region.functions)
            if (is_near and is_read) or (is_called and not authors.is_own(type(owner).__module__)):
                yield min(names, default="object")

    def _variables(self, call: CheckpointCall) -> Iterator[tuple[str, Callable[[], Any]]]:
        """Its arguments and those that its function closes over, each with a way to tell its value."""
        pending, seen = [call.function], set()
        for each in pending:
            if isinstance(each, functools.partial):
                pending.append(each.func)
            elif isinstance(each, types.FunctionType) and each not in seen:
                seen.add(each)
                for name, cell in zip(each.__code__.co_freevars, each.__closure__ or (), strict=True):
                    pending.append(cell_value(cell))
                    yield name, functools.partial(self._in_cell, cell)
        for each in call.arguments:
            if not isinstance(each, torch.Tensor):
                yield f"{type(each).__name__} as its argument", functools.partial(self._contents, each)

    def _in_cell(self, cell: types.CellType) -> Any:
        """It keeps no tensor alive."""
        value = cell_value(cell)
        if isinstance(value, torch.Tensor):
            return self._trace.tracked(value)
        if value is ABSENT:
            return None
        return value if isinstance(value, int | float | str) else id(value), self._contents(value)

    def _contents(self, value: Any) -> Any:
        knows = self._trace.scribe.journal.knows
        return fingerprint(value, lambda each: knows(each) or isinstance(each, nn.Module), by_tensors=True)
