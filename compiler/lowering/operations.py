"""Records each torch call as a node."""

import copy
import functools
import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from stagecut.compiler.errors import Reason, Unsupported
from stagecut.compiler.graph.host_reads import READS
from stagecut.compiler.graph.nodes import Cost, Effects, NodeInfo, Origin, TensorSpec, info
from stagecut.compiler.graph.primitives import add_hook
from stagecut.compiler.graph.state_names import kind_of, outside_name
from stagecut.compiler.lowering.arguments import (
    UNSCRIPTED,
    as_recorded,
    captured_by,
    is_mask,
    leaves,
    removable,
)
from stagecut.compiler.lowering.assertions import record_assertion
from stagecut.compiler.lowering.backward_writes import variables_of
from stagecut.compiler.lowering.dynamic_shapes import DynamicShapes
from stagecut.compiler.lowering.expressions import Expression
from stagecut.compiler.lowering.fallbacks import FAIL_ON_VALUES, caught_by_the_model
from stagecut.compiler.lowering.gradients import gradients_in_forward
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import BackwardCode, Line, Script
from stagecut.compiler.lowering.shared_arrays import SharedArrays
from stagecut.compiler.lowering.targets import CLASS_LOSSES, targets_of
from stagecut.compiler.lowering.tensor_state import GAPS, TensorState, note_handles
from stagecut.compiler.lowering.trace import Trace, source_line
from stagecut.compiler.lowering.views import View
from stagecut.compiler.lowering.without_values import dummy, flex_attention, known_sizes, run_without_values
from stagecut.compiler.model.mixed_products import in_one_dtype, is_mixed
from stagecut.compiler.private.dispatch import (
    DynamicOutputShapeException,
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    TensorBase,
    count_dispatch_modes,
    python_behind,
)
from stagecut.compiler.private.tensors import storage_id
from stagecut.compiler.private.watched import is_checkpoints_own
from stagecut.compiler.python_state.holders import cell_value
from stagecut.compiler.structure import Given, flatten, map_tensors, tensors_in, unflatten
from stagecut.compiler.torch_calls import has_tag

_TAKES_SHAPE_FROM_SECOND = {"type_as", "view_as", "expand_as", "reshape_as", "to"}
_CONVERSIONS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "bool", "cuda", "cpu"}
_TURN_IN_PLACE = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}
_MOVE_IN_PLACE = {"set_", "resize_", "resize_as_", "as_strided_"}
#: What a stand-in with a tensor's shape, dtype and device answers as the tensor does.
_SAME_IN_A_DUMMY = {
    "shape", "size", "numel", "nelement", "__len__", "dim", "ndim", "ndimension", "dtype", "element_size",
    "is_floating_point", "is_complex", "device", "get_device", "is_cuda", "is_cpu", "is_meta", "layout",
    "is_nested", "is_sparse", "__hash__",
}  # fmt: skip
_PACKING = ("_pack_padded_sequence", "_pad_packed_sequence")
_PACKED = (*_PACKING, "lstm", "gru", "rnn_tanh", "rnn_relu")
_CHANGES_AUTOGRAD = {"requires_grad_", "add_hook", "retain_grad", "detach_"}
_OF_ENTRIES = ("nnz", "values", "indices", "col_indices", "row_indices", "is_coalesced")
_CALLS_PYTHON = ("apply_", "map_", "map2_")
_FLEX_ATTENTION = torch.ops.higher_order.flex_attention


