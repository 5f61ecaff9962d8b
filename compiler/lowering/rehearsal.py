"""Runs the model's Python again without computing anything, and compares what it asks for with the script.

Each torch call is answered from the script with a *stand-in*, a tensor without values. A call that runs its
own forward at run time is skipped. If the Python asks for the same, the graph is right for it, wherever the
Python got its values from. What the Python changes on the way, such as a counter, stays changed.
"""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from stagecut.compiler.graph.primitives import add_hook, is_pending, mark_pending
from stagecut.compiler.lowering.arguments import (
    UNSCRIPTED,
    as_recorded,
    captured_by,
    is_array,
    may_vary,
    removable,
    same_value,
    show_conversion,
)
from stagecut.compiler.lowering.hooks import hooks_cued
from stagecut.compiler.lowering.lower import collector_paused
from stagecut.compiler.lowering.script import RESULT, Line, Role, Script, Site, modes
from stagecut.compiler.lowering.trace import source_line
from stagecut.compiler.lowering.unobserved import unobserved
from stagecut.compiler.model.objective import LOSS, Objective, own_loss
from stagecut.compiler.model.overrides import is_overridden, own_forward
from stagecut.compiler.model.precision import cast_arguments
from stagecut.compiler.python_state.holders import Cache
from stagecut.compiler.python_state.journal import Change, Journal
from stagecut.compiler.python_state.output import HeldOutput
from stagecut.compiler.structure import Branch, Given, Slot, flatten, map_tensors, parts_of, unflatten

_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]
_META = torch.device("meta")


@dataclass
class Outcome:
    journal: Journal
    output: HeldOutput = field(default_factory=HeldOutput)
    #: What was different, if the graph is not right for this run.
    problem: str | None = None
    #: The call in which that was, unless new inputs of the graph can mend it.
    where: Line | None = None
    varying: set[Site] = field(default_factory=set)
    kept: set[Site] = field(default_factory=set)
    #: This run's value of each `Given`, and the buffers and tensor attributes that it read.
    given: dict[Any, Any] = field(default_factory=dict)
    state: dict[str, torch.Tensor] = field(default_factory=dict)
    #: What the Python changed for good.
    changes: list[Change] = field(default_factory=list)
    #: It put values that a rehearsal can compute into a cache, so it must run again with `computes`.
    caches: bool = False
    #: It holds stand-ins, which the graph must fill.
    hands_over: bool = False


class _Stop(BaseException):
    """Not an `Exception`, which the model might catch."""


class _SeemsFake(FakeTensor):
    tolist = torch.Tensor.tolist


