"""Runs the model's Python again without computing anything, and compares what it asks for with the script.

Each torch call is answered from the script with a *stand-in*, a tensor without values. A call that runs its
own forward at run time is skipped. If the Python asks for the same, the graph is right for it, wherever the
Python got its values from. What the Python changes on the way, such as a counter, stays changed.
"""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from stagecut.compiler.graph.primitives import add_hook, carry_of
from stagecut.compiler.graph.switches import modes_restorer
from stagecut.compiler.lowering.arguments import (
    UNSCRIPTED,
    as_recorded,
    captured_by,
    leaves,
    removable,
    show_conversion,
)
from stagecut.compiler.lowering.comparison import Comparison
from stagecut.compiler.lowering.hooks import hooks_cued
from stagecut.compiler.lowering.kept_containers import KeptContainers, change_in_words
from stagecut.compiler.lowering.lower import collector_paused
from stagecut.compiler.lowering.outcome import Outcome
from stagecut.compiler.lowering.scopes import effect_of_built_in, scope_of
from stagecut.compiler.lowering.script import RESULT, Line, Script, modes
from stagecut.compiler.lowering.side_places import viewed
from stagecut.compiler.lowering.stand_ins import StandIns
from stagecut.compiler.lowering.trace import source_line
from stagecut.compiler.lowering.unobserved import unobserved
from stagecut.compiler.model.objective import LOSS, Objective, own_loss
from stagecut.compiler.model.overrides import is_overridden, own_forward
from stagecut.compiler.model.precision import cast_arguments
from stagecut.compiler.private.dispatch import FakeTensor, no_torch_function, set_grad_enabled
from stagecut.compiler.private.modules import CALL, CONVERT, hooked_forward
from stagecut.compiler.private.watched import (
    CHECKPOINT,
    ENTER_NO_GRAD,
    REENTRANT_CHECKPOINT,
    is_checkpoints_own,
)
from stagecut.compiler.python_state.contents import Cache
from stagecut.compiler.python_state.holders import ABSENT
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import ASSIGNS
from stagecut.compiler.python_state.output import HeldOutput
from stagecut.compiler.python_state.profiling import profiled, unwatched
from stagecut.compiler.python_state.timeline import edits_in
from stagecut.compiler.python_state.walk import SET_BY_ANY_NAME
from stagecut.compiler.structure import Slot, flatten, map_tensors, tensors_in, unflatten

_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
_PATCHES_FORWARD = (ASSIGNS + "forward", ASSIGNS + "__class__", "patch", *SET_BY_ANY_NAME)


class _Stop(BaseException):
    """Not an `Exception`, which the model might catch."""


class _Guessed(BaseException):
    """The loss function asks for a value."""


