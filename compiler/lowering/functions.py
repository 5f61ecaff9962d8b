"""Sees calls of plain functions that must be recorded whole, without patching them.

Python's profile hook is the one way to see a function's arguments and result from outside. It
belongs to this thread, and is set only while the fake model runs.
"""

import contextlib
import functools
import inspect
import queue
import re
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType, MethodType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch.utils.checkpoint import CheckpointFunction

from stagecut.compiler.errors import LoweringError, Unsupported
from stagecut.compiler.graph.nodes import Effects, NodeInfo, info
from stagecut.compiler.lowering.arguments import show_conversion
from stagecut.compiler.lowering.calls import CallRecorder
from stagecut.compiler.lowering.checkpoints import Checkpoints
from stagecut.compiler.lowering.communication import COUNTS_RANKS, note_communication, note_count_of_ranks
from stagecut.compiler.lowering.expressions import Expression
from stagecut.compiler.lowering.repetition import Repetition
from stagecut.compiler.lowering.scopes import effect_of_built_in, scope_of
from stagecut.compiler.lowering.script import Line
from stagecut.compiler.model.conventions import Conventions
from stagecut.compiler.private.dispatch import FakeTensor, no_torch_function, set_grad_enabled
from stagecut.compiler.private.modules import CONVERT
from stagecut.compiler.private.watched import (
    CACHES_WEIGHTS,
    CHECKPOINT,
    CONVERSIONS,
    ENTER_NO_GRAD,
    FUNCTION_APPLY,
    REENTRANT_CHECKPOINT,
    applied,
    checkpoint_call,
    checkpointed_arguments,
    converted_module,
)
from stagecut.compiler.python_state.names import is_returning
from stagecut.compiler.python_state.profiling import profiled
from stagecut.compiler.python_state.senders import SENDS
from stagecut.compiler.structure import flatten, tensors_in

_SETS_ARITHMETIC = re.compile("^_?set_.*(precision|tf32|denormal)")
#: The functions that write to a file, with the parameters that name it and the ending that they may add.
_WRITERS = {
    inspect.unwrap(cast(Any, function)).__code__: (parameters, ending)
    for function, parameters, ending in [
        (Path.open, "self", ""),
        (Path.unlink, "self", ""),
        (Path.rename, "self target", ""),
        (Path.replace, "self target", ""),
        (torch.save, "f", ""),
        (np.savetxt, "fname", ""),
        (np.save, "file", ".npy"),
        (np.savez, "file", ".npz"),
    ]
}