class Rehearsal(TorchFunctionMode):
    """With `watched`, it follows the user's own code, to note and undo what that changes."""

    def __init__(self, script: Script, watched: bool, computes: bool = False) -> None:
        super().__init__()
        self._script, self._lines, self._watched, self._computes = script, script.lines, watched, computes
        self._output = HeldOutput()
        self._held_before = 0
        self._journal = Journal(script.authors, script.lessons.rewritten, self._output)
        self._outcome = Outcome(self._journal, self._output)
        self._next = 0
        self._cast: dict[Role, torch.Tensor] = {}
        #: The first line of the graph itself that gave each stand-in.
        self._makers: dict[Role, Line] = {}
        self._on_host: set[int] = set()
        self._current: Line | None = None
        #: How many of the calls in progress will run again by themselves, and what they have changed.
        self._borrowing = 0
        self._borrowed: list[Change] = []
        self._applying: list[tuple[FrameType, Line]] = []

    def run(self, objective: Objective, microbatch: Any) -> Outcome:
        outcome = self._outcome
        with collector_paused(), unobserved(), contextlib.closing(self._output):
            try:
                self._perform(objective, microbatch)
            except _Stop:
                pass
            except Exception as error:
                self._note(f"{type(error).__name__}: {error}", self._current or self._lines[0])
            if not outcome.problem:
                self._settle(flatten(microbatch)[0])
        if outcome.problem or outcome.caches:
            self._journal.undo()
        return outcome

    def _perform(self, objective: Objective, microbatch: Any) -> None:
        model = self._script.modules[""]
        batch = unflatten(flatten(microbatch)[1], self._results(self._script.batch))
        args, kwargs = objective.forward_arguments(model, batch)
        for cache in self._script.authors.caches:
            self._journal.watch(cache)
        if self._watched:
            self._journal.watch(objective.loss)
            self._journal.watch(microbatch, deep=True)
        with self._staged():
            output = model(*args, **kwargs)
            if objective.loss is not None and self._lines[self._next].target == LOSS:
                result = self._loss(objective.loss, output, batch)
            else:
                result = own_loss(output) if objective.loss is None else None
        self._match(self._take(RESULT), (result,) if self._script.with_loss else (output,))

    @contextlib.contextmanager
    def _staged(self) -> Iterator[None]:
        script, absent = self._script, object()
        replaced: list[tuple[dict[str, Any], str, Any]] = []
        for path in script.cued:
            state = vars(script.modules[path])
            replaced.append((state, "_compiled_call_impl", state.get("_compiled_call_impl", absent)))
            state["_compiled_call_impl"] = functools.partial(self._module, path)
        for module in script.converted:
            replaced.append((vars(module), "_apply", absent))
            vars(module)["_apply"] = functools.partial(show_conversion, module)
        for module in script.modules.values():
            state = module.__dict__
            if "forward" in state and is_overridden(module):
                replaced.append((state, "forward", state["forward"]))
                if forward := own_forward(module):
                    state["forward"] = forward
                else:
                    del state["forward"]
        profiler: Any = sys.getprofile()
        try:
            with torch.compiler.set_stance("force_eager"), self:
                if self._watched:
                    sys.setprofile(self._event)
                try:
                    yield
                finally:
                    if self._watched:
                        sys.setprofile(profiler if callable(profiler) else None)
        finally:
            for state, name, value in replaced:
                if value is absent:
                    del state[name]
                else:
                    state[name] = value
            if self._watched and hasattr(profiler, "enable"):
                profiler.enable()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._script.plain:
            return func(*args, **(kwargs or {}))
        func, name, args, kwargs = as_recorded(func, args, kwargs)
        if name in UNSCRIPTED:
            return self._device_of(args[0]) if name == "device" else func(*args, **kwargs)
        if name == "tolist" and self._peek().target is not func:
            with self:  # A fake tensor reads its elements one by one.
                return FakeTensor.tolist(args[0])
        line = self._take(func)
        if func is add_hook:
            made = {id(each) for role, each in self._cast.items() if not role.name and role.outside is None}
            hook, handle = removable(args[1])
            self._match(
                line, ((args[0], hook, *(each for each in captured_by(args[1]) if id(each) in made)), {})
            )
            self._answer(line)
            return handle
        self._match(line, (args, kwargs))
        if line.error:
            raise line.error
        if line.guessed and self._current and self._current.target == LOSS:
            raise _Guessed
        if self._computes and line.results and all(role.pure for role in line.results):
            args, kwargs = map_tensors(self._dummy, (args, kwargs))
            self._cast.update(zip(line.results, flatten(func(*args, **kwargs))[0], strict=True))
        return self._answer(line)

    def _device_of(self, tensor: torch.Tensor) -> torch.device:
        if id(tensor) in self._on_host:
            return torch.device("cpu")
        return self._script.device if tensor.is_meta or isinstance(tensor, nn.Parameter) else tensor.device

    def _module(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            line = self._take(path)
            if not self._begin(line, (args, kwargs)):
                return self._answer(line)
            module = self._script.modules[path]
            self._journal.watch(module)
        if self._script.in_bf16 and path:
            args, kwargs = cast_arguments(module, args, kwargs)
        with hooks_cued(self._script, path, self._hook):
            result = module._call_impl(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            self._end(line)
            return self._answer(line) if line.call.replaced else self._returned(line, result)

    def _hook(self, call: Any, module: nn.Module, /, *arguments: Any) -> None:
        with torch._C.DisableTorchFunction():
            self._begin(self._take(call), (arguments, {}))

    def _loss(self, function: Any, output: Any, batch: Any) -> Any:
        with torch._C.DisableTorchFunction():
            line = self._take(LOSS)
            if not self._begin(line, ((output, batch), {})):
                return self._answer(line)
        try:
            result = function(output, batch)
        except _Guessed:
            # It goes on by itself at run time, and must not log made-up values on every step.
            self._next, result = line.end, None
        with torch._C.DisableTorchFunction():
            self._end(line)
            return self._answer(line) if result is None else self._returned(line, result)

    def _event(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            self._journal.enter(frame)
            if frame.f_code is _APPLY:
                self._apply(frame)
        elif event == "return" and self._applying and self._applying[-1][0] is frame:
            with torch._C.DisableTorchFunction():
                line = self._applying.pop()[1]
                if not self._outcome.where:
                    self._end(line)
                    self._cast.update(zip(line.results, flatten(result)[0], strict=False))
                    self._returned(line, None)

    def _apply(self, frame: FrameType) -> None:
        """A custom autograd function cannot be skipped, but its arguments count."""
        values, line = frame.f_locals, self._peek()
        if line.kind == "function" and line.target == values["cls"].apply:
            with torch._C.DisableTorchFunction():
                self._begin(self._take(line.target), (values["args"], values["kwargs"]))
            self._applying.append((frame, line))

    def _begin(self, line: Line, arguments: Any) -> bool:
        """Says whether to go into the call."""
        call = line.call
        if call.runs_itself or not call.entered:
            self._match(line, arguments)
        if not call.entered:
            self._next = line.end
            return False
        if call.runs_itself:
            if not self._borrowing and self._watched:
                self._journal.take()
                self._held_before = len(self._output.held)
            self._borrowing += 1
        self._current = line
        return True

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
            self._stop(f"gradients or autocast were switched ({line.site[1]})")
        self._next += 1
        return line

    def _answer(self, line: Line) -> Any:
        if type(line.result) is np.ndarray:
            return line.result.copy()
        return self._returned(line, unflatten(line.result, self._results(line.results)))

    def _returned(self, line: Line, result: Any) -> Any:
        for role in line.results if not self._borrowing else ():
            self._makers.setdefault(role, line)
        for role, given in line.kept:
            self._outcome.given[given] = self._cast.get(role)
        return result

    def _results(self, roles: tuple[Role, ...]) -> list[torch.Tensor]:
        cast = self._cast
        for role in roles:
            if role not in cast:
                tensor = torch.empty(role.shape, dtype=role.dtype, device=_META)
                cast[role] = (
                    _SeemsFake(self._fake_mode, tensor, self._script.device) if role.seems_fake else tensor
                )
                if role.on_host:
                    self._on_host.add(id(cast[role]))
        return [cast[role] for role in roles]

    @functools.cached_property
    def _fake_mode(self) -> FakeTensorMode:
        return FakeTensorMode()

    def _dummy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A pure result depends on no more of a stand-in than its shape and dtype."""
        if type(tensor) is torch.Tensor and not tensor.is_meta:
            return tensor
        role = next(role for role, each in self._cast.items() if each is tensor)
        return torch.empty((), dtype=role.dtype, device=self._device_of(tensor)).expand(role.shape)

    def _match(self, line: Line, arguments: Any) -> None:
        self._compare(line, line.arguments, arguments)

    def _compare(self, line: Line, expected: Any, value: Any) -> None:
        kind = type(expected)
        if kind is Slot:
            role = line.inputs[expected.index]
            if self._cast.get(role, self) is not value:
                self._meet(line, role, value)
        elif kind is Branch:
            self._compare_parts(line, expected, value)
        elif kind is Given and not line.specialised and _fits(expected.example, value, line):
            self._give(expected, value)
        elif not same_value(expected.example if kind is Given else expected, value):
            self._differ(line, expected, value)

    def _give(self, given: Given, value: Any) -> None:
        if self._script.writes_arrays and is_array(value):
            value = value.copy() if isinstance(value, np.ndarray) else value.clone()
        self._outcome.given[given] = value

    def _compare_parts(self, line: Line, expected: Branch, value: Any) -> None:
        kind = type(value)
        if kind is not expected.kind:
            self._stop(f"an argument of {line.site[2]} is a {kind.__name__} now ({line.site[1]})")
        layouts = expected.items
        if kind is tuple or kind is list:
            keys, items = None, value
        elif kind is dict:
            keys, items = tuple(value), value.values()
        else:
            keys, items, attributes = parts_of(value)
            keys = (keys, [name for name, _ in attributes])
            items = (*items, *(item for _, item in attributes))
            layouts += tuple(item for _, item in expected.attributes)
            keys = expected.keys if keys == (expected.keys, [name for name, _ in expected.attributes]) else ()
        if keys != expected.keys or len(items) != len(layouts):
            self._stop(f"{line.site[2]} has other arguments now ({line.site[1]})")
        for layout, item in zip(layouts, items, strict=True):
            if layout is not item:
                self._compare(line, layout, item)

    def _meet(self, line: Line, role: Role, value: Any) -> None:
        """A tensor that no line has answered with."""
        if role in self._cast or not isinstance(value, torch.Tensor) or is_pending(value):
            self._stop(f"{line.site[2]} is given another tensor ({line.site[1]})")
        if role.name:
            path, _, name = role.name.rpartition(".")
            module = self._script.modules[path]
            if name in module._parameters:
                fits = module._parameters[name] is value
            else:
                fits = _like(role, value) and getattr(module, name, None) is value
                self._outcome.state[role.name] = value
        elif role.outside is None:
            fits = True
        else:
            old = role.outside
            fits = _like(role, value) and (value.device, value.requires_grad) == (
                old.device,
                old.requires_grad,
            )
            if role.given and not line.specialised:
                self._give(role.given, value)
            elif fits and value is not old:
                self._vary(line, f"{line.site[2]} is given a new tensor ({line.site[1]})", role.given is None)
        if not fits:
            self._stop(f"{line.site[2]} is given another tensor ({line.site[1]})")
        self._cast[role] = value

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
        self._note(problem, None)

    def _note(self, problem: str, where: Line | None) -> None:
        self._outcome.problem = self._outcome.problem or problem
        self._outcome.where = self._outcome.where or where

    def _stop(self, problem: str) -> None:
        self._note(problem, self._current or self._lines[0])
        raise _Stop

    def _settle(self, batch: list[torch.Tensor]) -> None:
        """Undoes what the step itself will do, and deals with the stand-ins that the Python has kept."""
        outcome, script = self._outcome, self._script
        for change in reversed(self._borrowed):
            change.undo()
            is_number = isinstance(change.key, str) and type(change.new.get(change.key)) in (int, float)
            if is_number and change.key not in script.written:
                self._note(f"the code has begun to change {change.key}", None)
        self._borrowed.clear()
        for change in self._journal.changes():
            if self._journal.is_buffer(change) or not self._watched:
                change.undo()
            else:
                outcome.changes.append(change)
            if self._watched and not isinstance(change.holder, Cache) and not change.names <= script.written:
                self._note(f"the code has begun to change {min(change.names)}", None)
        if self._watched and not outcome.problem:
            self._hand_over(batch)

    def _hand_over(self, batch: list[torch.Tensor]) -> None:
        outcome = self._outcome
        kept = {id(each) for each in outcome.given.values()}
        references = {
            role: weakref.ref(each)
            for role, each in self._cast.items()
            if not role.name and role.outside is None and each.is_meta
        }
        self._cast.clear()
        if any(each() is not None and id(each()) not in kept for each in references.values()):
            gc.collect(0)
        alive = {role: tensor for role, each in references.items() if (tensor := each()) is not None}
        references.clear()
        for role, tensor in alive.items():
            if role in self._script.batch:
                torch.utils.swap_tensors(
                    tensor,
                    batch[self._script.batch.index(role)]
                    .to(self._device_of(tensor), non_blocking=True)
                    .detach(),
                )
            elif role.pure and not self._computes and id(tensor) not in kept:
                outcome.caches = True
            else:
                mark_pending(tensor)
                outcome.hands_over = True
                if id(tensor) not in kept and role in self._makers:
                    outcome.kept.add(self._makers[role].site)
                    self._note(f"the code keeps a result of {self._makers[role].site[2]}", None)


class _Guessed(BaseException):
    """The loss function asks for a value."""


def _like(role: Role, tensor: torch.Tensor) -> bool:
    return tensor.shape == role.shape and tensor.dtype == role.dtype


def _fits(old: Any, new: Any, line: Line) -> bool:
    if line.target is add_hook:
        return callable(new)
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return (old.shape, old.dtype) == (new.shape, new.dtype)
    return type(old) is type(new) and not flatten(new)[0]


def _brief(value: Any) -> str:
    return repr(value)[:40] if isinstance(value, int | float | str | None) else f"a {type(value).__name__}"
