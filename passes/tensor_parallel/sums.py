"""Places the all-reduces of a block, so that they are few and small."""

from collections.abc import Collection, Hashable, Mapping

import networkx
from torch import fx

from stagecut.compiler import specs
from stagecut.passes.division.moves import RESHAPES
from stagecut.passes.division.propagation import Analysis
from stagecut.passes.division.states import PARTIAL, SHARED, WHOLE
from stagecut.passes.division.steps import Step, argument, is_item, is_tensor, shape, torch_name
from stagecut.passes.tensor_parallel.products import CASTS, Product

#: Bytes decide. Between cuts of as many bytes, the number of collectives does.
_BYTE = 1000


def merged_sums(
    analysis: Analysis, products: Mapping[fx.Node, Product], rows: Collection[fx.Node]
) -> dict[fx.Node, Step]:
    """Steps that add the terms of several row products before the ranks sum them, as for an adapter."""
    linear: dict[fx.Node, list[fx.Node]] = {}
    for node in analysis.nodes[:-1]:
        terms = [
            each for each in node.all_input_nodes if (each in rows or each in linear) and len(each.users) == 1
        ]
        if terms and node not in analysis.fixed and _is_linear(node, terms, products):
            linear[node] = terms
    steps: dict[fx.Node, Step] = {}
    for node, terms in reversed(linear.items()):
        if len(terms) > 1 or not steps.keys().isdisjoint(node.users):
            steps[node] = Step(
                PARTIAL, {each: PARTIAL if each in terms else SHARED for each in node.all_input_nodes}
            )
    return steps


def _is_linear(node: fx.Node, terms: list[fx.Node], products: Mapping[fx.Node, Product]) -> bool:
    name = torch_name(node)
    if not is_tensor(node) or not specs(node)[0].dtype.is_floating_point or not node.args:
        return False
    if name in ("add", "sub"):
        return len(terms) == 2 and shape(terms[0]) == shape(terms[1])
    if len(terms) > 1 or [*node.args, *node.kwargs.values()].count(terms[0]) > 1:
        return False
    if node in products:
        return len(node.all_input_nodes) == 2
    if name == "dropout":
        return not argument(node, 1, "p", 0.5) or not argument(node, 2, "training", True)
    is_move = name in RESHAPES and specs(node)[0].dtype == specs(terms[0])[0].dtype
    return is_move or name in CASTS or (name == "mul" and shape(node) == shape(terms[0]))


def cheapest_gradient_sums(analysis: Analysis, steps: dict[fx.Node, Step]) -> None:
    """Makes whole again those shared values that lie before the cheapest place to sum their gradients.

    That place is a minimum cut. Of equal ones, it is the nearest to the products that the values feed.
    """
    shared: set[fx.Node] = set()
    network: networkx.DiGraph[Hashable] = networkx.DiGraph()
    network.add_nodes_from(("whole", "divided"))
    nodes = [node for node in analysis.nodes if node in analysis.activations or node in analysis.weighted]
    for node in nodes:
        states = {steps[node].made, *steps[node].wants.values()}
        if is_item(node):
            states = {SHARED} if node.all_input_nodes[0] in shared else states - {SHARED}
        if states == {SHARED} and node.op != "placeholder":
            shared.add(node)
    # An edge without a capacity cannot be cut.
    for node in nodes:
        readers = [user for user in node.users if steps[user].wants.get(node, WHOLE) is not WHOLE]
        readers += [user for user in node.users if is_item(user) and user in shared]
        if node.op == "placeholder" or steps[node].made in (WHOLE, PARTIAL):
            network.add_edge("whole", node)
        elif node not in shared:
            network.add_edges_from((user, "divided") for user in readers if user in shared)
            continue
        size = sum(spec.nbytes for spec in specs(node) if spec.dtype.is_floating_point)
        network.add_edge(
            node, (node,), **({"capacity": _BYTE * size + bool(size)} if is_tensor(node) else {})
        )
        network.add_edges_from(((node,), user if user in shared else "divided") for user in readers)
        network.add_edges_from((user, node) for user in readers if user in shared)
    _, (whole, _) = networkx.minimum_cut(network, "whole", "divided")
    for node in shared & whole:
        steps[node] = Step(WHOLE, dict.fromkeys(steps[node].wants, WHOLE))