class FunctionWatcher:
    def __init__(self, calls: CallRecorder, conventions: Conventions) -> None:
        self.calls, self.trace = calls, calls.trace
        self._builders = _by_code(conventions.mask_builders())
        self._kernels = _by_code(conventions.attention_kernels())
        self._positions = _by_code(conventions.position_builders(self.trace.fake_model.skeleton.model))
        self._on_call: dict[Any, Callable[[FrameType], Callable[[Any], None] | None]] = {
            FUNCTION_APPLY: self._autograd_function,
            CHECKPOINT: lambda frame: self.checkpoints.begin(checkpoint_call(frame)),
            torch.Tensor.__hash__.__code__: lambda frame: self.trace.scribe.identifying(frame.f_back),
            REENTRANT_CHECKPOINT: self._reentrant_checkpoint,
            queue.Queue.get.__code__: self._queue_get,
            queue.Queue.put.__code__: lambda _: self.trace.scribe.sending(),
            ENTER_NO_GRAD: self._no_grad,
            torch.nn.Parameter.__new__.__code__: self._new_parameter,
            FakeTensor.tolist.__code__: self._tolist,
            **dict.fromkeys(_WRITERS, self._writer),
            COUNTS_RANKS: lambda frame: note_count_of_ranks(self.trace, frame),
            **dict.fromkeys(CONVERSIONS, self._conversion),
            **dict.fromkeys(self._builders, self._mask_builder),
            **dict.fromkeys(_by_code(conventions.tracing_checks()), self._tracing_check),
            **dict.fromkeys(self._kernels, self._attention_kernel),
            **dict.fromkeys(self._positions, self._position_builder),
        }
        self.trace.observer.on_communication = functools.partial(note_communication, self.trace)
        self.checkpoints = Checkpoints(self.trace)
        self._settings: set[tuple[Line, str]] = set()
        self._open: list[tuple[FrameType, Callable[[Any], None]]] = []

    def watching(self) -> contextlib.AbstractContextManager[None]:
        self.repetition = Repetition(self.trace.scribe.script, self.trace.scribe.journal)
        return profiled(self._event)

    def _event(self, frame: FrameType, event: str, result: Any) -> None:
        try:
            if event == "call":
                self.trace.scribe.entering(frame)
                if self.repetition.journal.entered:
                    self.repetition.called(frame.f_back, frame.f_globals.get("__name__"))
                self._note_scope(frame)
                handler = self._on_call.get(frame.f_code)
                if handler:
                    with no_torch_function():
                        on_return = handler(frame)
                    if on_return:
                        self._open.append((frame, on_return))
            elif event == "return":
                if self.trace.scribe.journal.hears_returns:
                    self.trace.scribe.returning(frame, result)
                if self._open and self._open[-1][0] is frame:
                    with no_torch_function():
                        self._open.pop()[1](result)
            elif event == "c_call":
                self._builtin(frame, result)
        except Unsupported as error:
            self.trace.note_error(error)
            raise

    def _note_scope(self, frame: FrameType) -> None:
        if reason := scope_of(frame, self.trace.fake_model.skeleton.authors):
            self.trace.scribe.script.scopes.add(reason)
            if any(each.builds_mask for each in self.trace.frames()):
                return
            if CACHES_WEIGHTS in reason and (line := self.trace.scribe.current):
                self.trace.scribe.caching = line.path, reason
                return
            self.trace.frame.give_up(reason)
            # If a transform fails on fake tensors, this call is to blame and none inside it.
            self.trace.frame.guesses += "torch.func" in reason

    def _builtin(self, frame: FrameType, function: Any) -> None:
        owner, scribe = getattr(function, "__self__", None), self.trace.scribe
        if scribe.journal.entered:
            self.repetition.called_builtin(frame, function)
        if function is next:
            scribe.taking(frame)
        elif function is id:
            scribe.identifying(frame)
        elif type(owner) is queue.SimpleQueue and function.__name__.startswith("get"):
            scribe.taking(frame, owner)
        elif reason := effect_of_built_in(frame, function, scribe.script.authors, self._is_in_use):
            self.trace.frame.give_up(reason)
        elif _SETS_ARITHMETIC.search(function.__name__) and scribe.current and scribe.current.call.names:
            # Once is a setting for good, which rehearsals make too.
            if (setting := (scribe.current, function.__name__)) in self._settings:
                self.trace.frame.give_up(
                    f"it sets torch's precision for a part of its calls ({self.trace.own_line()})"
                )
            self._settings.add(setting)
        elif function.__name__ in SENDS and not isinstance(owner, torch.Tensor):
            scribe.sending()

    def _is_in_use(self, generator: torch.Generator) -> bool:
        return self.trace.scribe.journal.knows(generator) or self.trace.scribe.local_objects.has(generator)

    def _writer(self, frame: FrameType) -> None:
        (parameters, ending), values, scribe = _WRITERS[frame.f_code], frame.f_locals, self.trace.scribe
        is_users = scribe.current and scribe.current.call.names
        for file in map(values.get, parameters.split()):
            if is_users and isinstance(file, str | Path) and values.get("mode") not in ("r", "rb"):
                scribe.output.backups.add(str(file).removesuffix(ending) + ending)

    def _queue_get(self, frame: Any) -> None:
        caller = frame.f_back.f_back if frame.f_back.f_code.co_name == "get_nowait" else frame.f_back
        self.trace.scribe.taking(caller, frame.f_locals["self"])

    def _autograd_function(self, frame: FrameType) -> Callable[[Any], None] | None:
        function, args, kwargs = applied(frame)
        if function.__module__ == CheckpointFunction.__module__:
            return None
        reason = "it has its own backward"
        finish = self.calls.begin_function(function.apply, args, kwargs, opaque=reason, cue=function.apply)

        def finish_or_fail(result: Any) -> None:
            finish(result)
            if not is_returning(frame):
                self.trace.frame.give_up(f"{function.__name__} raises an error ({self.trace.own_line()})")

        return finish_or_fail

    def _mask_builder(self, frame: FrameType) -> Callable[[Any], None]:
        builder = self._builders[frame.f_code]
        return self.calls.begin_function(builder, (), _arguments(frame), mask=True, closures=True)

    def _tracing_check(self, frame: FrameType) -> None:
        """Lets a mask builder read what follows from the batch, so that it goes the real run's way."""
        builder, values = self.trace.frame, frame.f_locals
        for name, value in list(values.items()):
            if not isinstance(value, torch.Tensor):
                continue
            if builder.builds_mask and self.trace.expression(value):
                # As in a debugger, Python writes this back to the frame when the hook returns.
                values[name] = None
            else:
                builder.may_differ |= builder.builds_mask
                self.trace.scribe.role(value).seems_fake = isinstance(value, FakeTensor)

    def _new_parameter(self, frame: FrameType) -> Callable[[Any], None]:
        """torch makes other calls for a fake tensor than for a plain one, so rehearsals need fakes."""
        lines, start = self.trace.scribe.script.lines, len(self.trace.scribe.script.lines)

        def mark(result: Any) -> None:
            for role in (each for line in lines[start:] for each in (*line.inputs, *line.results)):
                role.seems_fake = True

        return mark

    def _tolist(self, frame: FrameType) -> None:
        """Reads known values in one call, with one guard. A fake tensor reads them one by one."""
        tensor = frame.f_locals["self"]
        if self.trace.expression(tensor):
            as_scalar = SimpleNamespace(dim=lambda: 0, item=functools.partial(torch.Tensor.tolist, tensor))
            frame.f_locals["self"] = as_scalar

    def _attention_kernel(self, frame: FrameType) -> Callable[[Any], None]:
        kernel, reason = self._kernels[frame.f_code], "it is an attention kernel"
        finish = self.calls.begin_function(kernel, (), _arguments(frame), opaque=reason, closures=True)
        self.trace.frame.unguarded = True
        return finish

    def _position_builder(self, frame: FrameType) -> Callable[[Any], None] | None:
        """Guards on what it reads would have the model lowered for each new place of an image in a row."""
        trace, arguments = self.trace, _arguments(frame)
        method = MethodType(self._positions[frame.f_code], arguments.pop(frame.f_code.co_varnames[0]))
        inputs, layout = flatten(((), arguments))
        parts = tuple(filter(None, map(trace.expression, inputs)))
        if len(parts) < len(inputs) or trace.running_for_real:
            return None
        finish = self.calls.begin_function(method, (), arguments, opaque="it numbers the batch's tokens")
        trace.frame.unguarded = True

        def finish_with_values(result: Any) -> None:
            finish(result)
            for index, tensor in enumerate(tensors_in(result)):
                trace.set_expression(tensor, Expression(method, layout, parts, index, uses_batch=True))

        return finish_with_values

    def _conversion(self, frame: FrameType) -> Callable[[Any], None] | None:
        """`child.to(dtype)` nearly always changes nothing, but torch would swap the fake model's tensors."""
        module, trace = converted_module(frame), self.trace
        if trace.running_for_real or not any(module is each for each in trace.fake_model.modules.values()):
            return None

        def require_no_change(convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
            with trace.paused():
                for tensor in (*module.parameters(), *module.buffers()):
                    new = convert(tensor)
                    if (new.dtype, new.device) != (tensor.dtype, tensor.device):
                        name = trace.fake_model.names.get(id(tensor), "a buffer")
                        trace.scribe.lessons.exact |= {name} if new.dtype == torch.float32 else set()
                        raise LoweringError(f"it converts {name} to {new.dtype} on {new.device}")
            trace.scribe.script.converted.add(module)
            return show_conversion(module, convert)

        vars(module)[CONVERT] = require_no_change
        return lambda _: vars(module).pop(CONVERT)

    def _reentrant_checkpoint(self, frame: FrameType) -> Callable[[Any], None]:
        """Only its results get a gradient, and no value that leaves it by the side."""
        trace, known, hid_modes = self.trace, len(self.trace.frame.values), self.trace.hides_modes
        trace.scribe.script.reenters = True

        def detach_the_rest(result: Any) -> None:
            trace.hides_modes = hid_modes
            spared = {id(each) for each in (*tensors_in(result), *tensors_in(checkpointed_arguments(frame)))}
            for tracked in trace.frame.values[known:]:
                tensor, node = tracked.tensor(), tracked.nodes[trace.frame]
                is_made = node.op not in ("placeholder", "get_attr") and not tracked.unreachable
                if tensor is not None and tensor.requires_grad and is_made and id(tensor) not in spared:
                    details = NodeInfo(
                        trace.origin(), info(node).value, Effects(aliases=(0,)), trace.context()
                    )
                    trace.bind(tensor, trace.emit("call_method", "detach", (node,), {}, details))

        return detach_the_rest

    def _no_grad(self, frame: FrameType) -> Callable[[Any], None] | None:
        """A reentrant checkpoint turns gradients off only until it recomputes; record them as on."""
        caller = frame.f_back
        if caller is None or caller.f_code is not REENTRANT_CHECKPOINT:
            return None
        needed = any(tensor.requires_grad for tensor in tensors_in(checkpointed_arguments(caller)))
        enabled = needed and self.trace.frame.context.grad
        # Only a rehearsal that watches the user's code can do the same.
        line = self.trace.scribe.current
        self.trace.hides_modes |= not (enabled and line and any(each.call.names for each in line.outward()))
        return lambda _: set_grad_enabled(enabled)


def _by_code(functions: tuple[Callable[..., Any], ...]) -> dict[CodeType, Callable[..., Any]]:
    return {function.__code__: function for function in map(inspect.unwrap, functions)}


def _arguments(frame: FrameType) -> dict[str, Any]:
    names, _, extra, values = inspect.getargvalues(frame)
    return {name: values[name] for name in names} | (values[extra] if extra else {})