class OperationRecorder(TorchFunctionMode):
    def __init__(self, trace: Trace, arrays: SharedArrays) -> None:
        super().__init__()
        self.trace, self._arrays = trace, arrays
        #: Expressions cannot hold random values, but a uniform draw is known never to be negative.
        self._uniform: dict[Any, tuple[int, int]] = {}
        #: Those that the hook of the call in progress shares with others.
        self._variables: list[str] = []
        self._state, self._shapes = TensorState(trace), DynamicShapes(trace)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, scribe = self.trace, self.trace.scribe
        with trace.paused():
            if is_checkpoints_own(sys._getframe(1)):
                return func(*args, **(kwargs or {}))
            if func is torch.Tensor.__deepcopy__:
                self._state.note_deep_copy(*args)
            given = args
            func, name, args, kwargs = as_recorded(func, args, kwargs)
            for frame in trace.frames() if name == "data_ptr" else ():
                frame.takes_address = True
            if name == "data_ptr" and not trace.running_for_real:
                raise NotImplementedError("it takes a tensor's address")
            if name in _CALLS_PYTHON and not trace.running_for_real:
                raise NotImplementedError(f"{name} calls a Python function on each element")
            if name == "__repr__" or (name == "__format__" and args[0].ndim):
                scribe.showing(args[0], is_scripted=name not in UNSCRIPTED)
            if name in UNSCRIPTED:
                return func(*map(trace.fake_if_carried, args), **kwargs)
            # A kernel that was entered with no torch function, as by `from_numpy`, calls torch again.
            is_inner = count_dispatch_modes() < 2
            if func is torch.ops.aten.lift_fresh.default and is_inner:
                return args[0]
            captured = self._captured(hook := args[1]) if func is add_hook else []
            if func is add_hook:
                args = (args[0], _no_hook)
            inputs, layout = flatten((args, kwargs))
            seen = flatten(((*args, *captured), kwargs)) if captured else (inputs, layout)
            line = scribe.line("torch", func, name, source_line(), seen[1], seen[0])
            for each in filter(is_mask, leaves(flatten(given)[1])) if name == "getitem" else ():
                scribe.local_objects.note(line, each, in_lowering=True)  # The line has a copy of it.
            if func is add_hook:
                scribe.leave_for_backward(code := BackwardCode(hook))
                scribe.script.tensor_hooks[leaves(line.arguments)[1]] = code
            if _is_custom(func):
                scribe.calling_operator(*python_behind(func))
            if is_inner:
                scribe.script.lines.pop()
                if scribe.current:
                    scribe.current.call.runs_kernels = True
            if not is_inner and any(type(each) is not FakeTensor for each in inputs):
                inputs = list(map(trace.safe, inputs))
                args, kwargs = unflatten(layout, inputs)
            scribe.keep(line, captured)
            self._variables = variables_of(hook, scribe.journal) if func is add_hook else []
            try:
                result = self._record(line, func, name, args, kwargs, inputs, layout)
            except Exception as error:
                trace.note_error(error)
                line.error = copy.copy(error)
                if any(trace.tracked(each).dynamic for each in inputs):
                    trace.frame.give_up(f"a call fails on a size that depends on values ({line.site[1]})")
                    trace.frame.guesses += 1
                raise
            if not (inputs or line.results or is_inner):
                scribe.script.plain.add(scribe.script.lines.pop().target)
            return removable(_no_hook)[1] if func is add_hook else result

    def _captured(self, hook: Any) -> list[torch.Tensor]:
        """The values of this run that a hook will read in the backward pass."""
        trace = self.trace
        note_handles(trace, map(cell_value, getattr(hook, "__closure__", None) or ()))
        held = [each for each in captured_by(hook) if isinstance(each, FakeTensor)]
        return [each for each in held if not (role := trace.scribe.role(each)).name and role.outside is None]

    def _record(
        self,
        line: Line,
        func: Any,
        name: str,
        args: Any,
        kwargs: Any,
        inputs: list[torch.Tensor],
        layout: Any,
    ) -> Any:
        trace = self.trace
        result: Any
        self._arrays.note_writes(inputs)
        self._state.before(line, name, inputs)
        if func is setattr:
            cause = f"it sets a tensor's .{args[1]} ({line.site[1]})"
            is_lasting = args[1] == "data" and line.inputs[0].name and inputs[0].shape == inputs[1].shape
            trace.frame.give_up(Reason.of(cause, "Write with `.data.copy_(...)`.") if is_lasting else cause)
            if args[1] == "data":
                self._state.note_new_data(line, inputs[0])
            return setattr(*args) if trace.running_for_real else None
        self._mind_autograd(line, func, name)
        if func is torch.autograd.grad and not trace.running_for_real:
            result = gradients_in_forward(trace, line.site[1], *args, **kwargs)
            trace.scribe.answer(line, result, pure=False)
            return result
        real = line.inputs[0].outside if name == "tolist" and not line.inputs[0].carry else None
        if real is not None and outside_name(real) not in trace.scribe.lessons.changing:
            trace.set_expression(inputs[0], values := Expression.of(real.cpu, varies=True))
            values.state = frozenset({outside_name(real)})
        has_unknown_size = any(trace.tracked(each).dynamic for each in inputs) and func is not getattr
        may_fail = has_unknown_size or name.removeprefix("linalg_") in FAIL_ON_VALUES
        target = caught_by_the_model(trace, func) if may_fail else func
        self._shapes.before(line, name, inputs, layout)
        expressions = [trace.expression(tensor) for tensor in inputs]
        is_unknown = name == "__bool__" and not (expressions[0] or trace.running_for_real)
        if is_unknown and (truth := record_assertion(trace, inputs[0])) is not None:
            trace.scribe.answer(line, truth)
            return truth
        if func in CLASS_LOSSES:
            self._note_targets(line, args, kwargs, inputs)
        if func in READS and inputs and (read := trace.tracked(inputs[0]).nodes.get(trace.frame)):
            info(read).read_on_host = True
        unread = _unread(func, name, len(inputs))
        for position in unread:
            if not trace.tracked(inputs[position]).dynamic:
                expressions[position] = expressions[position] or dummy(inputs[position], 0)
        late = [
            each or trace.expression(tensor, late=True)
            for each, tensor in zip(expressions, inputs, strict=True)
        ]
        dynamic, on_host = self._shapes.inherited(name, inputs), _for_host_values(func, inputs)
        trained = [each.requires_grad for each in inputs[:1]]
        view = self._view_of(line, inputs[0], late[0]) if inputs else None
        needs_entries = name.strip("_") in _OF_ENTRIES and any(map(_is_sparse_fake, inputs))
        if mixes := trace.fake_model.in_bf16 and is_mixed(name, inputs) and not trace.context().autocast:
            args, kwargs = in_one_dtype(name, (args, kwargs))
        trace.observer.take()
        try:
            if needs_entries:
                raise DynamicOutputShapeException(func)  # A sparse fake has none.
            if func is add_hook and args[0].requires_grad:
                result = args[0]  # torch crashes on a second hook for a view that has been written to.
            else:
                result = flex_attention(trace, *args) if func is _FLEX_ATTENTION else func(*args, **kwargs)
        except Exception as error:
            trace.attributes.note_failure(inputs, error)
            if name == "view" and line.parent:
                line.parent.call.minds.add(GAPS)
            if trace.running_for_real:
                raise
            guards = len(trace.guards)
            hides = _is_custom(func) or name.startswith("sparse_")
            result, unknown = run_without_values(trace, on_host, layout, inputs, expressions, error, hides)
            # The guard on a packed sequence's sizes fixes these shapes.
            dynamic += () if name in _PACKED and all(unknown) else unknown
            if name in _PACKING and expressions[1]:
                result = (
                    result[0],
                    known_sizes(trace, Expression(func, layout, (dummy(inputs[0], 0), expressions[1]), 1)),
                )
            line.guessed = not (tensors_in(result) or trace.observer.observed.written)
            line.guards = trace.guards[guards:]
            if line.guessed or any(unknown):
                trace.scribe.specialise(line)
            # A shape that follows from constants alone, such as an index of windows, is static.
            for guard in [
                each for each in dynamic if each and (needs_entries or not each.expression.may_change)
            ]:
                trace.add_guard(guard)
                dynamic = tuple(each for each in dynamic if each is not guard)
        self._shapes.after(line, name, kwargs, dynamic)
        trace.observer.reprice(func, args, kwargs, result)
        observed = trace.observer.take()
        # What passes for a constant is computed anew on each side of a cut.
        observed.random |= _is_custom(func) and (all(late) or _may_draw(func, trace.scribe.script))
        if observed.reads_number and not trace.running_for_real:
            for each in (each for role in line.inputs for each in role.varies_with):
                each.specialised = True
        trace.writes.update(observed.written)
        self._state.after(line, name, inputs, result, observed.written)
        self._arrays.after(line, name, args, inputs, result, observed.written)
        switched = line.inputs[0].name if name == "requires_grad_" else None
        if switched and trained != [inputs[0].requires_grad]:
            trace.scribe.lessons.switched.add(switched)
            trace.tracked(inputs[0]).may_not_train |= any(each.guesses for each in trace.frames())
        if name in _CHANGES_AUTOGRAD and (not switched or switched in trace.scribe.lessons.switched):
            observed.written.add(storage_id(inputs[0]))
        if name in ("add_hook", "retain_grad"):
            observed.written.add(~storage_id(inputs[0]))
        results = tensors_in(result)
        if isinstance(result, FakeTensor) and any(isinstance(each, np.ndarray) for each in leaves(layout)):
            result.constant = None  # It would answer `item` with no guard, though the array may change.
        if name not in _SAME_IN_A_DUMMY:
            trace.attributes.note_call(name, inputs, results, bool(observed.written))
        # It has no other purpose than an effect, as an assertion or a logging operator has.
        acts = result is None and bool(inputs) and not observed.written
        acts = acts and (_is_custom(func) or name.startswith("_assert"))
        if not (results or observed.written or acts):
            if name not in _SAME_IN_A_DUMMY:
                trace.note_inspected(inputs)
                if name != "requires_grad":
                    trace.scribe.specialise(line)
            trace.scribe.answer(line, result)
            return result

        is_itself = any(result is each for each in inputs) and not observed.written
        if is_itself and trace.keeps_identity and id(result) in trace.fake_model.names:
            trace.scribe.answer(line, result)
            return result

        if is_itself and name in _CONVERSIONS and _is_users_constant(line):
            # As in `self.table = self.table.to(x.device)`, which must not seem to change the attribute.
            trace.scribe.answer(line, result)
            return result if line.inputs[0].outside is None else line.inputs[0].outside

        lifted = _without_extras(line.arguments, 2) if func is add_hook else line.arguments
        arguments = trace.argument(lifted, inputs, keeps_sizes=name == "new")  # It takes a tuple for values.
        effects = trace.effects(inputs, results, observed.written)
        trace.written_names += effects.state
        trace.written_state |= observed.written & trace.state_storages.keys()
        # Each rank has its own copy of a generator, so all that draw from one must be on one rank.
        generators = [
            trace.scribe.generator_name(each) for each in leaves(layout) if type(each) is torch.Generator
        ]
        effects = replace(
            effects,
            random=observed.random,
            unread=unread,
            mixes=mixes,
            # The code may make a call only to see whether it fails.
            kept=acts or target is not func,
            state=(*effects.state, *generators, *self._variables),
            saves_state=any(each.requires_grad for each in results)
            and not effects.state
            and any(storage_id(each) in trace.written_state for each in inputs),
        )
        is_handed_back = not effects.writes and any(result is each for each in inputs)
        if is_handed_back and (id(result) in trace.fake_model.names or not trace.keeps_identity):
            # Whether `x.to(...)` or a dropout returns x itself may differ at run time.
            result = results[0] = result.view_as(result) if result.layout == torch.strided else result
            trace.attributes.stands_for(result, inputs[0])
        for index, tensor in enumerate(results):
            if not any(tensor is each for each in inputs):
                trace.tracked(tensor).dynamic = dynamic if tensor.ndim else ()
            if name in _PACKING and index == 1 and expressions[1]:
                continue
            known = not (
                observed.random or effects.state or name == "add_hook" or _is_cast(name, inputs, tensor)
            )
            trace.set_expression(
                tensor, _expression(on_host, layout, late, index, effects.writes) if known else None
            )
        self._note_layer_drop(name, args, result)

        self._emit(line, target, name, arguments, result, results, effects, observed.cost)
        trace.frame.written |= observed.written
        sources = [role for place, role in enumerate(line.inputs) if place not in unread]
        is_pure = not (effects.random or effects.state or effects.hooks) and all(
            role.pure for role in sources
        )
        self._state.note_filling(inputs, effects.writes, is_pure)
        trace.scribe.keep_results(line, trace.scribe.answer(line, result, is_pure))
        if view and effects.writes in ((), (0,)) and "out" not in kwargs:
            self._note_views(line, view, inputs[0], results, is_handed_back)
        return result

    def _mind_autograd(self, line: Line, func: Any, name: str) -> None:
        trace = self.trace
        if func in (torch.Tensor.backward, torch.autograd.backward):
            raise Unsupported(
                f"The model calls backward itself ({line.site[1]}), but only the step may fill gradients. "
                "Add that term to the loss, or use torch.autograd.grad for the gradient of an input."
            )
        if isinstance(func, HigherOrderOperator) and func is not _FLEX_ATTENTION:
            trace.frame.give_up(f"it calls torch's {func.name()} ({trace.own_line()})")
        if name == "retain_grad":
            trace.frame.give_up(f"it retains a gradient ({line.site[1]})")

    def _emit(
        self,
        line: Line,
        target: Any,
        name: str,
        arguments: Any,
        result: Any,
        results: list[torch.Tensor],
        effects: Effects,
        cost: Cost,
    ) -> None:
        trace, (args, kwargs) = self.trace, arguments
        value: Any = (
            trace.spec(result) if isinstance(result, torch.Tensor) else tuple(map(trace.spec, results))
        )
        origin = Origin(trace.frame.origin.path, trace.frame.origin.module_class, line.site[1])
        details = NodeInfo(origin, value, effects, trace.context(), cost)
        if target is getattr(torch.Tensor, name, None) or target is getattr(TensorBase, name, None):
            node = trace.emit("call_method", name, args, kwargs, details)
        else:
            node = trace.emit("call_function", target, args, kwargs, details)
        if not isinstance(value, TensorSpec) and results and list(map(id, result)) != list(map(id, results)):
            node = trace.emit("call_function", tensors_in, (node,), {}, replace(details))
        trace.bind_results(node, results)

    def _view_of(self, line: Line, tensor: torch.Tensor, value: Expression | None) -> View | None:
        """Of a call's first argument, before the call."""
        if value is None or tensor.layout != torch.strided or tensor.is_complex():
            return None
        tracked, writes = self.trace.tracked(tensor), self.trace.age(tensor)[1]
        if not (tracked.view and tracked.view.is_current(writes)):
            tracked.view = View.whole(value, writes, line.inputs[0])
        return tracked.view

    def _note_views(
        self, line: Line, view: View, first: torch.Tensor, results: list[torch.Tensor], is_handed_back: bool
    ) -> None:
        trace, name = self.trace, line.site[2]
        for tensor, role in zip(results, line.results, strict=False):
            is_view = storage_id(tensor) == storage_id(first) and tensor.dtype == first.dtype
            if not (is_view and (value := trace.expression(tensor, late=True))):
                continue
            if tensor is first and name in _TURN_IN_PLACE:
                view.write(value.parts[0], trace.age(first)[1], role)
                trace.tracked(tensor).view = view.part(value, role)
            elif tensor is not first:
                trace.tracked(tensor).view = view.part(None if is_handed_back else value, role)
            elif name not in _MOVE_IN_PLACE:
                view.write(value, trace.age(first)[1], role)
                trace.tracked(tensor).view = view

    def _note_targets(self, line: Line, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> None:
        """The host counts them from the recorded values, so those must not vary."""
        trace = self.trace
        real = {
            id(fake): role.outside
            for fake, role in zip(inputs, line.inputs, strict=True)
            if role.outside is not None and not role.carry
        }
        args, kwargs = map_tensors(lambda each: real.get(id(each), each), (args, kwargs))
        if found := targets_of(
            line, args, kwargs, functools.partial(trace.expression, late=True), trace.guards, trace.evaluate
        ):
            trace.targets.append(found)
            trace.tables |= set(filter(kind_of, found.labels.state))
            for each in line.parent.outward() if line.parent else ():
                each.call.counts_targets = True
            line.specialised |= bool(real)
            for role in line.inputs[1:]:
                for each in role.varies_with:
                    each.specialised |= any(type(item) is Given for item in leaves(each.arguments))

    def _note_layer_drop(self, name: str, args: Any, result: Any) -> None:
        """`torch.rand([]) < 0` is layer drop that is switched off, and no branch on data."""
        if name == "rand":
            self._uniform[self.trace.tracked(result)] = self.trace.age(result)
        elif name in ("lt", "__lt__") and self._uniform.get(self.trace.tracked(args[0])) == self.trace.age(
            args[0]
        ):
            never = isinstance(args[-1], int | float) and args[-1] <= 0
            self.trace.set_expression(result, dummy(result, False) if never else None)


def _no_hook(gradient: torch.Tensor) -> None:
    """Each rehearsal makes the real one, around its own values."""


def _is_users_constant(line: Line) -> bool:
    """Of the call's first argument."""
    role = line.inputs[0]
    return bool(line.parent and line.parent.call.names) and role.pure and not (role.given or line.varies)


def _without_extras(layout: Any, count: int) -> Any:
    args, kwargs = layout.items
    return replace(layout, items=(replace(args, items=args.items[:count]), kwargs))


def _is_cast(name: str, inputs: list[torch.Tensor], result: torch.Tensor) -> bool:
    """Whether a GPU's autocast has chosen the result's dtype. The host would compute in another."""
    if result.is_cpu or not (result.is_floating_point() and torch.is_autocast_enabled("cuda")):
        return False
    dtypes = [each.dtype for each in inputs if each.is_floating_point()]
    is_asked_for = name in _CONVERSIONS or name.startswith("new_")
    return bool(dtypes) and not is_asked_for and result.dtype != functools.reduce(torch.promote_types, dtypes)


def _is_custom(func: Any) -> bool:
    return isinstance(func, OpOverload | OpOverloadPacket) and not str(func).startswith("aten.")


def _may_draw(custom: Any, script: Script) -> bool:
    """No tag says so of an operator whose kernel is the user's Python."""
    names = Reach.of_backward(list(map(BackwardCode, python_behind(custom)[0])), script).names
    return any(has_tag(each, torch.Tag.nondeterministic_seeded) for each in names)


def _for_host_values(func: Any, inputs: list[torch.Tensor]) -> Any:
    """What an expression calls in place of `func`, since its values are all on the host."""
    if func is torch.Tensor.cuda:
        return lambda tensor, *args, **kwargs: tensor
    if not _is_custom(func) or all(each.is_cpu for each in inputs):
        return func
    devices = [each.device for each in inputs]

    def on_devices(*args: Any, **kwargs: Any) -> Any:
        """A custom operator may have no kernel for a CPU."""
        tensors, layout = flatten((args, kwargs))
        moved = [each.to(device) for each, device in zip(tensors, devices, strict=True)]
        args, kwargs = unflatten(layout, moved)
        return func(*args, **kwargs)

    return on_devices


def _unread(func: Any, name: str, count: int) -> tuple[int, ...]:
    if _is_custom(func):
        return ()  # A custom operator's name says nothing.
    if count and (name.endswith(("_like", "from_mask_left_aligned")) or name.startswith("new_")):
        return (0,)
    return (1,) if name in _TAKES_SHAPE_FROM_SECOND and count == 2 else ()


def _expression(
    func: Any, layout: Any, parts: list[Expression | None], index: int, writes: tuple[int, ...]
) -> Expression | None:
    known = tuple(filter(None, parts))
    if len(known) < len(parts):
        return None
    return Expression(func, layout, known, index, writes, any(part.uses_batch for part in known))


def _is_sparse_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.layout != torch.strided
