"""Records module calls: traced, reused from an alike call, or run for real when tracing fails."""

import decimal
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import Unsupported
from stagecut.compiler.graph.nodes import NodeInfo, Origin, info, join_path, moved_info
from stagecut.compiler.graph.state_names import in_words, kind_of
from stagecut.compiler.lowering.alike import Likeness
from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.buffer_assignments import BufferAssignments
from stagecut.compiler.lowering.calls import CallRecorder, Ending, holds_values
from stagecut.compiler.lowering.containers import containers_in
from stagecut.compiler.lowering.expert_calls import (
    confirm_grouped,
    confirm_looped,
    routed_call,
    routed_cost,
    with_even_counts,
)
from stagecut.compiler.lowering.expressions import Expression, Guard
from stagecut.compiler.lowering.fake_model import attribute_ids
from stagecut.compiler.lowering.fallbacks import keep_catcher_whole
from stagecut.compiler.lowering.far_places import far_places
from stagecut.compiler.lowering.fast_paths import mind_fast_path
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.handed import Handed
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.real_run import run_for_real
from stagecut.compiler.lowering.scribe import is_state
from stagecut.compiler.lowering.script import BackwardCode, Line
from stagecut.compiler.lowering.side_places import SidePlaces, viewed
from stagecut.compiler.lowering.side_values import held_elsewhere, side_output_finder
from stagecut.compiler.lowering.tensor_state import (
    GAPS,
    has_gaps,
    keep_what_it_minds,
    note_handles,
    note_held_weight,
)
from stagecut.compiler.lowering.trace import source_line
from stagecut.compiler.model.conventions import Conventions
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.compiler.model.precision import cast_arguments
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.modules import (
    CALL,
    backward_hooks,
    buffers_of,
    has_forward_hooks,
    hooked_forward,
)
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.python_state.contents import Array
from stagecut.compiler.python_state.names import ASSIGNS
from stagecut.compiler.python_state.walk import SET_BY_ANY_NAME
from stagecut.compiler.structure import flatten, layout_key, tensors_in, unflatten

_ROUTES = "it sends tokens to experts"
#: A thread's settings that no graph restores for a call, by the name in code that depends on each.
_AMBIENT: dict[str, Callable[[], Any]] = {
    "is_inference_mode_enabled": torch.is_inference_mode_enabled,
    "is_inference": torch.is_inference_mode_enabled,
    "exc_info": lambda: sys.exc_info()[0],
    "Decimal": lambda: (decimal.getcontext().prec, decimal.getcontext().rounding),
    "is_anomaly_enabled": torch.is_anomaly_enabled,
    # No thread's setting says which locks it holds.
    "locked": object,
}
#: The same for where its messages go. Those are no reason to keep its caller whole.
_FOR_MESSAGES: dict[str, Callable[[], Any]] = {
    "print": lambda: (sys.stdout, sys.stderr),
    "warn": lambda: id(warnings.filters),
}


@dataclass(frozen=True)
class Recording:
    details: NodeInfo
    layout: Any
    #: For each result, the input that it is a plain alias of.
    aliases: tuple[int | None, ...]
    line: Line
    #: It is right for the values that these have seen.
    guards: tuple[Guard, ...]


