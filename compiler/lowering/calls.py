"""Records a call as one node whose body is a graph of its own."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.errors import Reason
from stagecut.compiler.graph.nodes import (
    Call,
    Cost,
    NodeInfo,
    Origin,
    SideOutput,
    info,
    set_info,
)
from stagecut.compiler.graph.primitives import SIDE_INPUTS, tensor_inputs
from stagecut.compiler.lowering.arguments import examples, leaves
from stagecut.compiler.lowering.backward_writes import changed_argument
from stagecut.compiler.lowering.containers import behind, containers_in, has_one_twice, mutable, refilled
from stagecut.compiler.lowering.frames import Frame
from stagecut.compiler.lowering.script import UNSHARE, BackwardCode, Line
from stagecut.compiler.lowering.shared_arrays import SharedArrays
from stagecut.compiler.lowering.side_values import holds_traced_objects, survivors
from stagecut.compiler.lowering.trace import Trace, source_line
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.python_state.names import ASSIGNS
from stagecut.compiler.structure import Slot, flatten, layout_key, tensors_in, unflatten

_SHARES = "it shares state with a call that cannot be opened: "


@dataclass
class Ending:
    """A finished call, before it becomes a node of its caller."""

    frame: Frame
    details: NodeInfo
    result: Any
    #: The tensors of the result, then those that leave by the side.
    outputs: list[torch.Tensor]
    #: Whether `result` has other tensors in it than the callee returned.
    replaced: bool = False


class CallRecorder:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.arrays = trace, SharedArrays(trace)

    def begin(self, origin: Origin, inputs: Sequence[torch.Tensor]) -> Frame:
        trace = self.trace
        trace.frame = Frame(origin, trace.frame, trace.context(), inputs=list(inputs))
        for tensor in inputs:
            trace.add_placeholder(tensor)
        return trace.frame

    def end(
        self,
        frame: Frame,
        result: Any,
        find_side_output: Callable[[torch.Tensor], SideOutput | None] | None = None,
        returns_argument: bool = False,
    ) -> Ending:
        """Closes the frame's graph. Without `find_side_output` it is a function, whose result stays.

        `returns_argument` says that the result has a container that must stay the same object.
        """
        trace = self.trace
        self.arrays.note_writes(frame.inputs)
        results, layout = flatten(result)
        # A tensor from outside that the model only hands on is first compared where `loss=` gets it.
        for tensor in results if any(name == LOSS for *_, name in trace.scribe.lessons.varying) else ():
            if trace.is_outside(tensor):
                trace.scribe.role(tensor, varies=True)
        # A custom backward makes its results itself, so they may be new to the trace.
        nodes = [trace.node_for(tensor) for tensor in results] if find_side_output or not frame.opaque else []
        extras = survivors(frame, results, trace.fake_model.names) if find_side_output else []
        nodes += [trace.tracked(tensor).nodes[frame] for tensor in extras]
        side_outputs = tuple(map(find_side_output, extras)) if find_side_output else ()
        for tensor, side_output in zip(extras, side_outputs, strict=True):
            tracked = trace.tracked(tensor)
            if tensor.requires_grad and tensor.is_leaf and not _is_a_result(tracked.nodes[frame]):
                where = info(tracked.nodes[frame]).origin.source
                frame.give_up(f"it keeps a new tensor that gets a gradient of its own ({where})")
            if side_output is None and frame.opaque:
                tracked.unreachable = (
                    f"it uses a tensor from inside {frame.origin.path or 'the model'}, which cannot be opened"
                )
            elif side_output:
                tracked.unreachable = None
        set_info(frame.graph.output(tuple(nodes)), NodeInfo(frame.origin))

        inner = [info(node) for node in frame.graph.nodes]
        inputs = frame.inputs + frame.side_inputs
        effects = trace.effects(inputs, results + extras, frame.written)
        effects = replace(
            effects,
            unread=() if frame.opaque else _unread_inputs(frame),
            random=any(each.effects.random for each in inner),
            kept=any(each.effects.kept for each in inner),
            mixes=any(each.effects.mixes for each in inner),
            reads=tuple(dict.fromkeys(name for each in inner for name in each.effects.reads)),
            saves_state=any(each.effects.saves_state for each in inner)
            or any(storage_id(each) in trace.written_state for each in inputs),
            state=tuple(
                dict.fromkeys([*effects.state, *(name for each in inner for name in each.effects.state)])
            ),
        )
        is_replaced = False
        # A graph hands back what it was given on every call.
        if find_side_output and (frame.opaque or not returns_argument):
            replaced = [self._own_result(frame, tensor, effects.writes) for tensor in results]
            if frame.may_branch and not trace.keeps_identity:
                replaced = _apart(replaced)
            if is_replaced := any(map(operator.is_not, replaced, results)):
                result = (
                    refilled(result, layout, replaced) if returns_argument else unflatten(layout, replaced)
                )
                results = replaced
        if frame.opaque:
            for tensor in results + extras:
                trace.tracked(tensor).dynamic = ()
                if isinstance(tensor, FakeTensor):
                    tensor.constant = None  # It would answer `item` with what this run has guessed.
                # torch's recurrent layers always hand a packed sequence's sizes back.
                if tensor.is_floating_point() or not issubclass(frame.origin.module_class, nn.RNNBase):
                    trace.set_expression(tensor, None)
                if (role := trace.tracked(tensor).role) and not role.name and role.outside is None:
                    role.pure = role.pure and not frame.guesses and any(tensor is each for each in extras)

        read = [str(node.target) for node in frame.graph.find_nodes(op="get_attr") if info(node).weight]
        calls = [each.call for each in inner if each.call]
        call = Call(
            frame.origin.path,
            frame.graph,
            frame.origin.path,
            len(results),
            side_outputs,
            flat=bool(extras) or not isinstance(result, torch.Tensor),
            parameters=tuple(dict.fromkeys(read + [name for each in calls for name in each.parameters])),
            experts=tuple(dict.fromkeys(path for each in calls for path in each.experts)),
            opaque=frame.opaque,
        )
        outputs = results + extras
        value = tuple(map(trace.spec, outputs)) if call.flat else trace.spec(results[0])
        cost = sum((each.cost for each in inner), Cost())
        self.leave(frame)
        if find_side_output and frame.guesses and frame.origin.path and self._returns_values(frame, layout):
            trace.frame.give_up(
                f"{frame.origin.path} returns Python values that tensors may decide ({frame.origin.source})"
            )
            trace.frame.guesses += 1
        details = NodeInfo(frame.origin, value, effects, frame.context, cost, call)
        return Ending(frame, details, result, outputs, is_replaced)

    def _returns_values(self, frame: Frame, layout: Any) -> bool:
        script = self.trace.scribe.script
        line = next(each for each in reversed(script.lines) if each.target == frame.origin.path)
        return returns_values(line, layout)

    def leave(self, frame: Frame) -> None:
        assert frame.parent is not None
        self.trace.frame = frame.parent
        frame.parent.written |= frame.written
        frame.parent.reusable &= frame.reusable

    def _own_result(self, frame: Frame, tensor: torch.Tensor, writes: tuple[int, ...]) -> torch.Tensor:
        trace = self.trace
        if (
            frame.may_branch
            and storage_id(tensor) not in trace.state_storages
            and tensor.is_floating_point()
            and not tensor.requires_grad
            and frame.context.grad
        ):
            # The branch that it took may have skipped the part that trains.
            names = trace.fake_model.skeleton.parameters_under(frame.origin.path)
            sources = [*frame.inputs, *(trace.fake_model.state[name] for name in names)]
            result = trace.fresh(tensor, any(source.requires_grad for source in sources))
            trace.tracked(result).may_not_train = result.requires_grad
            return result
        places = [place for place, each in enumerate(frame.inputs + frame.side_inputs) if each is tensor]
        is_handed_back = places and places[0] not in writes and (frame.opaque or not trace.keeps_identity)
        name = trace.fake_model.names.get(id(tensor))
        if (
            name
            and not places
            and frame.parent
            and frame.parent.origin.path in trace.scribe.lessons.comparing
        ):
            frame.parent.give_up(f"it compares tensors, and a call returns {name} ({frame.origin.source})")
        if is_handed_back or name:
            # Whether a module hands back its own input may differ at run time.
            alias = tensor.view_as(tensor)
            trace.set_expression(alias, trace.expression(tensor))
            trace.attributes.stands_for(alias, tensor)
            trace.tracked(alias).dynamic = trace.tracked(tensor).dynamic
            if varies_with := trace.scribe.role(tensor).varies_with:
                trace.scribe.role(alias).varies_with = varies_with
            return alias
        return tensor

    def emit(
        self, op: str, target: Any, layout: Any, ending: Ending, needs_graph: bool, line: Line | None
    ) -> fx.Node:
        """Adds the finished call to its caller's graph."""
        trace, frame, details = self.trace, ending.frame, ending.details
        assert details.call is not None
        details.call = replace(details.call, line=line, script=trace.scribe.script)
        if line:
            state = (*details.effects.state, *trace.scribe.python_state(line, bool(frame.opaque)))
            # One without weights or gradients might otherwise run once a step.
            is_cheap = not (details.call.parameters or any(each.requires_grad for each in ending.outputs))
            kept = details.effects.kept or (is_cheap and trace.scribe.may_send(line))
            details.effects = replace(details.effects, state=tuple(dict.fromkeys(state)), kept=kept)
        if (
            needs_graph
            or frame.side_inputs
            or holds_traced_objects(layout)
            or self._hides_input(layout, frame, line)
        ):
            if frame.opaque:
                cause = f"{_SHARES}{frame.opaque.removeprefix(_SHARES)}"
                trace.frame.give_up(Reason.of(cause, UNSHARE))
            details.call = replace(details.call, as_graph=True)
            args, kwargs = tuple(map(trace.node_for, frame.inputs)), {}
            if frame.side_inputs:
                kwargs[SIDE_INPUTS] = tuple(map(trace.node_for, frame.side_inputs))
        else:
            args, kwargs = trace.argument(line.arguments if line else layout, frame.inputs)
        node = trace.emit(op, target, args, kwargs, details)
        trace.bind_results(node, ending.outputs)
        if line:
            line.call.opaque, line.call.replaced = bool(frame.opaque), ending.replaced
            line.call.guesses = frame.guesses > 0
            line.call.memories = len(set(map(storage_id, ending.outputs[: details.call.returned])))
            trace.scribe.answer(line, ending.result)
            line.results += tuple(map(trace.scribe.role, ending.outputs[len(line.results) :]))
            trace.scribe.keep_results(line, ending.outputs)
        frame.release()
        return node

    def _hides_input(self, layout: Any, frame: Frame, line: Line | None) -> bool:
        """Whether the user's code also hands one over inside a callable, where no side input shows it."""
        if not (
            line
            and (line.target == LOSS or (line.kind == "module" and line.parent and line.parent.call.names))
        ):
            return False
        others = (each for each in leaves(layout) if type(each) is not Slot)
        hidden = behind(others, self.trace.scribe.journal.knows)
        return not set(map(id, frame.inputs)).isdisjoint(map(id, hidden))

    def begin_function(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        opaque: str | None = None,
        mask: bool = False,
        closures: bool = False,
        cue: Any = None,
    ) -> Callable[[Any], None]:
        """Starts to record a function that runs as itself. Call what this returns with its result.

        With a `cue`, the call has a line in the script, whose target that is.
        """
        inputs, layout = flatten((args, kwargs), closures)
        scribe, line = self.trace.scribe, None
        handed: list[Any] | None = None
        shares = cue == LOSS and has_one_twice(mutable(containers_in(args)))
        if cue is not None:
            name = LOSS if cue == LOSS else function.__self__.__name__
            line = scribe.line("function", cue, name, LOSS if cue == LOSS else source_line(), layout, inputs)
            scribe.enter(line, function)
            if cue != LOSS:
                handed = leaves(layout)
                scribe.leave_for_backward(BackwardCode(function.__self__.backward, handed))
        caller, frame = self.trace.frame, self.begin(self.trace.origin(), inputs)
        frame.opaque, frame.builds_mask = opaque, mask

        def finish(result: Any) -> None:
            # A custom function saves its tensors after its last torch call.
            saved = Cost(saved_bytes=self.trace.observer.take().cost.saved_bytes)
            needs_graph = False
            if handed is not None:
                # The context may have objects that were no arguments.
                contexts = [getattr(each.grad_fn, "__dict__", None) for each in tensors_in(result)]
                handed.extend(leaves(flatten(contexts)[1]))
                code = [BackwardCode(function.__self__.backward)]
                context: dict[str, Any] = next(filter(None, contexts), {})
                if cause := changed_argument(
                    [*args, *kwargs.values()], code, context, scribe.journal, scribe.script
                ):
                    caller.give_up(cause)
                if line:
                    kept = mutable(containers_in(tuple(context.values())))
                    scribe.containers.note(line, [*context.values(), *kept], is_fixed=True)
                    scribe.containers.note_arguments(line, containers_in((*args, *kwargs.values())))
                    handed.extend(filter(scribe.journal.knows, kept))
                if line and frame.guesses and _may_edit(line, layout, (args, kwargs)):
                    caller.give_up(
                        f"{line.site[2]} may put values from tensors in an argument ({line.site[1]})"
                    )
                    caller.guesses += 1
                if line and frame.guesses and holds_values(flatten(result)[1], line.arguments):
                    caller.give_up(
                        f"{line.site[2]} returns Python values that tensors may decide ({line.site[1]})"
                    )
                    caller.guesses += 1
            if line:
                scribe.note_changes()
                scribe.leave(line)
                needs_graph = cue == LOSS and (self._loss_needs_graph(frame) or (shares and not frame.opaque))
            ending = self.end(frame, result)
            ending.details.cost += saved
            call = ending.details.call
            assert call is not None
            given = set(map(id, inputs))
            handed_back = all(id(each) in given for each in ending.outputs)
            if handed is not None and not ending.outputs:
                ending.details.effects = replace(ending.details.effects, kept=True)
            elif (not ending.outputs and not frame.written) or (mask and handed_back):
                if mask and frame.guesses:
                    self.trace.frame.give_up(f"its mask depends on activations: {frame.opaque}")
                    self.trace.frame.guesses += 1
                if line:
                    line.call.absent = True
                frame.release()
                return
            # Its guards are checked on the host. The builder itself would read the device's values again.
            decided = mask and not (frame.may_differ or frame.opaque)
            ending.details.call = replace(call, optional=decided or (mask and not call.flat))
            if mask and call.flat and not decided:
                self.trace.frame.give_up(
                    f"{function.__name__} returns a {type(result).__name__}, not a tensor"
                )
            reads_model = any(node.op in ("get_attr", "call_module") for node in frame.graph.nodes)
            self.emit("call_function", function, layout, ending, needs_graph or reads_model or decided, line)

        return finish

    def _loss_needs_graph(self, frame: Frame) -> bool:
        lessons = self.trace.scribe.lessons
        if frame.opaque and frame.side_inputs:
            # It finds them by itself, if the whole model has run on its rank.
            reason = f"loss= reads a value that the model leaves behind, and {frame.opaque}"
            lessons.whole.setdefault("", Reason.of(reason, "Return it from forward."))
            frame.side_inputs = []
        return LOSS in lessons.rehearsed and not frame.opaque


