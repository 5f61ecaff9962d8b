"""Works out what each parameter is for: an embedding, the head, a router, an expert or neither."""

from collections.abc import Collection

from torch import fx, nn

from stagecut.compiler.graph.dataflow import is_weight, own_parameters
from stagecut.compiler.graph.nodes import info, move_path
from stagecut.compiler.model.placement import ExpertLayer, ParameterInfo, Role
from stagecut.compiler.model.skeleton import Skeleton


def describe_parameters(
    skeleton: Skeleton, graph: fx.Graph, experts: Collection[ExpertLayer], blocks: Collection[str]
) -> dict[str, ParameterInfo]:
    roles: dict[str, Role] = dict.fromkeys(_heads(skeleton, set(blocks), graph, "", ""), "head")
    for entry in skeleton.entries.values():
        if issubclass(entry.kind, nn.Embedding | nn.EmbeddingBag):
            roles.update(dict.fromkeys(filter(None, entry.parameters.values()), "embedding"))
    for layer in experts:
        roles.update(dict.fromkeys(skeleton.routers[layer.path], "router"))
        roles.update(dict.fromkeys(layer.parameters, "expert"))
    stacked = {
        name
        for layer in experts
        for name in layer.parameters
        if not layer.members and skeleton.parameters[name].shape[0] == layer.count
    }
    described = {}
    for name, spec in skeleton.parameters.items():
        is_matrix = sum(size > 1 for size in spec.shape) > 1
        # A table with a leading 1 is broadcast over the batch, as learned positions are.
        by_shape: Role = "vector" if not is_matrix else "embedding" if spec.shape[0] == 1 else "matrix"
        role = roles.get(name, by_shape)
        described[name] = ParameterInfo(
            name, spec.shape, spec.dtype, role, tuple(skeleton.aliases[name]), name in stacked
        )
    return described


def _heads(skeleton: Skeleton, blocks: set[str], graph: fx.Graph, old: str, new: str) -> list[str]:
    """Matrices outside the blocks whose results reach the output without meeting another matrix."""
    parameters = skeleton.parameters
    found: list[str] = []
    covered: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        names = [] if node.op == "output" else [move_path(name, old, new) for name in own_parameters(node)]
        matrices = [name for name in names if len(parameters[name].shape) > 1]
        call = info(node).call
        if matrices and node not in covered and not (call and move_path(call.path, old, new) in blocks):
            inner = call and any(each.op == "call_module" or is_weight(each) for each in call.body.nodes)
            found += (
                _heads(skeleton, blocks, call.body, call.body_path, move_path(call.path, old, new))
                if call and inner
                else matrices
            )
        if matrices or node in covered:
            covered.update(node.all_input_nodes)
    return found
