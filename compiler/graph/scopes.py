"""Opens a call into the graph around it, and folds it back."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.dataflow import summarise
from stagecut.compiler.graph.nodes import (
    Call,
    Effects,
    NodeInfo,
    Scope,
    TensorSpec,
    info,
    move_path,
    moved_info,
    set_info,
    specs,
)
from stagecut.compiler.graph.primitives import comparable, rebuild, stamp, tensor_inputs, unused_inputs


@dataclass(frozen=True)
class _Input:
    position: int


@dataclass(frozen=True)
class _Rebuilt:
    args: Any
    details: NodeInfo


def add_node(graph: fx.Graph, op: str, target: Any, args: Any, kwargs: Any, details: NodeInfo) -> fx.Node:
    name = (target or "model") if isinstance(target, str) else getattr(target, "__name__", "call")
    if op == "call_module" and name[-1].isdigit():
        name += "_call"  # fx counts up a final number, which would name block 1 as block 4.
    node = set_info(graph.create_node(op, target, name=name), details)
    # Set afterwards, they skip a scan for symbolic sizes that takes longer than making the node.
    node.args, node.kwargs = args, kwargs
    details.stamp = stamp(node)
    return node


def copy_nodes(
    nodes: Iterable[fx.Node], graph: fx.Graph, copies: dict[fx.Node, fx.Node], old: str = "", new: str = ""
) -> list[fx.Node]:
    """Copies nodes that are not yet in `copies` to the graph's insertion point, moving paths."""
    added = []
    for node in nodes:
        if node not in copies:
            target = (
                move_path(str(node.target), old, new)
                if node.op in ("call_module", "get_attr")
                else node.target
            )
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = add_node(graph, node.op, target, args, kwargs, moved_info(info(node), old, new))
            added.append(copies[node])
    return added


def body_of(call: Call) -> fx.Graph:
    """A copy of the call's body with its own paths."""
    graph = fx.Graph()
    copy_nodes(call.body.nodes, graph, {}, call.body_path, call.path)
    return graph


def _parts(body: fx.Graph) -> tuple[list[fx.Node], list[fx.Node], tuple[fx.Node, ...]]:
    *nodes, output = body.nodes
    placeholders = [node for node in nodes if node.op == "placeholder"]
    return placeholders, nodes[len(placeholders) :], output.args[0]


def _ignored(placeholders: list[fx.Node]) -> list[fx.Node]:
    return [node for node in placeholders if all(user.op == "output" for user in node.users)]


def open_call(node: fx.Node) -> list[fx.Node]:
    """Replaces the node by its body, and returns the new nodes."""
    graph, details = node.graph, info(node)
    call = details.call
    assert call is not None
    placeholders, inner, results = _parts(call.body)
    copies = dict(zip(placeholders, tensor_inputs(node), strict=True))
    positions = iter(range(len(placeholders)))

    def slot(argument: fx.Node) -> Any:
        if argument.target is rebuild:
            return _Rebuilt(fx.map_arg(argument.args, slot), info(argument))
        return _Input(next(positions))

    scope = Scope(node.op, node.target, fx.map_arg((node.args, node.kwargs), slot), details)
    with graph.inserting_before(node):
        added = []
        if ignored := tuple(copies[each] for each in _ignored(placeholders)):
            marker = NodeInfo(details.origin, context=details.context)
            added.append(add_node(graph, "call_function", unused_inputs, ignored, {}, marker))
        added += copy_nodes(inner, graph, copies, call.body_path, call.path)
    for each in added:
        inside = info(each)
        inside.scopes, inside.piece, inside.pin = (*details.scopes, scope), details.piece, details.pin
        if details.context.recompute:
            inside.context = replace(inside.context, recompute=True)
    for item in list(node.users) if call.flat else [node]:
        value = copies[results[item.args[1] if call.flat else 0]]  # type: ignore[index]
        info(value).stays = info(value).stays or info(item).stays
        item.replace_all_uses_with(value)
        if call.flat:
            graph.erase_node(item)
    objects = [each for each in node.all_input_nodes if each.target is rebuild]
    graph.erase_node(node)
    for each in objects:
        if not each.users:
            graph.erase_node(each)
    return added


