"""Turns the calls of partitioned experts into dispatch, local experts and combine."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import fx, nn

from stagecut.compiler.collectives.experts import combine, dispatch, end_of_expert_calls, local_experts
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.dataflow import is_weight, read_inputs
from stagecut.compiler.graph.nodes import (
    Effects,
    NodeInfo,
    Override,
    TensorSpec,
    info,
    is_under,
    move_path,
    set_info,
    specs,
)
from stagecut.compiler.graph.primitives import rebuild, tensor_inputs
from stagecut.compiler.graph.scopes import add_node, body_of
from stagecut.compiler.ir.overrides import Overrides
from stagecut.compiler.model.axes import Axis
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.private.modules import has_hooks


def _exchanging(module: nn.Module, forward: Callable[..., Any], environment: Any) -> Callable[..., Any]:
    experts = environment.ranks.experts
    return forward if experts is None else experts.forward_of(module, forward)  # type: ignore[no-any-return]


def _serving(module: nn.Module, call: Callable[..., Any], environment: Any) -> Callable[..., Any]:
    return functools.partial(local_experts, module)


def add_overrides(overrides: Overrides, layers: Collection[ExpertLayer], author: str) -> None:
    """For the calls that Python makes. Any layer may have such a call, on a batch that lowers otherwise."""
    looped = {path for layer in layers if layer.kind == "looped" for path in (layer.caller, *layer.members)}
    paths = [path for layer in layers for path in (layer.caller, layer.chooser, *layer.members)]
    for path in dict.fromkeys(each for each in paths if each is not None):
        overrides.add(
            path, Override("expert exchange", author, _exchanging, holds_in_graph=path not in looped)
        )


class ExchangeInsertion:
    """Each call around the experts then runs as its graph. One that must run as Python is left as it is."""

    def __init__(
        self,
        layers: Collection[ExpertLayer],
        axis: Axis,
        modules: Mapping[str, nn.Module],
        overrides: Overrides,
        author: str,
    ) -> None:
        self._axis, self._modules, self._author = axis, modules, author
        #: The modules whose forward an override needs.
        self._overridden = {path for path in overrides if overrides.needing_forward(path)}
        self._layers = {layer.caller: layer for layer in layers}
        self._choosers = {layer.chooser for layer in layers} - {None}
        self._bodies: dict[Hashable, tuple[fx.Graph, str, bool]] = {}

    def run(self, graph: fx.Graph) -> bool:
        """Returns whether the graph has changed."""
        changes = [self._node(node) for node in list(graph.nodes) if _holds_experts(node)]
        return any(changes)

    def _node(self, node: fx.Node) -> bool:
        details = info(node)
        call = details.call
        assert call is not None
        if call.path in self._choosers:
            return False
        is_overridden = bool(details.overrides) or call.path in self._overridden
        if node.op == "call_module" and (layer := self._layers.get(call.path)):
            has_objects = any(each.target is rebuild for each in node.all_input_nodes)
            needs_python = is_overridden or layer.chooser or has_hooks(self._modules[call.path])
            if is_changed := not (needs_python or call.flat or has_objects):
                make_exchange(node, self._axis, self._author)
            return is_changed
        if call.opaque or (not call.as_graph and (is_overridden or details.leaf or details.effects.state)):
            return self._end_calls(node)
        key = (
            call.body,
            frozenset(path[len(call.path) :] for path in self._overridden if is_under(path, call.path)),
        )
        if key not in self._bodies:
            body = body_of(call)
            self._bodies[key] = body, call.path, self.run(body)
        body, path, is_changed = self._bodies[key]
        if is_changed:
            details.call = replace(call, body=body, body_path=path, as_graph=True)
            details.effects = replace(details.effects, axes=tuple({*details.effects.axes, self._axis.name}))
        return is_changed

    def _end_calls(self, node: fx.Node) -> bool:
        details = info(node)
        if not self._depends_on_values(node, details.origin.path, details.origin.path):
            return False
        effects = Effects(axes=(self._axis.name,), kept=True)
        end = NodeInfo(
            details.origin, (), effects, details.context, scopes=details.scopes, piece=details.piece
        )
        with node.graph.inserting_after(node):
            add_node(node.graph, "call_function", end_of_expert_calls, (self._axis,), {}, end)
        return True

    def _depends_on_values(self, node: fx.Node, old: str, new: str) -> bool:
        call = info(node).call
        if call is None or not call.experts:
            return False
        path = move_path(call.path, old, new)
        if path in self._layers or path in self._choosers:
            return False
        return bool(call.opaque) or any(
            self._depends_on_values(each, call.body_path, path) for each in call.body.nodes
        )


def _holds_experts(node: fx.Node) -> bool:
    call = info(node).call
    return call is not None and bool(call.experts)


def make_exchange(node: fx.Node, axis: Axis, author: str) -> None:
    """Gives a call of an experts' module the three nodes as its body. It keeps its arguments and result."""
    details, body = info(node), fx.Graph()
    call, origin, result = details.call, details.origin, details.value
    assert call is not None
    assert isinstance(result, TensorSpec)

    def add(op: str, target: Any, args: Any, kwargs: Any, value: TensorSpec, **known: Any) -> fx.Node:
        return add_node(
            body, op, target, args, kwargs, NodeInfo(origin, value, context=details.context, **known)
        )

    args, kwargs = fx.map_arg(
        (node.args, node.kwargs), lambda each: add("placeholder", "input", (), {}, specs(each)[0])
    )
    moving = Effects(axes=(axis.name,))
    rows = add(
        "call_function",
        dispatch,
        (axis, *args),
        kwargs,
        _rows(specs(tensor_inputs(node)[0])[0]),
        effects=moving,
    )
    results = add(
        "call_module",
        node.target,
        (rows,),
        {},
        _rows(result),
        effects=replace(details.effects, writes=(), aliases=(), unread=(), hooks=()),
        cost=details.cost,
        call=replace(call, returned=0, experts=()),
        overrides=(Override("local experts", author, _serving, replaces=True),),
    )
    combined = add("call_function", combine, (axis, results), {}, result, effects=moving)
    set_info(body.output((combined,)), NodeInfo(origin))
    details.call = replace(call, body=body, body_path=call.path, opaque=None, as_graph=True)
    details.effects = replace(details.effects, axes=(axis.name,))