class Rehearsal(TorchFunctionMode):
    """With `watched`, it follows the user's own code, to note and undo what that changes."""

    def __init__(self, script: Script, watched: bool, computes: bool = False) -> None:
        super().__init__()
        self._script, self._lines, self._watched, self._computes = script, script.lines, watched, computes
        self._output = HeldOutput(self._differ_unless_borrowed)
        self._held_before = 0
        self._journal = Journal(script.authors, script.lessons.rewritten, self._output)
        self._outcome = Outcome(self._journal, self._output)
        self._next = 0
        self._stand_ins = StandIns(script)
        self._comparison = Comparison(script, self._stand_ins.tensors, self._outcome, self._stop)
        self._containers = KeptContainers(self._journal)
        self._current: Line | None = None
        #: How many of the calls in progress will run again by themselves, and what they have changed.
        self._borrowing = 0
        self._borrowed: list[Change] = []
        self._checkpoint_calls: Counter[Line | None] = Counter()
        self._forwards: dict[nn.Module, Any] = {}
        self._applying: list[tuple[FrameType, Line]] = []

    def run(self, objective: Objective, microbatch: Any) -> Outcome:
        outcome, restore_modes = self._outcome, modes_restorer()
        with collector_paused(), unobserved(), contextlib.closing(self._output):
            try:
                self._perform(objective, microbatch)
            except _Stop:
                pass
            except Exception as error:
                self._outcome.note(f"{type(error).__name__}: {error}", self._current or self._lines[0])
            if not outcome.problem:
                self._settle(flatten(microbatch)[0])
        if outcome.problem or outcome.caches:
            self._journal.undo()
            restore_modes()
        return outcome

    def _perform(self, objective: Objective, microbatch: Any) -> None:
        model = self._script.modules[""]
        batch = unflatten(flatten(microbatch)[1], self._stand_ins.of(self._script.batch))
        args, kwargs = objective.forward_arguments(model, batch)
        for cache in self._script.authors.caches:
            self._journal.watch(cache)
        for module, _ in self._script.caches:
            self._journal.watch_buffers(module)
        if self._watched:
            self._journal.watch(objective.loss)
            self._journal.watch(objective.metrics)
            self._journal.watch(microbatch, deep=True)
            self._journal.watch_batch(batch)
        hook = profiled(self._event) if self._watched else contextlib.nullcontext()
        with _staged(self._script, self._module), self, hook:
            with unwatched():
                modules = self._script.modules.values() if self._watched else ()
                self._forwards = {each: _code_of(each) for each in modules}
            output = model(*args, **kwargs)
            if objective.loss is not None and self._lines[self._next].target == LOSS:
                result = self._loss(objective.loss, output, batch)
            else:
                result = own_loss(output) if objective.loss is None else None
            measured = None
            if objective.metrics is not None and self._lines[self._next].target == LOSS:
                with torch.no_grad():
                    measured = self._loss(objective.metrics, output, batch)
        self._match(self._take(RESULT), (result, measured) if self._script.with_loss else (output,))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._script.plain or is_checkpoints_own(sys._getframe(1)):
            return func(*args, **(kwargs or {}))
        func, name, args, kwargs = as_recorded(func, args, kwargs)
        if name == "__repr__":
            self._showing(args[0])
        if name in UNSCRIPTED:
            return self._stand_ins.device_of(args[0]) if func is getattr else func(*args, **kwargs)
        if name == "tolist" and self._peek().target is not func:
            with self:  # A fake tensor reads its elements one by one.
                return FakeTensor.tolist(args[0])
        line = self._take(func)
        if func is add_hook:
            made = set(map(id, self._stand_ins.made().values()))
            hook, handle = removable(args[1])
            self._match(
                line, ((args[0], hook, *(each for each in captured_by(args[1]) if id(each) in made)), {})
            )
            self._answer(line)
            return handle
        self._match(line, (args, kwargs))
        if line.error:
            raise line.error
        if line.guessed and self._current and self._current.target == LOSS and self._current.call.runs_itself:
            raise _Guessed
        if self._computes and line.results and all(role.pure for role in line.results):
            args, kwargs = map_tensors(self._stand_ins.dummy, (args, kwargs))
            self._stand_ins.tensors.update(zip(line.results, flatten(func(*args, **kwargs))[0], strict=True))
        return self._answer(line)

    def _showing(self, tensor: torch.Tensor) -> None:
        call = self._current.call if self._current else None
        is_new = call and call.names and not call.shows_tensor
        if is_new and (carry_of(tensor) or any(tensor is each for each in self._stand_ins.made().values())):
            self._differ_unless_borrowed(f"the code has begun to print a tensor ({source_line()})")

    def _module(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        with no_torch_function():
            line = self._take(path)
        result = self._call(line, path, args, kwargs)
        self._follow_kept(line, args, kwargs, result)
        return result

    def _follow_kept(self, line: Line, args: Any, kwargs: Any, result: Any) -> None:
        if line.call.unchanged:
            with no_torch_function(), unwatched():
                self._containers.follow(line, (*args, *kwargs.values()), in_result=False)
                self._containers.follow(line, result, in_result=True)

    def _call(self, line: Line, path: str, args: Any, kwargs: Any) -> Any:
        with no_torch_function():
            if not self._begin(line, (args, kwargs)):
                return self._answer(line)
            module = self._script.modules[path]
            # It may be opaque because it sets attributes, its own or those of the modules below it.
            for each in module.modules() if line.call.opaque and not self._watched else ():
                self._journal.watch(each, deep=True)
            (self._journal.watch if self._watched else self._journal.watch_library_module)(module)
        if path in self._script.lessons.handing_back:
            args, kwargs = viewed(args, kwargs)
        if self._script.in_bf16 and path:
            args, kwargs = cast_arguments(module, args, kwargs)
        with hooks_cued(self._script, path, self._hook):
            result = hooked_forward(module)(*args, **kwargs)
        with no_torch_function():
            self._end(line)
            return self._replaced(line, result) if line.call.replaced else self._returned(line, result)

    def _replaced(self, line: Line, result: Any) -> Any:
        """With the tensors that the caller got in lowering, and the Python values of this run."""
        tensors, layout = flatten(result)
        if len(tensors) != sum(type(each) is Slot for each in leaves(line.result)):
            self._stop(f"{line.site[2]} returns other tensors now ({line.site[1]})")
        return self._returned(line, unflatten(layout, self._stand_ins.of(line.results)))

    def _hook(self, call: Any, module: nn.Module, /, *arguments: Any) -> None:
        with no_torch_function():
            self._begin(self._take(call), (arguments, {}))

    def _loss(self, function: Any, output: Any, batch: Any) -> Any:
        with no_torch_function():
            line = self._take(LOSS)
            if not self._begin(line, ((output, batch), {})):
                return self._answer(line)
        try:
            result = function(output, batch)
        except _Guessed:
            # It goes on by itself at run time, and must not log made-up values on every step.
            self._next, result = line.end, None
        with no_torch_function():
            self._end(line)
            return self._answer(line) if result is None else self._returned(line, result)

    def _event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            self._journal.enter(frame)
            if (scope := scope_of(frame, self._script.authors)) and scope not in self._script.scopes:
                self._differ_unless_borrowed(scope)
            if frame.f_code is _APPLY:
                self._apply(frame)
            elif frame.f_code is CHECKPOINT:
                self._checkpoint_calls[self._current] += 1
                if self._checkpoint_calls[self._current] > self._script.checkpoint_calls[self._current]:
                    self._differ_unless_borrowed(f"the code has begun to call checkpoint ({source_line()})")
        elif event == "c_call" and not self._borrowing:
            if effect := effect_of_built_in(frame, result, self._script.authors, self._journal.knows):
                self._stop(effect)  # Before it seeds anything.
        elif event == "return" and not (self._applying and self._applying[-1][0] is frame):
            self._journal.returned(frame, result)
            if frame.f_code is ENTER_NO_GRAD and frame.f_back and frame.f_back.f_code is REENTRANT_CHECKPOINT:
                set_grad_enabled(self._peek().modes is not None)  # As lowering does.
        elif event == "return":
            with no_torch_function():
                line = self._applying.pop()[1]
                if not self._outcome.where:
                    self._end(line)
                    self._stand_ins.tensors.update(zip(line.results, flatten(result)[0], strict=False))
                    self._returned(line, None)
                    self._follow_kept(line, frame.f_locals["args"], frame.f_locals["kwargs"], result)

    def _differ_unless_borrowed(self, problem: str) -> None:
        """The code does what only a call that runs itself can."""
        if not self._borrowing:
            self._outcome.note(problem, self._current or self._lines[0])

    def _apply(self, frame: FrameType) -> None:
        """A custom autograd function cannot be skipped, but its arguments count."""
        values, line = frame.f_locals, self._peek()
        if line.kind == "function" and line.target == values["cls"].apply:
            with no_torch_function():
                self._begin(self._take(line.target), (values["args"], values["kwargs"]))
            self._applying.append((frame, line))

    def _begin(self, line: Line, arguments: Any) -> bool:
        """Says whether to go into the call."""
        call = line.call
        if call.runs_itself or not call.entered:
            self._match(line, arguments)
        if (call.runs_itself or not call.entered) and self._watched and not self._borrowing:
            with unwatched():
                self._note_edits()
                self._note_patches(line)
            self._outcome.times[line] = len(self._outcome.edits)
            self._held_before = len(self._output.held)
        if not call.entered:
            self._next = line.end
            return False
        self._borrowing += call.runs_itself
        self._current = line
        return True

    def _match(self, line: Line, arguments: Any) -> None:
        self._comparison.match(line, arguments)

    def _note_edits(self) -> None:
        changes, owners = self._journal.take(), self._journal.owners
        self._note_new(changes)
        self._note_new_structure(changes)
        # The graph itself has what the glue does to buffers and hooks. A stand-in is of no use to a block.
        attributes = (
            each
            for each in changes
            if id(each.holder.value) not in owners
            or each.holder.value is vars(owners[id(each.holder.value)])
            or self._fills_cache(each)
        )
        for edit in edits_in(attributes):
            if any(each.is_meta for each in tensors_in((edit.old, edit.new))):
                self._outcome.spared.add(edit.place)
            else:
                self._outcome.edits.append(edit)

    def _note_new(self, changes: list[Change]) -> None:
        for change in changes:
            is_kept = isinstance(change.holder, Cache) or self._is_the_graphs(change)
            if not is_kept and not change.names <= self._script.written:
                self._outcome.note(f"the code has begun to change {min(change.names)}")

    def _note_new_structure(self, changes: list[Change]) -> None:
        """No timeline shows a call the buffers and hooks that the glue lends it, or its own state."""
        script, journal = self._script, self._journal
        for change in changes:
            if journal.place_of(change) in script.of_leaves:
                self._outcome.note(f"the code between blocks has begun to set {change.key}")
            elif (module := journal.hooked(change)) is not None and module not in script.hooked:
                script.lessons.hooks_late = True
                self._outcome.note(f"the code has begun to change the hooks of a {type(module).__name__}")
            elif self._assigns_buffer(change):
                assigned = ((script.modules[path], name) for _, path, name, _ in script.assigned)
                if (journal.owners[id(change.holder.value)], change.key) not in assigned:
                    self._outcome.note(f"the code has begun to assign the buffer {change.key}")

    def _note_patches(self, line: Line) -> None:
        """Nor another `forward` or class, or a tensor's attribute. Lowering would have opened the call."""
        if line.kind == "module" and not self._journal.named.isdisjoint(_PATCHES_FORWARD):
            for each in self._script.modules[line.target].modules():
                if (now := _code_of(each)) != self._forwards.get(each, now):
                    self._outcome.note(f"the code has begun to replace a forward in {line.target}")
        for role in line.inputs if line.call.all_names else ():
            tags = getattr(self._stand_ins.tensors.get(role), "__dict__", None)
            if tags and not (role.name or role.seems_fake) and role.outside is None:
                for name in tags.keys() & line.call.all_names:
                    self._outcome.note(f"the code has begun to set {name} on a tensor ({line.site[1]})")

    def _is_the_graphs(self, change: Change) -> bool:
        """The graph assigns buffers, and has all that a library's code does with its modules' attributes."""
        journal = self._journal
        return self._assigns_buffer(change) or (
            not journal.entered and id(change.holder.value) in journal.owners
        )

    def _assigns_buffer(self, change: Change) -> bool:
        return self._journal.is_buffer(change) and not self._fills_cache(change)

    def _fills_cache(self, change: Change) -> bool:
        owner = self._journal.owners.get(id(change.holder.value))
        return self._journal.is_buffer(change) and (owner, change.key) in self._script.caches

    def _end(self, line: Line) -> None:
        if self._peek().index < line.end:
            self._stop(f"{self._peek().site[2]} is no longer called ({self._peek().site[1]})")
        self._current = line.parent
        if line.call.runs_itself:
            self._borrowing -= 1
            if not self._borrowing and self._watched:
                self._borrowed += self._journal.take()
                del self._output.held[self._held_before :]

    def _peek(self) -> Line:
        line = self._lines[self._next]
        while line.call and line.call.absent:
            self._next += 1
            line = self._lines[self._next]
        return line

    def _take(self, target: Any) -> Line:
        line = self._peek()
        if line.target is not target and line.target != target:
            name = getattr(target, "__name__", target) or "the model"
            self._stop(f"the code calls {name} where it called {line.site[2]} ({source_line()})")
        if line.modes is not None and line.modes != modes(self._script.device):
            self._stop(f"gradients, autocast or a setting of torch were switched ({line.site[1]})")
        self._next += 1
        return line

    def _answer(self, line: Line) -> Any:
        if type(line.result) is np.ndarray:
            return line.result.copy()
        return self._returned(line, unflatten(line.result, self._stand_ins.of(line.results)))

    def _returned(self, line: Line, result: Any) -> Any:
        for role in line.results if not self._borrowing else ():
            self._stand_ins.makers.setdefault(role, line)
        for role, given in line.kept:
            self._outcome.given[given] = self._stand_ins.tensors.get(role)
        return result

    def _stop(self, problem: str) -> None:
        self._outcome.note(problem, self._current or self._lines[0])
        raise _Stop

    def _settle(self, batch: list[torch.Tensor]) -> None:
        """Undoes what the step itself will do, and deals with the stand-ins that the Python has kept."""
        outcome = self._outcome
        for line, value in self._comparison.local_objects.changed() if self._watched else ():
            if line.kind != "module" or line.call.runs_itself:
                outcome.note(
                    f"the code changes a {type(value).__name__} after handing it over ({line.site[1]})",
                    line.parent,
                )
        for cause, line in [
            (change_in_words(at, each), at) for at, _, each in self._containers.take_changed()
        ]:
            outcome.note(cause, line.parent)
        has_objects = not self._comparison.local_objects.is_empty
        outcome.lends = has_objects or not outcome.given.keys().isdisjoint(self._script.tensor_hooks)
        if outcome.times:
            self._note_edits()
        outcome.borrowed = {each.place for each in self._borrowed}
        outcome.spared |= {each.place for each in edits_in(self._borrowed)}
        for change in reversed(self._borrowed):
            change.undo()
        self._note_new(self._borrowed)
        self._borrowed.clear()
        changes = self._journal.changes()
        if self._watched:
            self._comparison.match_buffers(list(filter(self._assigns_buffer, changes)))
        for change in changes:
            if self._is_the_graphs(change) or not self._watched:
                change.undo()
            else:
                outcome.changes.append(change)
        self._note_new(outcome.changes)
        if self._watched and not outcome.problem:
            self._stand_ins.hand_over(outcome, batch, self._computes)


@contextlib.contextmanager
def _staged(script: Script, on_call: Callable[..., Any]) -> Iterator[None]:
    """Within it, calls of modules go to `on_call`, and modules run their own code, as in lowering."""
    settings: list[tuple[nn.Module, str, Any]] = [
        *((script.modules[path], CALL, functools.partial(on_call, path)) for path in script.cued),
        *((each, CONVERT, functools.partial(show_conversion, each)) for each in script.converted),
        *((each, "forward", own_forward(each) or ABSENT) for each in script.exposed if is_overridden(each)),
    ]
    before = [(module, name, vars(module).get(name, ABSENT)) for module, name, _ in settings]
    try:
        _set_attributes(settings)
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _set_attributes(before)


def _code_of(module: nn.Module) -> tuple[type, Any]:
    return type(module), vars(module).get("forward")


def _set_attributes(settings: list[tuple[nn.Module, str, Any]]) -> None:
    for module, name, value in settings:
        if value is ABSENT:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = value
