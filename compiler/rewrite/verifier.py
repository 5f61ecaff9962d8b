"""Checks that an IR can run."""

from typing import Any

from torch import fx

from stagecut.compiler.graph.nodes import TensorSpec, info
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.ir.well_formed import BrokenNode


def verify_values(ir: IR) -> None:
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


def verify_placement(ir: IR) -> None:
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
