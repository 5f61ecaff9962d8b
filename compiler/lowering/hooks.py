"""Records a user's forward hook that only observes as one node, which runs it on real values.

So the hook fires wherever its module runs as a graph, and may read values without making that module a leaf.
Any other hook is *traced*, as a part of its module's forward.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from stagecut.compiler.graph.hook_calls import HookCall
from stagecut.compiler.graph.nodes import PYTHON_STATE, Effects, NodeInfo, Origin, info, join_path
from stagecut.compiler.lowering.calls import CallRecorder
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.lowering.side_values import holds_traced_objects
from stagecut.compiler.private.modules import forward_hooks, forward_pre_hooks
from stagecut.compiler.private.tensors import gradient_hooks, post_accumulate_hooks
from stagecut.compiler.python_state.authors import home_of
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import acts, branches, returns_something
from stagecut.compiler.structure import flatten, layout_key

_EDIT_A_MODULE = frozenset({"train", "eval", "vars", "__dict__", "setattr"})


class HooksMisjudged(Exception):
    """A hook did more than observe, so this recording is wrong."""


class HookRecorder:
    """Takes each of the user's hooks to observe, until a recording shows otherwise."""

    def __init__(self, calls: CallRecorder) -> None:
        """The fake model must be worn."""
        self._calls, self._trace, self._lessons = calls, calls.trace, calls.trace.scribe.lessons
        self._acting: dict[Any, bool] = {}
        authors = self._trace.fake_model.skeleton.authors
        for path, module in self._trace.fake_model.modules.items():
            for table in (forward_pre_hooks, forward_hooks):
                for key, hook in table(module).items():
                    function, call = _function_of(hook), HookCall(path, module, hook)
                    if function is None or not authors.is_own(function.__globals__.get("__name__")):
                        continue
                    if not (
                        _kind(call) in self._lessons.traced_hooks or self._may_act(call, function.__globals__)
                    ):
                        table(module)[key] = functools.partial(self._record, call, (table, key))

    @contextlib.contextmanager
    def judged(self) -> Iterator[None]:
        """Goes around a recording."""
        known, whole = len(self._lessons.traced_hooks), dict(self._lessons.whole)
        try:
            yield
        finally:
            self._trace_those_that_share(self._trace.scribe.script)
            if len(self._lessons.traced_hooks) > known:
                self._lessons.whole.clear()
                self._lessons.whole.update(whole)
                raise HooksMisjudged

    def _may_act(self, call: HookCall, space: dict[str, Any]) -> bool:
        """Whether a branch of it may do more than one call shows."""
        kind = _kind(call)
        if kind not in self._acting:
            code = Reach(self._trace.scribe.script, [(kind[0], space)], [call.hook]).functions
            may_return = returns_something(kind[0]) and branches(kind[0])
            self._acting[kind] = may_return or (any(map(branches, code)) and any(map(acts, code)))
        return self._acting[kind]

    def _record(self, call: HookCall, place: Any, module: nn.Module, /, *arguments: Any) -> Any:
        trace, scribe, code = self._trace, self._trace.scribe, _kind(call)[0]
        if trace.running_for_real:
            scribe.journal.watch(call.hook)
            return call.hook(module, *arguments)
        with trace.paused():
            inputs, layout = flatten((arguments, {}))
            source = f"{code.co_filename}:{code.co_firstlineno}"
            line = scribe.line("hook", call, code.co_name, source, layout, inputs)
            scribe.enter(line, call.hook)
            scribe.journal.watch(call.hook)
            scribe.script.hooks.setdefault(call.path, {})[place] = call
            frame = self._calls.begin(Origin(call.path, type(module), source), inputs)
            frame.unguarded = line.call.opaque = True
        result, failed = None, False
        try:
            result = call.hook(module, *arguments)
        except Exception:
            failed = not frame.guesses  # A value that was made up may be to blame.
        with trace.paused():
            trace.frame, scribe.current = frame, line
            scribe.note_changes()
            scribe.leave(line)
            self._calls.leave(frame)
            line.guessed = frame.guesses > 0
            is_edited = layout_key(flatten((arguments, {}))[1]) != layout_key(layout)
            does_more = failed or result is not None or is_edited or _touches_the_model(frame)
            # It may only seem idle, as `kwargs.update(extra)` does while that is empty.
            does_more = does_more or (not line.guessed and _may_edit(line))
            # The model's own hooks fire on every rank if they are traced.
            if does_more or holds_traced_objects(layout) or not (call.path or line.guessed):
                self._lessons.traced_hooks.add(_kind(call))
            random = any(info(node).effects.random for node in frame.graph.nodes)
            effects = Effects(random=random, state=(join_path(call.path, PYTHON_STATE),))
            details = NodeInfo(frame.origin, (), effects, frame.context)
            args, kwargs = trace.argument(line.arguments, inputs)
            trace.emit("call_function", call, args, kwargs, details)
            frame.release()
        return result

    def _trace_those_that_share(self, script: Script) -> None:
        """Only traced code is rehearsed, and so can talk to other code through Python state."""
        hooks = [line for line in script.calls() if line.kind == "hook"]
        others = [line for line in script.calls() if line.kind != "hook"] if hooks else []
        reach = functools.cache(lambda line: Reach.of(line, script))
        readers, owners = [line for line in others if line.call.names], self._trace.scribe.journal.owners

        def is_shared(hook: Line, change: Change) -> bool:
            if isinstance(change.holder, Draws) or id(change.holder.value) in owners:
                return True
            peers = [] if change.is_log or hook.guessed else [each for each in hooks if each is not hook]
            return any(reach(each).sees(change) for each in (*readers, *peers))

        def may_begin_to_talk(hook: Line) -> bool:
            """In a branch that it has not taken."""
            unseen = set() if hook.guessed or hook.call.changes else reach(hook).changes()
            return any(
                not reach(hook).places(name).isdisjoint(reach(each).places(name))
                for each in readers
                for name in unseen & each.call.names
            )

        written = [change for line in others for change in _lasting(line)]
        for hook in hooks:
            talks = any(is_shared(hook, each) for each in _lasting(hook)) or may_begin_to_talk(hook)
            if talks or any(map(reach(hook).sees, written)):
                self._lessons.traced_hooks.add(_kind(hook.target))


