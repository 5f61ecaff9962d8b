"""Fills in what the IR knows about nodes that a pass added or changed, by tracing each of them."""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stagecut.compiler.collectives.experts import end_of_expert_calls
from stagecut.compiler.collectives.functions import at_indices, per_rank_axes
from stagecut.compiler.collectives.moves import collective_of, is_collective
from stagecut.compiler.collectives.traffic import messages_of
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.dataflow import summarise
from stagecut.compiler.graph.hook_calls import HookCall
from stagecut.compiler.graph.nodes import (
    Context,
    Cost,
    Effects,
    NodeInfo,
    Origin,
    TensorSpec,
    has_info,
    info,
    set_info,
    specs,
)
from stagecut.compiler.graph.primitives import (
    RuntimeDevice,
    expect,
    keep,
    rebuild,
    set_buffer,
    stamp,
    tensor_inputs,
    unused_inputs,
)
from stagecut.compiler.graph.scopes import body_of
from stagecut.compiler.ir.effects import effect
from stagecut.compiler.ir.experts import make_exchange, undo_exchange
from stagecut.compiler.ir.layouts import Layouts
from stagecut.compiler.ir.saved import count_saved_once, find_saves
from stagecut.compiler.ir.signatures import circumstances, signature
from stagecut.compiler.ir.well_formed import BrokenNode
from stagecut.compiler.lowering.fake_model import FakeModel
from stagecut.compiler.lowering.lower import Session, Setting
from stagecut.compiler.model.axes import Axis
from stagecut.compiler.private.modules import base_call
from stagecut.compiler.structure import tensors_in, unflatten

_UNTRACED = (rebuild, unused_inputs, keep, expect, set_buffer, end_of_expert_calls)
_MAX_TRACED = 20_000


def fake_value(fake_model: FakeModel, value: TensorSpec | tuple[TensorSpec, ...]) -> Any:
    if isinstance(value, tuple):
        return tuple(fake_value(fake_model, spec) for spec in value)
    stored = fake_model.fake(value.stored_shape, value.dtype, on_host=value.on_host)
    return value.from_memory_order(stored).detach().requires_grad_(value.requires_grad)


def _dynamic_specs(stamped: Any) -> int:
    found: list[Any] = []
    fx.node.map_aggregate(stamped, found.append)
    return sum(isinstance(each, TensorSpec) and each.dynamic for each in found)


def _shapes_alone(stamped: Any) -> Any:
    return fx.node.map_aggregate(
        stamped, lambda each: (each.shape, each.dynamic) if isinstance(each, TensorSpec) else each
    )


def _with_known_sizes(node: fx.Node, known: tuple[TensorSpec, ...]) -> Any:
    """Traced by itself, a mask has no values. The sizes that lowering saw hold while no input's changes."""
    details, is_guessed = info(node), any(spec.dynamic for spec in specs(node))
    if not is_guessed or _shapes_alone(details.stamp) != _shapes_alone(stamp(node)):
        return details.value
    if len(known) != len(specs(node)):
        return details.value
    pairs = zip(specs(node), known, strict=True)
    sized = tuple(replace(new, shape=old.shape, dynamic=old.dynamic) for new, old in pairs)
    return sized if isinstance(details.value, tuple) else sized[0]


