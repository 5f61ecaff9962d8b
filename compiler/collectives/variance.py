"""Works out which values differ between the ranks of an axis, and refuses a graph with wrong gradients.

On an axis a value is *replicated* if every rank has it and its whole gradient. It has a *partial gradient*
if each rank has only a term of that. It *varies* if ranks have different values, and gradients of their own.
The gradients are right if only collectives lead from the first kind to the others, and back.
"""

import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import fx

from stagecut.compiler.collectives.functions import per_rank_axes
from stagecut.compiler.collectives.moves import collective_of, is_collective
from stagecut.compiler.graph.dataflow import Flow, is_weight, needed_nodes, read_inputs, used_items
from stagecut.compiler.graph.nodes import info, is_graph_call, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.graph.scopes import body_of
from stagecut.compiler.model.axes import Axis


class Variance(NamedTuple):
    varies: frozenset[str] = frozenset()
    #: The axes on which its gradient is not the same whole on every rank. None if it has no gradient.
    partial: frozenset[str] | None = None


class Unsound(Exception):
    def __init__(self, node: fx.Node, problem: str) -> None:
        self.node, self.problem = node, problem


class VarianceCheck:
    """Fills in each node's `varies`, inside changed calls too, or raises `Unsound`."""

    def __init__(self, axes: Collection[Axis], of_weight: Callable[[str], Variance]) -> None:
        self._axes, self._of_weight = axes, of_weight
        self._bodies: dict[Hashable, tuple[fx.Graph, str, list[Variance]]] = {}

    def run(self, graph: fx.Graph, loss: fx.Node | None, outputs: Sequence[fx.Node]) -> None:
        results = [loss] if loss else outputs
        found = self._graph(graph, [Variance()] * len(graph.find_nodes(op="placeholder")), results)
        for node in results:
            varies, partial = found[node]
            if wrong := varies | ((partial or frozenset()) if loss else frozenset()):
                raise Unsound(
                    node,
                    f"is {'the loss' if loss else 'an output'}, but each rank of {min(wrong)} has only "
                    "its own part of it. Join the parts with all_reduce or all_gather.",
                )

    def _graph(
        self, graph: fx.Graph, inputs: Sequence[Variance], results: Sequence[fx.Node]
    ) -> dict[fx.Node, Variance]:
        flow = Flow(graph)
        needed = needed_nodes(graph, results, flow.rematerialised)
        given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        #: What is written in place varies from when it is made, so that each rank has memory of its own.
        written: dict[Hashable, frozenset[str]] = {}
        while True:
            found, before = dict(given), dict(written)
            items: dict[fx.Node, list[Variance]] = {}
            for node in graph.nodes:
                if node in given or node not in needed:
                    continue
                if is_graph_call(node):
                    items[node] = self._call(node, [found[each] for each in tensor_inputs(node)], needed)
                    found[node] = _joined(items[node], trains=_trains(node))
                elif node.target is operator.getitem and _is_item_of(node, items):
                    found[node] = items[node.args[0]][node.args[1]]  # type: ignore[index]
                else:
                    found[node] = self._node(node, found, written.get(flow.memory_of(node), frozenset()))
                for position in info(node).effects.writes if found[node].varies else ():
                    memory = flow.memory_of(tensor_inputs(node)[position])
                    written[memory] = written.get(memory, frozenset()) | found[node].varies
            if written == before:
                break
        for node, (varies, _) in found.items():
            if wrong := written.get(flow.memory_of(node), frozenset()) - varies:
                raise Unsound(
                    node, f"is written in place with values that differ on {min(wrong)}. Write to a clone."
                )
            info(node).varies = tuple(axis.name for axis in self._axes if axis.name in varies)
        return found

    def _call(self, node: fx.Node, inputs: list[Variance], needed: set[fx.Node]) -> list[Variance]:
        details = info(node)
        assert details.call is not None
        used = frozenset(used_items(node, needed))
        key = details.call.body, used, *inputs, *map(self._of_weight, details.call.parameters)
        if key not in self._bodies:
            body = body_of(details.call)
            results: Any = body.output_node().args[0]
            found = self._graph(body, inputs, [results[item] for item in used])
            self._bodies[key] = body, details.call.path, [found.get(each, Variance()) for each in results]
        body, path, variances = self._bodies[key]
        details.call = replace(details.call, body=body, body_path=path)
        return variances

    def _node(self, node: fx.Node, found: dict[fx.Node, Variance], written: frozenset[str]) -> Variance:
        details, trains = info(node), _trains(node)
        if is_weight(node):
            return _joined([self._of_weight(str(node.target))], trains)
        own = _divided(per_rank_axes((node.args, node.kwargs))) | {*details.divided}
        if is_collective(node):
            return _joined([self._collective(node, found), Variance(own)], trains)
        read = set(read_inputs(node))
        sources = {
            each.name: found[each] if each in read else Variance(found[each].varies)
            for each in tensor_inputs(node)
        }
        weights = {name: self._of_weight(name) for name in details.call.parameters} if details.call else {}
        result = _joined([*sources.values(), *weights.values(), Variance(own | written)], trains)
        if result.partial:
            weights |= {str(each.target): sources.pop(each.name) for each in read if is_weight(each)}
            _require_partial(node, result.partial, sources, "Pass it through replicate first")
            _require_partial(node, result.partial, weights, "Shard it, or call ir.sum_gradient for it")
        state = details.effects.named_state
        if state and result.varies:
            raise Unsound(
                node,
                f"changes {state[0]}, which would then differ between the ranks of {min(result.varies)}. "
                "Give it whole values, with all_gather or all_reduce.",
            )
        return result

    def _collective(self, node: fx.Node, found: dict[fx.Node, Variance]) -> Variance:
        (source,), (axis, forward, sums_gradient) = node.all_input_nodes, collective_of(node, {})
        (varies, partial), on = found[source], _divided({axis})
        joins = forward.sums or forward.concat is not None
        if on and _trains(node) and partial is not None and joins != (on <= partial):
            raise Unsound(
                node,
                f"joins {source.name}, which is whole on every rank of {axis}. Remove it, or divide the work."
                if joins
                else f"is given {source.name}, which is divided on {axis} already, so its gradient would be "
                "summed twice. Remove it, or put an all_reduce or all_gather before it.",
            )
        varies = varies | on if forward.split else varies - on if joins else varies
        return Variance(varies, (partial or frozenset()) - on | (on if sums_gradient else frozenset()))


def _divided(axes: set[Axis]) -> frozenset[str]:
    return frozenset(axis.name for axis in axes if axis.size > 1)


def _trains(node: fx.Node) -> bool:
    return any(spec.requires_grad for spec in specs(node))


def _is_item_of(node: fx.Node, calls: Collection[fx.Node]) -> bool:
    source = node.args[0]
    return source in calls and isinstance(info(source).value, tuple)  # type: ignore[arg-type]


def _joined(parts: Sequence[Variance], trains: bool) -> Variance:
    varies = frozenset(name for each in parts for name in each.varies)
    partial = varies.union(*(each.partial or () for each in parts))
    return Variance(varies, partial if trains else None)


def _require_partial(node: fx.Node, axes: frozenset[str], sources: dict[str, Variance], fix: str) -> None:
    for name, (_, partial) in sources.items():
        if partial is not None and (missing := axes - partial):
            raise Unsound(
                node,
                f"does each rank's own work on {min(missing)}, but {name} is whole on all of them, and "
                f"nothing would sum its gradient. {fix}, or end the divided work before this node, with "
                "all_reduce or all_gather.",
            )
