"""Checks that an IR can run."""

from typing import Any

from torch import fx

from stagecut.compiler.collectives.variance import Unsound, Variance, VarianceCheck
from stagecut.compiler.errors import PassError
from stagecut.compiler.graph.nodes import TensorSpec, info
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.ir.overrides import refuse_hooks_on_parts
from stagecut.compiler.ir.well_formed import BrokenNode
from stagecut.compiler.model.axes import CONTEXT, added
from stagecut.compiler.rewrite.rank_shapes import ShapeCheck


def verify_values(ir: IR) -> None:
    """What must hold once shapes are known."""
    for axis, name in ir.inference.axes_used.items():
        if axis not in added(ir.axes):
            raise PassError(f"node {name} uses {axis!r}, which is no axis of this IR. Use ir.add_axis.")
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
    for node in ir.graph.nodes:
        if any(scope.info.offloaded for scope in info(node).scopes):
            raise BrokenNode(node, "is part of an offloaded call that is now open. Offload after opening it.")


def verify_axes(ir: IR) -> None:
    """What must hold after the last pass: the ranks of each axis together get the model's gradients."""
    if not (axes := added(ir.axes)):
        return
    divided = frozenset(axis.name for axis in axes if axis.size > 1)

    def of_weight(name: str) -> Variance:
        layout = ir.layouts[name]
        varies = frozenset(each.axis.name for each in layout.sliced)
        partial = varies | (divided & {CONTEXT, *(axis.name for axis in layout.summed)})
        return Variance(varies, partial if ir.setting.skeleton.is_trainable(name) else None)

    result: Any = ir.graph.output_node().args[0]
    try:
        VarianceCheck(axes, of_weight).run(ir.graph, result[0] if ir.with_loss else None, result[1])
        ShapeCheck(ir).run(ir.graph)
    except Unsound as error:
        where = info(error.node).origin.path or "the model"
        raise PassError(
            f"The passes would give wrong results: in {where}, {BrokenNode(error.node, error.problem)}"
        ) from None
    refuse_hooks_on_parts(ir.graph)


def verify_placement(ir: IR) -> None:
    nodes = list(ir.graph.nodes)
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
