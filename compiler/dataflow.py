"""Questions about how values flow through a graph."""

import operator
from collections.abc import Iterable

from networkx.utils import UnionFind
from torch import fx

from stagecut.compiler.nodes import Cost, Effects, TensorSpec, info, specs
from stagecut.compiler.primitives import rebuild, tensor_inputs, unused_inputs

#: A value without weights that costs less than this share of the forward pass is recomputed, not sent.
_CHEAP_SHARE = 0.1


def shared_memory(graph: fx.Graph) -> tuple[UnionFind, set[fx.Node]]:
    """Sets of nodes that may be views of each other, and the sets (by root) that get written to."""
    sets: UnionFind = UnionFind()
    written = []
    for node in graph.nodes:
        effects = info(node).effects
        if effects.aliases or effects.writes:
            inputs = tensor_inputs(node)
            sets.union(node, *(inputs[position] for position in effects.aliases))
            written += [inputs[position] for position in effects.writes]
    return sets, {sets[node] for node in written}


def read_inputs(node: fx.Node) -> list[fx.Node]:
    unread = info(node).effects.unread
    return [each for position, each in enumerate(tensor_inputs(node)) if position not in unread]


def is_weight(node: fx.Node) -> bool:
    return node.op == "get_attr" and info(node).weight


def own_parameters(node: fx.Node) -> tuple[str, ...]:
    """The parameters that must be present where the node runs."""
    call = info(node).call
    passed = [] if node.target in (rebuild, unused_inputs) else tensor_inputs(node)
    return (*(call.parameters if call else ()), *(str(each.target) for each in passed if is_weight(each)))


def floating_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Nodes that run in every piece that needs them: the batch, weights, masks, positions and the like."""
    sets, written = shared_memory(graph)
    changing = {name for node in graph.nodes for name in info(node).effects.state}
    budget = _CHEAP_SHARE * sum(info(node).cost.forward for node in graph.nodes)
    floating: set[fx.Node] = set()
    cheap: set[fx.Node] = set()
    for node in graph.nodes:
        details = info(node)
        call, effects = details.call, details.effects
        if node.op == "get_attr" or node.target in (rebuild, unused_inputs):
            floating.add(node)
            if not is_weight(node) and node.target not in changing:
                cheap.add(node)
        elif (
            node.op != "output"
            and not (effects.random or effects.state or effects.writes or details.block)
            and not (call and (call.parameters or (call.opaque and not call.optional)))
            and not any(spec.requires_grad for spec in specs(node))
            and sets[node] not in written
            and (details.cost.forward <= budget or (call and call.optional))
            and all(each in cheap for each in read_inputs(node))
            and all(
                each in cheap or not any(spec.dynamic for spec in specs(each)) for each in tensor_inputs(node)
            )
        ):
            floating.add(node)
            cheap.add(node)
    return floating


def needed_nodes(graph: fx.Graph, results: Iterable[fx.Node], floating: set[fx.Node]) -> set[fx.Node]:
    """What must run to get the results. Modules run even if their results go unused, as in the model."""
    needed = set(results)
    for node in reversed(graph.nodes):
        effects = info(node).effects
        if effects.writes or effects.state or (node.op == "call_module" and node not in floating):
            needed.add(node)
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def used_items(node: fx.Node, needed: set[fx.Node]) -> set[int]:
    """Which items of a call's flat result are needed."""
    if isinstance(info(node).value, TensorSpec):
        return {0}
    return {user.args[1] for user in node.users if user in needed and user.target is operator.getitem}  # type: ignore[misc]


def summarise(body: fx.Graph) -> tuple[Effects, Cost, tuple[str, ...]]:
    """The effects, cost and parameters of a call with this body."""
    sets, written = shared_memory(body)
    *nodes, output = body.nodes
    placeholders = [node for node in nodes if node.op == "placeholder"]
    returned = {sets[node] for node in output.all_input_nodes}
    effects = Effects(
        writes=tuple(position for position, node in enumerate(placeholders) if sets[node] in written),
        aliases=tuple(position for position, node in enumerate(placeholders) if sets[node] in returned),
        random=any(info(node).effects.random for node in nodes),
        state=tuple(dict.fromkeys(name for node in nodes for name in info(node).effects.state)),
    )
    parameters = tuple(dict.fromkeys(name for node in body.nodes for name in own_parameters(node)))
    return effects, sum((info(node).cost for node in nodes), Cost()), parameters
