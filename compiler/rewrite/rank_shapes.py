"""Refuses a collective whose ranks would give it shapes that do not fit. NCCL would hang, or mix them up.

The IR has the shapes of index 0. Those of other ranks are traced here, where they may differ.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from stagecut.compiler.collectives.functions import at_indices, per_rank_axes
from stagecut.compiler.collectives.moves import collective_of, common_move, is_collective
from stagecut.compiler.collectives.variance import Unsound
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import TensorSpec, info, is_graph_call, specs
from stagecut.compiler.graph.primitives import tensor_inputs
from stagecut.compiler.graph.scopes import body_of
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.axes import added

#: A node's value on each rank of a stage's replica, or None where only running it would tell.
_ByRank = tuple[Any, ...] | None


class ShapeCheck:
    def __init__(self, ir: IR) -> None:
        self._ir, axes = ir, added(ir.axes)
        places = itertools.product(*(range(axis.size) for axis in axes))
        self._ranks = [{axis.name: at for axis, at in zip(axes, place, strict=True)} for place in places]
        self._bodies: dict[Hashable, list[_ByRank]] = {}

    def run(self, graph: fx.Graph, inputs: Sequence[_ByRank] = ()) -> dict[fx.Node, _ByRank]:
        found = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
        for node in graph.nodes:
            if node.op != "output" and node not in found:
                found[node] = self._node(node, found)
        return found

    def _node(self, node: fx.Node, found: dict[fx.Node, _ByRank]) -> _ByRank:
        # Nothing varies in a node that does not run.
        if is_collective(node) and any(info(each).varies for each in (node, *node.all_input_nodes)):
            return self._collective(node, found[node.all_input_nodes[0]])
        if is_graph_call(node):
            return self._call(node, [found[each] for each in tensor_inputs(node)])
        details = info(node)
        if not (details.varies and specs(node)):
            return self._alike(node)
        if is_weight(node):
            shape_at = self._ir.layouts[str(node.target)].slice_shape
            return tuple(replace(specs(node)[0], shape=shape_at(rank)) for rank in self._ranks)
        uneven = {each: found[each] for each in tensor_inputs(node) if found[each] != self._alike(each)}
        if not (uneven or per_rank_axes((node.args, node.kwargs))):
            return None if details.is_replaced else self._alike(node)
        if None in uneven.values() or (details.call and (details.call.opaque or details.call.experts)):
            return None
        return self._traced(node, uneven)

    def _alike(self, node: fx.Node) -> _ByRank:
        return (info(node).value,) * len(self._ranks)

    def _traced(self, node: fx.Node, uneven: dict[fx.Node, Any]) -> _ByRank:
        known: dict[Hashable, Any] = {}
        values = []
        for at, rank in enumerate(self._ranks):
            given = {each: by_rank[at] for each, by_rank in uneven.items()}
            key = *given.values(), repr(at_indices((node.args, node.kwargs), rank))
            if key not in known:
                known[key] = self._ir.inference.value_at(node, rank, given) if at else info(node).value
            values.append(known[key])
        return None if None in values else tuple(values)

    def _call(self, node: fx.Node, inputs: list[_ByRank]) -> _ByRank:
        call = info(node).call
        assert call is not None
        key = call.body, *inputs, *(self._ir.layouts[name].sliced for name in call.parameters)
        if key not in self._bodies:
            body = body_of(call)
            results: Any = body.output_node().args[0]
            found = self.run(body, inputs)
            self._bodies[key] = [found[each] for each in results]
        items: list[Any] = self._bodies[key]
        if None in items:
            return None
        return tuple(zip(*items, strict=True)) if call.flat else items[0]  # type: ignore[no-any-return]

    def _collective(self, node: fx.Node, given: _ByRank) -> _ByRank:
        if given is None or not all(isinstance(each, TensorSpec) and not each.dynamic for each in given):
            return None if info(node).varies else self._alike(node)
        axis, values = collective_of(node, {}).axis, list(given)
        for rank in (each for each in self._ranks if not each[axis.name]):
            places = [self._ranks.index({**rank, axis.name: at}) for at in range(axis.size)]
            try:
                move = common_move(node, rank, [given[place].shape for place in places])
            except StagecutError as error:
                raise Unsound(node, f"cannot run: {error}") from None
            for at, place in enumerate(places):
                values[place] = replace(specs(node)[0], shape=move.shape(given[place].shape, at))
        return tuple(values)
