"""Lets a pass edit what a call does as one flat graph, and give the result to all calls that are alike."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from stagecut.compiler.graph.dataflow import Flow, needed_nodes, summarise, used_items
from stagecut.compiler.graph.nodes import (
    Call,
    Effects,
    NodeInfo,
    Origin,
    has_info,
    info,
    moved_info,
    set_info,
    specs,
)
from stagecut.compiler.graph.primitives import rebuild, stamp, unused_inputs
from stagecut.compiler.graph.scopes import body_of, open_call
from stagecut.compiler.ir.normal_form import normalise
from stagecut.compiler.ir.shape_inference import Inference

_FINISHED = "stagecut call"


def _used(node: fx.Node) -> set[int]:
    return used_items(node, {user for user in node.users if user.users})


def likeness(node: fx.Node) -> Hashable:
    call = info(node).call
    return call and id(call.body), frozenset(_used(node)), info(node).context


def flattened(node: fx.Node, stays_closed: Callable[[fx.Node], Any], inference: Inference) -> fx.Graph:
    call = info(node).call
    assert call is not None
    graph = body_of(call)
    pending = list(graph.nodes)
    while pending:
        inner = pending.pop()
        if info(inner).call and not stays_closed(inner):
            pending += open_call(inner)
    output, used = graph.output_node(), _used(node)
    results: Any = output.args[0]
    output.args = (tuple(each if at in used else None for at, each in enumerate(results)),)
    info(output).origin, info(output).context = info(node).origin, info(node).context
    normalise(graph)
    inference.refresh(graph)
    needed = needed_nodes(graph, [output], Flow(graph).rematerialised)
    for inner in reversed(graph.nodes):
        info(inner).scopes = ()
        if inner.op != "placeholder" and (inner not in needed or inner.target is unused_inputs):
            graph.erase_node(inner)
    return graph


def replace_inside(node: fx.Node, graph: fx.Graph, inputs: Sequence[fx.Node], inference: Inference) -> None:
    if not all(map(has_info, inputs)):
        inference.refresh(node.graph, until=node.prev)
    output, details = graph.output_node(), info(node)
    if _FINISHED not in output.meta:
        output.meta[_FINISHED] = _finish(graph, inputs, inference)
    shared, read, returned = output.meta[_FINISHED]
    own, old = moved_info(shared, shared.origin.path, details.origin.path), details.call
    assert own.call is not None
    assert old is not None
    details.call = replace(
        old,
        body=graph,
        body_path=shared.origin.path,
        returned=len(returned),
        side_outputs=(),
        as_graph=True,
        parameters=tuple(dict.fromkeys(old.parameters + own.call.parameters)),
    )
    details.effects = replace(
        own.effects, state=tuple(dict.fromkeys(own.effects.state + details.effects.state))
    )
    details.cost = details.cost if details.cost_given else own.cost
    values: Any = own.value
    details.value = values if old.flat else values[0]
    objects = [each for each in node.all_input_nodes if each.target is rebuild]
    node.args, node.kwargs = tuple(inputs[at] for at in read), {}
    details.stamp, details.saves = stamp(node), None
    for each in objects:
        if not each.users:
            node.graph.erase_node(each)
    for item in list(node.users) if old.flat else ():
        if item.target is operator.getitem and item.args[1] in returned:
            item.update_arg(1, at := returned.index(item.args[1]))
            info(item).value, info(item).stamp = specs(node)[at], stamp(item)
            info(item).effects = Effects(aliases=(0,) if details.effects.aliases else ())
        else:
            node.graph.erase_node(item)


def _finish(
    graph: fx.Graph, inputs: Sequence[fx.Node], inference: Inference
) -> tuple[NodeInfo, list[int], list[int]]:
    """What a call with this body is, and the places of the inputs and results that the body keeps."""
    output, read = graph.output_node(), []
    for at, (placeholder, source) in enumerate(zip(graph.find_nodes(op="placeholder"), inputs, strict=True)):
        info(placeholder).value = info(source).value
        read += [at] if placeholder.users else []
        if not placeholder.users:
            graph.erase_node(placeholder)
    results: Any = output.args[0]
    returned = [at for at, each in enumerate(results) if each is not None]
    output.args = (tuple(results[at] for at in returned),)
    # A new node runs as the node does that it was put before.
    for node in reversed(graph.nodes):
        if not has_info(node):
            after = info(node.next)
            origin = Origin(after.origin.path, after.origin.module_class, f"pass {inference.author}")
            set_info(node, NodeInfo(origin, context=after.context))
    inference.refresh(graph)
    effects, cost, parameters = summarise(graph)
    origin = info(output).origin
    call = Call(origin.path, graph, origin.path, len(returned), parameters=parameters)
    value = tuple(specs(results[at])[0] for at in returned)
    return NodeInfo(origin, value, effects, cost=cost, call=call), read, returned