class ModuleRecorder:
    def __init__(
        self,
        calls: CallRecorder,
        conventions: Conventions,
        real: Mapping[type, str],
    ) -> None:
        """`real` has the classes that need real tensors, with reasons."""
        self.calls, self.trace, self.fake_model = calls, calls.trace, calls.trace.fake_model
        self._conventions, self._whole, self._real = conventions, self.trace.whole, real
        self._likeness = Likeness(self.fake_model)
        self._recordings: dict[Hashable, Recording] = {}
        self._called: list[str] = []
        self._ambient: dict[str, tuple[Callable[[], Any], Any]] = {}
        self._untagged = self.fake_model.fake((), torch.float32)
        self.assignments = BufferAssignments(self.trace)
        #: The kind of each confirmed MoE layer, by the class of its caller.
        self.expert_kinds: dict[type, str] = {}
        #: The innermost call that raised.
        self.failure: tuple[BaseException, Frame] | None = None
        #: Whether a module kept a value that a later forward call might read.
        self.keeps_values = False
        for path, module in self.fake_model.modules.items():
            vars(module)[CALL] = functools.partial(self._call, path)
        self.restart()

    def restart(self) -> None:
        self._recordings.clear()
        self.assignments.restart()
        #: The modules that could not be recorded, with the reason.
        self.opaque: dict[str, str] = {}
        self._attributes = {path: attribute_ids(module) for path, module in self.fake_model.modules.items()}

    def _call(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        trace, scribe, module = self.trace, self.trace.scribe, self.fake_model.modules[path]
        with trace.paused():
            if scribe.current is None:
                self._ambient = {name: (read, read()) for name, read in (_AMBIENT | _FOR_MESSAGES).items()}
            args = tuple(map(trace.fake_if_carried, args))
            kwargs = {name: trace.fake_if_carried(each) for name, each in kwargs.items()}
            inputs, layout = flatten((args, kwargs))
            origin = Origin(path, type(module), source_line())
            self._note_tags(scribe.current, trace.frame, inputs)
            for tensor in inputs if not trace.running_for_real else ():
                trace.note_unseen_writes(tensor)
            note_handles(trace, leaves(layout))
            if (
                self.fake_model.in_bf16
                and not trace.frame.origin.path
                and trace.frame.has_switched_autocast_off
            ):
                scribe.script.without_autocast.update(self.fake_model.skeleton.parameters_under(path))
            number = len(self._called)
            self._called.append(path)
            # A module that someone else has just set an attribute on would run differently by itself.
            steered = self._changed_below(path)
            steered = steered or path in scribe.lessons.rehearsed
            line = scribe.line("module", path, path or "the model", origin.source, layout, inputs)
            scribe.enter(line, module)
            key = None if steered or line.varies else self._key(path, inputs, layout)
            values = tuple(map(trace.expression, inputs))
            surroundings = self._surroundings() if line.parent else set()
            recording = self._recordings.get(key) or self._recordings.get((key, values))
            if recording and surroundings.isdisjoint(recording.line.call.all_names):
                for guard in recording.guards:
                    trace.add_guard(guard)
                line.call.original, line.call.names = recording.line, recording.line.call.all_names
                scribe.leave(line)
                return self._finish(number, layout, self._reuse(recording, origin, inputs), line)
            if self.fake_model.skeleton.authors.is_own(type(module).__module__):
                scribe.journal.watch(module)
            before = {**vars(module), **buffers_of(module)}
            handed = Handed(scribe, line, (args, kwargs), layout)
            routed = routed_call(self.fake_model.skeleton, path, inputs)
            frame = self.calls.begin(origin, inputs)
            frame.opaque = self._whole.get(path)
            frame.guesses += path in scribe.lessons.stale_elsewhere
        try:
            result = self._run(module, frame, routed is not None, args, kwargs)
        except BaseException as error:
            trace.note_error(error)
            if self.failure is None or self.failure[0] is not error:
                self.failure = error, frame
            self.calls.leave(frame)
            if frame.guesses:
                trace.frame.give_up(
                    f"{path} raises an error that may depend on tensor values ({origin.source})"
                )
            elif frame.written or any(info(each).effects.random for each in frame.graph.nodes):
                trace.frame.give_up(f"{path} writes or draws, and then raises an error ({origin.source})")
            scribe.leave(line)
            raise
        with trace.paused():
            is_held = held_elsewhere(result, inputs)
            scribe.note_changes()
            scribe.leave(line)
            own = map(self.fake_model.state.get, self.fake_model.skeleton.parameters_under(path))
            self._note_tags(line, frame, chain((each.tensor() for each in frame.values), own))
            self._note_tags(line if line.parent else None, frame.parent, tensors_in(result))
            changed = self._note_changes(module, before, frame, bool(line.call.names))
            steered |= handed.note_use(frame)
            returns_argument, shared = handed.is_in(result), handed.shared_in(result, frame)
            steered |= returns_argument and not frame.opaque
            frame.reusable &= not (returns_argument or shared or line.call.unchanged)
            steered |= path in scribe.lessons.fillers and not frame.opaque
            del handed
            if (surroundings - _FOR_MESSAGES.keys() if frame.opaque else surroundings) & line.call.all_names:
                steered, frame.reusable = True, False
            line.call.leaks = bool(changed or is_held or line.call.changes_arguments or line.call.changes)
            if line.call.leaks or self._changed_below(path):
                frame.reusable = False
            for each in self.fake_model.skeleton.subtree(path) if not frame.reusable else ():
                self._attributes[each] = attribute_ids(self.fake_model.modules[each])
                self._likeness.forget(each)
            del before
            frame.has_state = bool(line.parent and line.call.names) and any(map(is_state, line.call.changes))
            if (frame.has_state or frame.guesses) and line.call.names:
                line.call.uncaught = keep_catcher_whole(trace)
                # A block that runs itself takes the branches of the calls in it too.
                for outer in (each for each in trace.frames() if each is not frame and each.origin.path):
                    outer.branches_inside = True
            if has_branches := bool(frame.may_branch and line.call.names) or frame.branches_inside:
                line.call.places = SidePlaces.of(line, scribe.script, inputs, (args, kwargs), result)
            ending = self.calls.end(
                frame,
                result,
                side_output_finder(trace, (args, kwargs), self._called, number),
                returns_argument or bool(shared and steered and not frame.opaque),
            )
            if has_branches and line.parent:
                line.call.far_places = far_places(
                    line, scribe.script, scribe.journal, [*ending.outputs, *inputs]
                )
            for kept in shared:
                scribe.containers.require(line, kept, containers_in(ending.result)[kept.place])
            self._complete(ending, changed, routed, [*args, *kwargs.values()])
            # An object that had no tensors is passed as it is, and would still hold these on the next run.
            if line.call.changes_arguments and not frame.opaque:
                steered = steered or bool(tensors_in(leaves(layout)))
            self._note_ending(line, ending, layout)
            self._note_held_weights(line, ending)
            if key is not None and frame.reusable and (made := self._recording(ending, line, values)):
                self._recordings[(key, values) if made.guards else key] = made
            return self._finish(number, layout, ending, line, steered)

    def _surroundings(self) -> set[str]:
        """The names in code that would get another answer here than the model's `forward` began with."""
        return {name for name, (read, first) in self._ambient.items() if read() != first}

    def _note_ending(self, line: Line, ending: Ending, layout: Any) -> None:
        """What rehearsals and the checks around a leaf need to know."""
        call, frame = line.call, ending.frame
        call.leaks |= len(ending.outputs) > len(tensors_in(ending.result)) or has_forward_hooks(call.callee)
        ending.replaced |= frame.guesses > 0
        if call.all_names:
            call.old_objects = self.trace.scribe.local_objects.old_ones(leaves(layout))

    def _note_held_weights(self, line: Line, ending: Ending) -> None:
        trace, source = self.trace, line.call.source
        # The glue has copies under ZeRO-3.
        is_glue = line.parent is None and not ending.frame.opaque
        for tensor in () if is_glue else ending.outputs[len(tensors_in(ending.result)) :]:
            if id(tensor) not in self.fake_model.names and line.call.changes:
                note_held_weight(
                    trace, tensor, f"keeps a view of it ({line.call.where(line.call.changes[0].names)})"
                )
        takes_address = ending.frame.takes_address and "data_ptr" in line.call.names
        if takes_address and not all(each.is_log for each in line.call.changes):
            for name in self.fake_model.skeleton.parameters_under(line.target):
                trace.scribe.script.held_weights.setdefault(
                    name, f"may keep its address ({line.call.where({'data_ptr'})}). Use its name"
                )
        for tensor in ending.frame.inputs if line.target in trace.scribe.lessons.comparing else ():
            if id(tensor) in self.fake_model.names:
                note_held_weight(trace, tensor, f"hands it to code that compares tensors ({source})")

    def _run(self, module: nn.Module, frame: Frame, routed: bool, args: Any, kwargs: Any) -> Any:
        trace = self.trace
        for hook in backward_hooks(module):
            frame.give_up("it has backward hooks")
            trace.scribe.leave_for_backward(BackwardCode(hook, [module]))
        mind_fast_path(trace, module, frame, args, kwargs)
        if routed:
            frame.give_up(_ROUTES)
            if self._conventions.experts_keep_shape(module) and not trace.running_for_real:
                with trace.paused():
                    trains = any(each.requires_grad for each in (*frame.inputs, *module.parameters()))
                    result = trace.fresh(frame.inputs[0], trains and frame.context.grad)
                return result
        if frame.origin.path in trace.scribe.lessons.handing_back:
            args, kwargs = viewed(args, kwargs)
        given = [*args, *kwargs.values()]
        if self.fake_model.in_bf16 and frame.origin.path:
            args, kwargs = cast_arguments(module, args, kwargs)
        kind = self.fake_model.skeleton.entries[frame.origin.path].kind
        if kind in self._real and not trace.running_for_real:
            frame.give_up(self._real[kind])
            frame.guesses += 1
            return run_for_real(trace, module, *with_even_counts(trace, frame, args, kwargs))
        result = hooked_forward(module)(*args, **kwargs)
        for old, cast in zip(given, (*args, *kwargs.values()), strict=True):
            if cast is not old:
                self._note_lost_write(frame, old, cast)
                if frame.parent and frame.parent.has_switched_autocast_off:
                    exempt = trace.scribe.script.exempt_weights.setdefault(frame.parent.origin.path, set())
                    exempt.update(self.fake_model.skeleton.parameters_under(frame.origin.path))
        return result

    def _note_lost_write(self, frame: Frame, argument: torch.Tensor, cast: torch.Tensor) -> None:
        with self.trace.paused():
            for each in self.trace.views_of(argument) if storage_id(cast) in frame.written else ():
                each.stale = (
                    f"{frame.origin.path} writes to its argument in place ({frame.origin.source}), but under "
                    "bf16 it gets a cast copy, and the caller reads the original. Pass it a bf16 tensor."
                )
            name = self.trace.state_storages.get(storage_id(argument))
            if name and storage_id(cast) in frame.written:
                raise Unsupported(
                    f"{frame.origin.path} writes to {in_words(name)} in place ({frame.origin.source}), but "
                    "under bf16 it gets a cast copy. Pass it after the layer's input."
                )

    def _note_tags(self, line: Line | None, frame: Frame | None, tensors: Iterable[Any]) -> None:
        """A graph carries no attribute that Python sets on a tensor."""
        if line is None or frame is None:
            return
        names = {each[1:] for each in line.call.names if each.startswith(ASSIGNS)}
        names = {name for name in names if name and not hasattr(self._untagged, name)}
        by_any_name = not SET_BY_ANY_NAME.isdisjoint(line.call.names)
        for tensor in tensors if names or by_any_name else ():
            own = getattr(tensor, "__dict__", {}).keys()
            is_new = by_any_name and type(tensor) is FakeTensor and id(tensor) not in self.fake_model.names
            for name in own - vars(self._untagged).keys() if is_new else names & own:
                frame.give_up(f"it sets {name} on a tensor ({line.call.where({name})})")

    def _changed_below(self, path: str) -> bool:
        modules = self.fake_model.modules
        return any(
            attribute_ids(modules[each]) != self._attributes[each]
            for each in self.fake_model.skeleton.subtree(path)
        )

    def _note_changes(
        self, module: nn.Module, before: dict[str, Any], frame: Frame, watched: bool
    ) -> list[str]:
        """The attributes that forward set. A library's module must run itself if its next call sees one."""
        changed = []
        for name, value in {**vars(module), **buffers_of(module)}.items():
            old = before.get(name)
            if value is old or (
                type(value) is type(old) and isinstance(old, int | float | str) and value == old
            ):
                continue
            full = join_path(frame.origin.path, name)
            if not (tensors_in(value) and self.trace.scribe.fills_cache(full, value)):
                changed.append(full)
            expressions = [self.trace.expression(tensor) for tensor in tensors_in(value)]
            if watched:
                continue
            if name in buffers_of(module) or (old is not None and not expressions):
                frame.give_up(reason := f"its forward changes self.{name}")
                if frame.origin.path and not self.fake_model.skeleton.parameters_under(frame.origin.path):
                    # Only its stage will have the change, and all ranks must go on lowering it alike.
                    lessons = self.trace.scribe.lessons
                    lessons.whole.setdefault(frame.origin.path, frame.opaque or reason)
                    lessons.stale_elsewhere.add(frame.origin.path)
            elif type(value) in (int, float) or any(
                expression is None or expression.uses_batch for expression in expressions
            ):
                self.keeps_values = True
        return changed

    def _complete(
        self, ending: Ending, changed: list[str], routed: tuple[ExpertLayer, int] | None, arguments: list[Any]
    ) -> None:
        details, skeleton = ending.details, self.fake_model.skeleton
        call = details.call
        assert call is not None
        layer: ExpertLayer | None
        if routed:
            layer = routed[0]
            details.cost = routed_cost(self.trace, *routed, ending.frame)
        elif layer := confirm_grouped(self.trace, ending.frame, arguments):
            ending.frame.opaque = _ROUTES
            call = replace(call, opaque=_ROUTES)
        else:
            layer, details.cost = confirm_looped(self.trace, ending.frame, details.cost)
        if layer:
            self.expert_kinds[details.origin.module_class] = layer.kind
        details.call = replace(
            call,
            parameters=tuple(dict.fromkeys(skeleton.parameters_under(call.path) + call.parameters)),
            experts=(layer.path,) if layer else call.experts,
        )
        details.effects = replace(details.effects, state=(*details.effects.state, *changed))

    def _finish(self, number: int, layout: Any, ending: Ending, line: Line, needs_graph: bool = False) -> Any:
        if ending.frame.opaque:
            self.opaque[line.target] = ending.frame.opaque
        effects, scribe = ending.details.effects, self.trace.scribe
        # Outside the cache's scope it runs for each use, which shows only if it draws or changes something.
        if (
            scribe.caching
            and (effects.random or effects.state)
            and "parametrizations" in line.target.split(".")
        ):
            scribe.lessons.whole.setdefault(*scribe.caching)
        names = line.call.all_names
        # Code that goes on to make it contiguous computes the same either way.
        if "is_contiguous" in names and "contiguous" not in names:
            line.call.minds.add(GAPS)
        keep_what_it_minds(self.trace, line, ending.frame.inputs)
        writes_array = any(isinstance(each.holder, Array) for each in line.call.changes)
        if writes_array or (ending.frame.guesses and "from_numpy" in line.call.names):
            # Autograd may have saved that memory, and no version would show the next write.
            ending.details.effects = replace(effects, saves_state=True)
        self.calls.emit("call_module", line.target, layout, ending, needs_graph, line)
        for index, tensor in enumerate(tensors_in(ending.result)):
            self.trace.tracked(tensor).returned_by.append((number, index))
        return ending.result

    def _key(self, path: str, inputs: list[torch.Tensor], layout: Any) -> Hashable | None:
        trace = self.trace
        likeness = None if trace.running_for_real or not path else self._likeness.key(path)
        if likeness is None or any(None in trace.tracked(tensor).dynamic for tensor in inputs):
            return None
        lessons = trace.scribe.lessons
        if (lessons.unlike or lessons.rehearsed) and not (lessons.unlike | lessons.rehearsed).isdisjoint(
            self.fake_model.skeleton.subtree(path)
        ):
            return None
        identities = list(map(id, inputs))
        tensors = tuple(
            (
                trace.spec(each),
                each.stride(),
                each.device,
                identities.index(id(each)),
                trace.expression(each) is None,
            )
            for each in inputs
        )
        return likeness, self._whole.get(path), layout_key(layout), tensors, trace.context()

    def _recording(
        self, ending: Ending, line: Line, values: tuple[Expression | None, ...]
    ) -> Recording | None:
        """`values` are the expressions of the call's inputs."""
        frame, details = ending.frame, ending.details
        assert details.call is not None
        if details.call.side_outputs or frame.side_inputs or details.effects.writes:
            return None
        if not all(guard.expression.follows_from(values) for guard in frame.guards):
            return None
        if line.call.all_names and Reach.of_all([line], self.trace.scribe.script).can_tell_modules_apart():
            frame.reusable = False
            return None
        results, layout = flatten(ending.result)
        if line.call.all_names and holds_values(layout, line.arguments):
            return None  # A rehearsal must go into each such call, to get the value that it has now.
        storages = list(map(storage_id, frame.inputs))
        # New results would each get dense memory of their own.
        made = [each for each in results if storage_id(each) not in storages]
        if any(map(has_gaps, made)) or len(set(map(storage_id, made))) < len(made):
            return None
        aliases = []
        for tensor in results:
            place = storages.index(storage_id(tensor)) if storage_id(tensor) in storages else None
            if any(tensor is each for each in frame.inputs):
                return None
            reshaped = place is not None and frame.inputs[place].shape != tensor.shape
            if reshaped or self.trace.expression(tensor) or self.trace.tracked(tensor).dynamic:
                return None
            aliases.append(place)
        return Recording(replace(details), layout, tuple(aliases), line, tuple(frame.guards))

    def _reuse(self, recording: Recording, origin: Origin, inputs: list[torch.Tensor]) -> Ending:
        details = moved_info(recording.details, recording.details.origin.path, origin.path)
        details.origin = origin
        self.trace.written_names += [
            name for name in details.effects.named_state if kind_of(name) != "generator"
        ]
        specs = details.value if isinstance(details.value, tuple) else (details.value,)
        outputs = [
            self.trace.fresh(spec, spec.requires_grad)
            if place is None
            else operator.getitem(inputs[place], ...)
            for spec, place in zip(specs, recording.aliases, strict=True)
        ]
        frame = Frame(origin, self.trace.frame, details.context, inputs=inputs)
        frame.opaque = details.call.opaque if details.call else None
        return Ending(frame, details, unflatten(recording.layout, outputs), outputs)