def _may_edit(line: Line, layout: Any, arguments: Any) -> bool:
    """Its code tells too, since a made-up value may be the one that was there."""
    if not mutable(containers_in((*arguments[0], *arguments[1].values()))):
        return False
    return layout_key(flatten(arguments)[1]) != layout_key(layout) or ASSIGNS in line.call.names


def _apart(results: list[torch.Tensor]) -> list[torch.Tensor]:
    """One tensor in two places of a result may be two in another branch."""
    firsts = {id(each): place for place, each in reversed(list(enumerate(results)))}
    return [each if firsts[id(each)] == place else each.view_as(each) for place, each in enumerate(results)]


def _is_a_result(node: fx.Node) -> bool:
    """Whether a call inside has made it, or it was there before."""
    source = node.args[0] if node.target is operator.getitem else node
    return source.op == "placeholder" or bool(info(source).call or info(source).effects.reads)  # type: ignore[union-attr, arg-type]


def returns_values(line: Line, layout: Any) -> bool:
    """A library's module may make an object for its own use, such as a cache."""
    return holds_values(layout, line.arguments) if line.call.names else holds_numbers(layout)


def holds_numbers(layout: Any) -> bool:
    return any(isinstance(each, int | float) for each in leaves(layout))


def holds_values(layout: Any, arguments: Any) -> bool:
    """Whether it has anything but tensors, None, and objects that are among the arguments."""
    known = {id(None), *(id(each) for each in examples(arguments) if not isinstance(each, int | float | str))}
    return any(type(each) is not Slot and id(each) not in known for each in leaves(layout))


def _unread_inputs(frame: Frame) -> tuple[int, ...]:
    def is_read(placeholder: fx.Node, user: fx.Node) -> bool:
        places = [place for place, each in enumerate(tensor_inputs(user)) if each is placeholder]
        return any(place not in info(user).effects.unread for place in places)

    placeholders = [node for node in frame.graph.nodes if node.op == "placeholder"]
    return tuple(
        place
        for place, node in enumerate(placeholders)
        if node not in frame.inspected and not any(is_read(node, user) for user in node.users)
    )