class Inference:
    def __init__(self, setting: Setting, context: Context, layouts: Layouts) -> None:
        self._setting, self._context, self._layouts = setting, context, layouts
        #: The pass that is running, which new nodes name as their source.
        self.author = "a pass"
        #: The axes that passes' nodes have named, each with the first such node's name.
        self.axes_used: dict[Axis, str] = {}
        #: Results that are not single tensors, which only a pass's own nodes can take apart.
        self._structures: dict[fx.Node, Any] = {}

    @functools.cached_property
    def _session(self) -> Session:
        return Session(self._setting, [])

    def refresh(self, graph: fx.Graph, until: fx.Node | None = None) -> None:
        seen: set[int] = set()
        saved: set[fx.Node] = set()
        for node in graph.nodes:
            if not has_info(node):
                if missing := [each for each in node.all_input_nodes if not has_info(each)]:
                    raise BrokenNode(node, f"uses {missing[0].name}, which is not defined before it.")
                set_info(node, self._inherited(node))
            elif id(info(node)) in seen:  # `node_copy` and `meta.copy()` share it between two nodes.
                set_info(node, replace(info(node)))
            seen.add(id(info(node)))
            if self._reads_new_slices(node) or info(node).stamp != stamp(node):
                is_untraced = node.target in _UNTRACED or isinstance(node.target, HookCall)
                if node.op not in ("placeholder", "output") and not is_untraced:
                    self._update(node)
                info(node).stamp = stamp(node)
            count_saved_once(node, saved)
            if node is until:
                return

    def _reads_new_slices(self, node: fx.Node) -> bool:
        """A module's own forward may take a weight's shape for granted, so its graph runs in its place."""
        if not self._layouts.is_outdated(node):
            return False
        details = info(node)
        if call := details.call:
            if call.opaque or not (call.flat or isinstance(details.value, TensorSpec)):
                name = next(each for each in call.parameters if each in self._layouts.graph_shapes)
                reason = call.opaque or "it is not a recorded call"
                raise BrokenNode(node, f"reads {name}, which is sharded, but has no graph: {reason}.")
            details.call = replace(call, as_graph=True)
        return True

    def why_opaque(self, node: fx.Node) -> str | None:
        """Traces a call with no values known, so that any branch on them shows."""
        traced, *_ = self._traced(node)
        return traced.call.opaque if traced and traced.call else None

    def value_at(self, node: fx.Node, indices: Mapping[str, int], inputs: Mapping[fx.Node, Any]) -> Any:
        """Its value at those indices of the mesh, where some inputs have other values. None if it fails."""
        trace = self._session.trace
        try:
            _, result, _ = self._traced(node, indices, inputs)
        except BrokenNode:
            return None
        values = tuple(map(trace.spec, tensors_in(result)))
        return values[0] if isinstance(info(node).value, TensorSpec) else values

    def _inherited(self, node: fx.Node) -> NodeInfo:
        """A new node belongs to the calls that both of its neighbours came from."""
        following = node.next
        while following.op != "root" and not has_info(following):
            following = following.next
        after = info(following if following.op != "root" else node.prev)
        before = info(node.prev) if node.prev.op != "root" else after
        scopes = tuple(scope for scope in before.scopes if scope in after.scopes)
        holder = scopes[-1].info if scopes else before
        context = before.context
        if context != after.context:
            context = holder.context if scopes else self._context
        origin = Origin(holder.origin.path, holder.origin.module_class, f"pass {self.author}")
        return NodeInfo(origin, context=context, scopes=scopes, piece=before.piece)

    def _update(self, node: fx.Node) -> None:
        details, cost = info(node), info(node).cost
        details.saves = None
        for axis in per_rank_axes((node.args, node.kwargs)):
            self.axes_used.setdefault(axis, node.name)
        if details.stamp and details.stamp[:2] != (node.op, node.target):
            if details.call and details.call.flat:
                details.call = replace(details.call, as_graph=False, side_outputs=(), optional=False)
            else:
                details.call = None
            details.overrides = tuple(each for each in details.overrides if not each.replaces)
            details.weight = False
        if exchange := undo_exchange(node):
            self._update(node)
            return make_exchange(node, *exchange)
        call = details.call
        if node.target is effect:
            details.value, details.effects, details.call = (), Effects(kept=True), None
        elif is_collective(node):
            self._update_collective(node)
        elif call and (
            details.is_replaced or call.optional or (call.opaque and (call.side_outputs or call.as_graph))
        ):
            self._pass_gradient_on(node)
        elif call and (call.as_graph or call.side_outputs):
            self._update_body(node)
        else:
            self._update_as_before(node)
        if details.cost_given:
            details.cost = cost

    def _update_collective(self, node: fx.Node) -> None:
        details = info(node)
        try:
            collective, given = collective_of(node, {}), info(node.all_input_nodes[0]).value
            if not isinstance(given, TensorSpec) or given.on_host:
                raise StagecutError("its input must be one tensor, on the model's device.")
            move = collective.moves(given.shape, 0)[0]
        except StagecutError as error:
            raise BrokenNode(node, f"cannot run: {error}") from error
        self.axes_used.setdefault(collective.axis, node.name)
        is_view = not any(move)
        details.value = replace(
            given,
            shape=move.shape(given.shape, 0),
            requires_grad=given.requires_grad and details.context.grad,
            memory_order=given.memory_order if is_view else None,
        )
        axes = tuple({each.axis.name for each in messages_of(node)})
        details.effects, details.cost, details.call = Effects(aliases=(0,) * is_view, axes=axes), Cost(), None

    def _pass_gradient_on(self, node: fx.Node) -> None:
        """For a call that cannot be traced by itself. Its shapes are checked when it runs."""
        details = info(node)
        read = [each for place, each in enumerate(tensor_inputs(node)) if place not in details.effects.unread]
        if details.context.grad and any(spec.requires_grad for each in read for spec in specs(each)):
            trained = tuple(replace(each, requires_grad=each.dtype.is_floating_point) for each in specs(node))
            details.value = trained if isinstance(details.value, tuple) else trained[0]

    def _update_body(self, node: fx.Node) -> None:
        details = info(node)
        assert details.call is not None
        body, inputs = body_of(details.call), tensor_inputs(node)
        placeholders = body.find_nodes(op="placeholder")
        if len(inputs) != len(placeholders):
            raise BrokenNode(node, f"takes {len(placeholders)} tensors, but is given {len(inputs)}.")
        for placeholder, source in zip(placeholders, inputs, strict=True):
            info(placeholder).value = info(source).value
        self.refresh(body)
        results = tuple(specs(each)[0] for each in body.output_node().args[0])  # type: ignore[arg-type, union-attr]
        details.value = results if details.call.flat else results[0]
        effects, details.cost, _ = summarise(body)
        details.effects = replace(details.effects, axes=effects.axes)
        details.call = replace(details.call, body=body, body_path=details.call.path)

    def _update_as_before(self, node: fx.Node) -> None:
        """The passes run again for the real job and for each variant, mostly on the same shapes."""
        details, known, key = info(node), self._setting.traced, signature(node)
        if key and (key := (circumstances(self._setting), key)) in known:
            details.value, details.effects, details.cost, details.saves = known[key]
            self._structures.pop(node, None)
        elif self._update_by_tracing(node) and key:
            if len(known) >= _MAX_TRACED:
                known.clear()
            known[key] = details.value, details.effects, details.cost, details.saves

    def _update_by_tracing(self, node: fx.Node) -> bool:
        """Says whether the node's `signature` alone has decided the outcome."""
        details, trace, fake_model = info(node), self._session.trace, self._session.fake_model
        traced, result, given = self._traced(node)
        # A call that had a fixed shape, with these inputs of unknown size, still has.
        absorbed = details.call is not None and not any(spec.dynamic for spec in specs(node))
        known = _dynamic_specs(details.stamp) if absorbed else 0
        flat = details.call is not None and details.call.flat
        tensors, before = tensors_in(result), specs(node)
        self._structures.pop(node, None)
        if isinstance(result, torch.Tensor) and not flat:
            details.value = trace.spec(result)
        else:
            details.value = tuple(map(trace.spec, tensors))
            if not flat:
                self._structures[node] = result
        is_plain = isinstance(details.value, TensorSpec) and not details.value.dynamic
        details.value = _with_known_sizes(node, before)
        inputs = tensor_inputs(node)
        if node.op == "get_attr":
            node.target = fake_model.names.get(id(result), node.target)
            details.weight = node.target in fake_model.skeleton.parameters
            if node.target in self._layouts.graph_shapes:
                details.value = trace.spec(self._fake(node))
        elif node.target is operator.getitem and not isinstance(info(inputs[0]).value, TensorSpec):
            details.effects = Effects(aliases=(0,) if info(inputs[0]).effects.aliases else ())
        elif traced is not None and traced.call is not None:
            details.effects, details.cost = traced.effects, traced.cost
            if len(given) == len(inputs):
                details.saves = find_saves(given, result, traced.cost.saved_bytes, trace.observer.is_saved)
            if any(len(specs(each)) != 1 for each in inputs):
                # The trace counted tensors and the IR counts nodes, so any input may be the one meant.
                every = tuple(range(len(inputs)))
                writes, aliases = (
                    every if each else () for each in (traced.effects.writes, traced.effects.aliases)
                )
                details.effects = replace(traced.effects, writes=writes, aliases=aliases, unread=())
            if node.op == "call_module":
                details.origin = replace(traced.origin, source=details.origin.source)
            elif traced.call.parameters and details.call is None:
                name = traced.call.parameters[0]
                raise BrokenNode(
                    node, f"reads {name} by the side. Pass it in, from graph.get_attr({name!r})."
                )
            if node.op == "call_module" or details.call:
                details.call = replace(traced.call, flat=flat, line=details.call and details.call.line)
        if sum(spec.dynamic for each in inputs for spec in specs(each)) > known:
            shaped = tuple(replace(each, dynamic=bool(each.shape)) for each in specs(node))
            details.value = shaped if isinstance(details.value, tuple) else shaped[0]
        return is_plain and traced is not None and not (details.effects.state or details.effects.reads)

    def _traced(self, node: fx.Node, *elsewhere: Any) -> tuple[NodeInfo | None, Any, list[torch.Tensor]]:
        try:
            with self._session.entered():
                return self._trace(node, *elsewhere)
        except Exception as error:
            raise BrokenNode(node, f"cannot run: {type(error).__name__}: {error}") from error

    def _trace(self, node: fx.Node, *elsewhere: Any) -> tuple[NodeInfo | None, Any, list[torch.Tensor]]:
        session, context = self._session, info(node).context
        fake_model, trace = session.fake_model, session.trace
        if node.op == "get_attr":
            return None, operator.attrgetter(str(node.target))(fake_model.modules[""]), []
        casting = torch.autocast(
            fake_model.device.type, context.autocast, enabled=context.autocast is not None
        )
        args, kwargs = self.fake_arguments(node, *elsewhere)
        with torch.set_grad_enabled(context.grad), casting:
            trace.restart()
            for tensor in tensors_in((args, kwargs)):
                trace.add_placeholder(tensor)
            with session.recording():
                if node.op == "call_module":
                    result = base_call(fake_model.modules[str(node.target)])(*args, **kwargs)
                else:
                    is_method = node.op == "call_method"
                    function: Any = getattr(type(args[0]), str(node.target)) if is_method else node.target
                    with trace.paused():
                        finish = session.calls.begin_function(function, args, kwargs)
                    result = function(*args, **kwargs)
                    with trace.paused():
                        finish(result)
        calls = [info(each) for each in trace.frame.graph.nodes if info(each).call]
        return (calls[-1] if calls else None), result, tensors_in((args, kwargs))

    def fake_arguments(
        self,
        node: fx.Node,
        indices: Mapping[str, int] | None = None,
        inputs: Mapping[fx.Node, Any] | None = None,
    ) -> Any:
        made = {each: self._fresh(value) for each, value in (inputs or {}).items()}

        def fake(argument: Any) -> Any:
            if not isinstance(argument, fx.Node):
                return (
                    self._setting.device if isinstance(argument, RuntimeDevice) else unflatten(argument, ())
                )
            if argument.target is rebuild:
                return rebuild(*map(fake, argument.args))
            if argument not in made:
                made[argument] = self._fake(argument)
            return made[argument]

        def plain(value: Any) -> Any:
            # fx's own lists and dicts refuse the edits that a callee may make.
            if isinstance(value, dict):
                return {key: plain(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return (list if isinstance(value, list) else tuple)(map(plain, value))
            return fx.node.map_aggregate(value, fake)

        return plain(at_indices((node.args, node.kwargs), indices or {}))

    def _fake(self, node: fx.Node) -> Any:
        fake_model, value = self._session.fake_model, info(node).value
        if node in self._structures:
            return self._structures[node]
        if node.op == "get_attr" and node.target in fake_model.state:
            whole, shape = (
                fake_model.state[str(node.target)],
                self._layouts.graph_shapes.get(str(node.target)),
            )
            if shape is None:
                return whole
            # The cost of an operation tells a weight by its storage.
            rows = whole.detach().view(-1)[: math.prod(shape)]
            return rows.view(shape).detach().requires_grad_(whole.requires_grad)
        return self._fresh(value)

    def _fresh(self, value: Any) -> Any:
        if not isinstance(value, TensorSpec):
            return tuple(map(self._fresh, value or ()))
        with self._session.fake_model.fake_mode:
            return self._session.trace.fresh(value, value.requires_grad)