def fold_scopes(nodes: Iterable[fx.Node], wanted: Callable[[Scope], bool]) -> list[fx.Node]:
    """Folds the outermost wanted scopes, each into one node."""
    spans: dict[Scope, list[fx.Node]] = {}
    for node in nodes:
        if scope := next(filter(wanted, info(node).scopes), None):
            spans.setdefault(scope, [node, node])[1] = node
    return [_fold(scope, first, last) for scope, (first, last) in spans.items()]


def _between(before: fx.Node, after: fx.Node) -> list[fx.Node]:
    nodes = [before.next]
    while nodes[-1] is not after:
        if nodes[-1].op == "root":
            raise StagecutError(
                "nodes of different modules are interleaved. Keep each module's nodes together."
            )
        nodes.append(nodes[-1].next)
    return nodes[:-1]


def _fold(scope: Scope, first: fx.Node, last: fx.Node) -> fx.Node:
    graph, before, after = first.graph, first.prev, last.next
    outer = info(first).scopes[: info(first).scopes.index(scope)]
    fold_scopes(_between(before, after), lambda inner: inner is not scope and inner not in outer)
    members = _between(before, after)
    inside = set(members)
    exported = [node for node in members if any(user not in inside for user in node.users)]
    details = replace(scope.info, scopes=outer, piece=info(members[0]).piece)
    pins = sorted({pin for node in members if (pin := info(node).pin) is not None})
    if len(pins) > 1:
        raise StagecutError(
            f"parts of {details.origin.path} are pinned to stages {pins[0]} and {pins[1]}, but it is "
            "one node. Pin them alike, or make finer groups with BlockGrouping(blocks=[...])."
        )
    details.pin = pins[0] if pins else None
    if any(info(node).offloaded for node in members):
        raise StagecutError(
            f"a part of {details.origin.path} is offloaded, but it is one node. Offload it whole."
        )
    call = details.call
    assert call is not None

    matched = _match(call, members, details.context.recompute)
    placeholders, _, results = _parts(call.body)
    with graph.inserting_before(after):
        if matched and set(exported) <= {matched[result] for result in results}:
            outputs = [matched[result] for result in results]
            args, kwargs = _restore(scope.arguments, [matched[each] for each in placeholders], graph, details)
            if not details.cost_given:
                details.cost = sum((info(node).cost for node in members[1:]), info(members[0]).cost)
            values_now = tuple(spec for node in outputs for spec in specs(node))
            details.value = values_now if call.flat else values_now[0]
        else:
            outputs, kwargs = exported, {}
            args = _extract(members, exported, details)
        folded = add_node(graph, scope.op, scope.target, args, kwargs, details)
        values = [folded]
        if isinstance(details.value, tuple):
            shared = Effects(aliases=(0,) if details.effects.aliases else ())
            item = NodeInfo(details.origin, (), shared, details.context, scopes=outer, piece=details.piece)
            values = [
                add_node(
                    graph, "call_function", operator.getitem, (folded, index), {}, replace(item, value=spec)
                )
                for index, spec in enumerate(details.value)
            ]
    for output, value in zip(outputs, values, strict=True):
        if output in inside:
            info(value).uneven, info(value).stays = info(output).uneven, info(output).stays
            output.replace_all_uses_with(value, lambda user: user not in inside)
    for node in reversed(members):
        graph.erase_node(node)
    return folded