def undo_exchange(node: fx.Node) -> tuple[Axis, str] | None:
    """Undoes `make_exchange`, if that changed the node, and returns the arguments that it had."""
    details = info(node)
    call = details.call
    if call is None or not (found := call.body.find_nodes(op="call_function", target=combine)):
        return None
    axis, local = found[0].args
    own = info(local).call
    assert own is not None
    details.call = replace(call, body=own.body, body_path=own.body_path, opaque=own.opaque, as_graph=False)
    return axis, info(local).overrides[0].author


def _rows(spec: TensorSpec) -> TensorSpec:
    """As many as the routing sends to this rank."""
    return replace(spec, dynamic=True, memory_order=None)


def refuse_outside_reads(graph: fx.Graph, layers: Collection[ExpertLayer]) -> None:
    """Other code would see only this rank's part of a stacked weight."""
    stacks = {name: layer.path for layer in layers if not layer.members for name in layer.parameters}
    for node, name in _weight_reads(graph, "", "", set(stacks.values())):
        if name in stacks:
            raise StagecutError(
                f"{name} is read outside {stacks[name]} ({info(node).origin.source}), where a "
                "rank would see only its own experts. Remove that use, or ExpertPartition. For a "
                "penalty on the weights' size, use the optimizer's weight_decay."
            )


def _weight_reads(graph: fx.Graph, old: str, new: str, skipped: set[str]) -> Iterator[tuple[fx.Node, str]]:
    for node in graph.nodes:
        call = info(node).call
        if call and (path := move_path(call.path, old, new)) not in skipped:
            yield from _weight_reads(call.body, call.body_path, path, skipped)
        for weight in filter(is_weight, read_inputs(node) if node.op != "output" else ()):
            yield node, move_path(str(weight.target), old, new)


def with_alternatives(
    found: Mapping[str, ExpertLayer], skeleton: Skeleton, blocks: Collection[str]
) -> dict[str, ExpertLayer]:
    """Finds each part of a block that has several fused layers of one class. The example may skip some."""
    kinds = {path: entry.kind for path, entry in skeleton.entries.items()}
    classes = {kinds[layer.path] for layer in found.values() if layer.kind == "fused"}
    by_part, layers = defaultdict(list), dict(found)
    for layer in itertools.chain.from_iterable(skeleton.expert_candidates.values()):
        kind, names = kinds[layer.path], layer.path.split(".")
        depth = next((at for at in range(len(names)) if ".".join(names[:at]) in blocks), None)
        if layer.kind == "fused" and kind in classes and depth is not None:
            by_part[".".join(names[: depth + 1]), kind].append(layer)
    for (part, _), alike in by_part.items():
        if len(alike) > 1 and any(layer.path in found for layer in alike):
            layers.update({layer.path: replace(layer, chooser=part) for layer in alike})
    return layers
