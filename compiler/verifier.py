"""Checks that an IR can run."""

from typing import TYPE_CHECKING, Any

from torch import fx

from stagecut.compiler.errors import StagecutError, near_matches
from stagecut.compiler.nodes import TensorSpec, info
from stagecut.compiler.printing import excerpt

if TYPE_CHECKING:
    from stagecut.compiler.ir import IR


class BrokenNode(StagecutError):
    def __init__(self, node: fx.Node, problem: str) -> None:
        super().__init__(f"node {node.name} {problem}\n{excerpt(node)}")


def verify_structure(ir: "IR") -> None:
    """What must hold before shapes can be worked out."""
    defined: set[fx.Node] = set()
    for node in ir.graph.nodes:
        for source in node.all_input_nodes:
            if source not in defined:
                raise BrokenNode(node, f"uses {source.name}, which is not defined before it.")
        if node.op == "call_module" and node.target not in ir.modules:
            hint = near_matches(str(node.target), ir.modules)
            raise BrokenNode(node, f"calls {node.target!r}, which is not a module of the model. {hint}")
        if node.op == "get_attr":
            path, _, name = str(node.target).rpartition(".")
            if path not in ir.modules or not hasattr(ir.modules[path], name):
                raise BrokenNode(node, f"reads {node.target!r}, which the model does not have.")
        defined.add(node)
    nodes = list(ir.graph.nodes)
    if [node for node in nodes if node.op == "output"] != nodes[-1:]:
        raise StagecutError("the graph must end with its one output node.")
    original = ir.lowered.graph
    if len(ir.graph.find_nodes(op="placeholder")) != len(original.find_nodes(op="placeholder")):
        raise StagecutError("the graph must keep one placeholder for each tensor of the batch.")
    result: Any = nodes[-1].args[0]
    expected: Any = original.output_node().args[0]
    well_formed = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], tuple | list)
    if not well_formed or (result[0] is None, len(result[1])) != (expected[0] is None, len(expected[1])):
        raise BrokenNode(nodes[-1], "must return (the loss, a tuple of the model's output tensors).")


def verify_values(ir: "IR") -> None:
    """What must hold once shapes are known."""
    output = ir.graph.output_node()
    result: Any = output.args[0]
    loss, tensors = result
    for each in (loss, *tensors):
        dropped = each is None and (each is loss or ir.with_loss)
        if not dropped and not (isinstance(each, fx.Node) and isinstance(info(each).value, TensorSpec)):
            raise BrokenNode(output, f"returns {each}, which is not one tensor.")
    value = info(loss).value if isinstance(loss, fx.Node) else None
    if isinstance(value, TensorSpec) and (value.nbytes != value.dtype.itemsize):
        raise BrokenNode(output, f"returns {loss} as the loss, which is {value} and not one number.")


def verify_placement(ir: "IR") -> None:
    nodes = list(ir.graph.nodes)
    members = {member for layer in ir.experts.values() if layer.degree > 1 for member in layer.members}
    for node in nodes:
        _verify_experts_enclosed(node, members)
    if all(info(node).piece is None for node in nodes):
        return
    previous = 0
    for node in nodes:
        piece = info(node).piece
        if piece is None or not previous <= piece < len(ir.piece_stages):
            last = len(ir.piece_stages) - 1
            raise BrokenNode(node, f"is in piece {piece}, but must be in one from {previous} to {last}.")
        previous = piece
    groups = ir.groups()
    for before, group in zip([None, *groups], groups, strict=False):
        if before and group.no_cut and group.piece != before.piece:
            raise BrokenNode(group.nodes[0], f"cannot begin a piece: {group.no_cut}.")
        for node in group.nodes:
            if info(node).piece != group.piece:
                raise BrokenNode(node, f"is in another piece than the rest of the group {group.path}.")
            if info(node).pin not in (None, ir.piece_stages[group.piece]):
                stage = ir.piece_stages[group.piece]
                raise BrokenNode(node, f"is pinned to stage {info(node).pin} but placed on stage {stage}.")


def _verify_experts_enclosed(node: fx.Node, members: set[str]) -> None:
    call = info(node).call
    if node.op == "call_module" and node.target in members:
        raise BrokenNode(
            node, "calls a partitioned expert outside its layer's own forward. Leave that layer unchanged."
        )
    if members and call and call.as_graph:
        for inner in call.body.nodes:
            _verify_experts_enclosed(inner, members)
