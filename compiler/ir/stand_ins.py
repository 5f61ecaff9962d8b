"""Builds the node for a function that a pass runs on a module, in place of its forward."""

from collections.abc import Callable
from typing import Any

from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import Call, NodeInfo, Origin, TensorSpec, info, set_info
from stagecut.compiler.graph.scopes import add_node
from stagecut.compiler.model.skeleton import Skeleton


def insert_stand_in(
    node: fx.Node, skeleton: Skeleton, path: str, function: Callable[..., Any], args: tuple[Any, ...]
) -> fx.Node:
    old = info(node)
    if not isinstance(old.value, TensorSpec) or node.op in ("placeholder", "output"):
        raise StagecutError(f"node {node.name} does not compute one tensor, so it cannot be replaced.")
    origin, body = Origin(path, skeleton.entries[path].kind, old.origin.source), fx.Graph()
    set_info(body.output(()), NodeInfo(origin))
    reason = "a pass runs a function in its place"
    call = Call(path, body, path, 1, parameters=skeleton.parameters_under(path), opaque=reason)
    details = NodeInfo(
        origin,
        old.value,
        context=old.context,
        cost=old.cost,
        call=call,
        scopes=old.scopes,
        block=old.block,
        piece=old.piece,
        pin=old.pin,
        stand_in=function,
    )
    with node.graph.inserting_before(node):
        added = add_node(node.graph, "call_module", path, args, {}, details)
    node.replace_all_uses_with(added)
    node.graph.erase_node(node)
    return added