@contextlib.contextmanager
def hooks_cued(script: Script, path: str, cue: Callable[..., None]) -> Iterator[None]:
    """Within it, each observing hook of the module calls `cue(its HookCall, module, ...)` instead."""
    module, places = script.modules[path], script.hooks.get(path, {})
    before = [(table(module), key, table(module)[key]) for table, key in places if key in table(module)]
    for (table, key), call in places.items():
        if key in table(module):
            table(module)[key] = functools.partial(cue, call)
    try:
        yield
    finally:
        for hooks, key, hook in before:
            if key in hooks:
                hooks[key] = hook


def may_interfere(module: nn.Module, hook: Any, table: Any) -> bool:
    """Whether a hook in this table of the module may do more than look at the forward pass."""
    function = _function_of(hook)
    if function is None or not (table is forward_hooks(module) or table is forward_pre_hooks(module)):
        return True
    return returns_something(function.__code__) or acts(function.__code__)


def hooks_on(weight: torch.Tensor) -> list[Any]:
    """Those that see its gradient, other than the runtime's own."""
    before, after = gradient_hooks(weight), post_accumulate_hooks(weight)
    hooks = [*(before or {}).values(), *(after or {}).values()] if before or after else ()
    return [each for each in hooks if home_of(each) != "stagecut"]


def _lasting(line: Line) -> list[Change]:
    return [each for each in line.call.changes if not isinstance(each.holder, Cache)]


def _may_edit(hook: Line) -> bool:
    if returns_something(_kind(hook.target)[0]):
        return True
    return any(map(acts, hook.call.functions)) or not _EDIT_A_MODULE.isdisjoint(hook.call.names)


def _touches_the_model(frame: Frame) -> bool:
    reads = any(node.op in ("get_attr", "call_module") for node in frame.graph.nodes)
    return reads or bool(frame.written or frame.side_inputs)


def _function_of(hook: Any) -> types.FunctionType | None:
    while isinstance(hook, functools.partial):
        hook = hook.func
    function = hook if isinstance(hook, types.FunctionType | types.MethodType) else type(hook).__call__
    function = getattr(function, "__func__", function)
    return function if isinstance(function, types.FunctionType) else None


def _kind(call: HookCall) -> tuple[types.CodeType, bool]:
    """What is learnt of a hook holds for all with its code."""
    function = _function_of(call.hook)
    assert function is not None
    return function.__code__, call.path == ""