def _match(call: Call, members: list[fx.Node], recomputed: bool) -> dict[fx.Node, fx.Node] | None:
    """Pairs the body's nodes with the opened ones, if no pass has changed them."""
    placeholders, inner, _ = _parts(call.body)
    matched: dict[fx.Node, fx.Node] = {}
    if ignored := _ignored(placeholders):
        if members[0].target is not unused_inputs or len(members[0].args) != len(ignored):
            return None
        matched.update(zip(ignored, tensor_inputs(members[0]), strict=True))
        members = members[1:]
    if len(members) != len(inner):
        return None
    inside = set(members)
    for recorded, node in zip(inner, members, strict=True):
        target = recorded.target
        if recorded.op in ("call_module", "get_attr"):
            target = move_path(str(target), call.body_path, call.path)
        if (recorded.op, target) != (node.op, node.target):
            return None
        if _traits(recorded, recomputed) != _traits(node, recomputed):
            return None
        for expected, actual in zip(_sources(recorded), _sources(node), strict=True):
            if matched.setdefault(expected, actual) is not actual or (expected.op == "placeholder") == (
                actual in inside
            ):
                return None
        matched[recorded] = node
    return matched if all(_same_shape(each, matched[each]) for each in placeholders) else None


def _same_shape(left: fx.Node, right: fx.Node) -> bool:
    return [(each.shape, each.dtype) for each in specs(left)] == [
        (each.shape, each.dtype) for each in specs(right)
    ]


def _sources(node: fx.Node) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), found.append)  # type: ignore[arg-type]
    return found


def _traits(node: fx.Node, recomputed: bool) -> Any:
    details = info(node)
    constants = fx.node.map_aggregate(
        (node.args, node.kwargs), lambda each: None if isinstance(each, fx.Node) else comparable(each)
    )
    call = details.call
    context = replace(details.context, recompute=recomputed or details.context.recompute)
    return constants, context, details.divided, details.overrides, call and (id(call.body), call.as_graph)


def _restore(arguments: Any, inputs: list[fx.Node], graph: fx.Graph, call: NodeInfo) -> Any:
    def fill(argument: Any) -> Any:
        if isinstance(argument, _Rebuilt):
            details = replace(argument.details, scopes=call.scopes, piece=call.piece)
            return add_node(
                graph, "call_function", rebuild, _restore(argument.args, inputs, graph, call), {}, details
            )
        return inputs[argument.position] if isinstance(argument, _Input) else argument

    return fx.node.map_aggregate(arguments, fill)


def _extract(members: list[fx.Node], exported: list[fx.Node], details: NodeInfo) -> tuple[fx.Node, ...]:
    """Makes the changed nodes the body of `details`, and returns its inputs."""
    assert details.call is not None
    members = [node for node in members if node.target is not unused_inputs]
    inside = set(members)
    read = dict.fromkeys(each for node in members for each in node.all_input_nodes if each not in inside)
    inputs = tuple(sorted(read, key=lambda each: not any(spec.requires_grad for spec in specs(each))))
    for node in (*inputs, *exported):
        if not isinstance(info(node).value, TensorSpec):
            raise StagecutError(
                f"node {node.name} is not one tensor, so it cannot cross the edge of {details.origin.path}. "
                "Put it beside the nodes that use it."
            )
    body, copies = fx.Graph(), {}
    for each in inputs:
        copies[each] = add_node(
            body, "placeholder", "input", (), {}, NodeInfo(details.origin, info(each).value)
        )
    for node in copy_nodes(members, body, copies):
        info(node).scopes, info(node).piece, info(node).pin = (), None, None
    set_info(body.output(tuple(copies[node] for node in exported)), NodeInfo(details.origin))
    details.effects, cost, parameters = summarise(body)
    details.cost = details.cost if details.cost_given else cost
    flat = details.call.flat or len(exported) != 1
    details.value = tuple(specs(node)[0] for node in exported) if flat else info(exported[0]).value
    details.call = replace(
        details.call,
        body=body,
        body_path=details.call.path,
        returned=len(exported),
        side_outputs=(),
        flat=flat,
        as_graph=True,
        parameters=tuple(dict.fromkeys(details.call.parameters + parameters)),
    )
    return inputs
