"""Lets code read weights that it did not read when the plan was made, as a penalty that starts late does.

From ZeRO-2 up, weights are gathered and reduced by the plan's units. Such a read counts as one more call of
the unit that has the weight.
"""

from stagecut.compiler.execution.interpreter import unit_name
from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.placement import Placement


def open_unplanned_functions(ir: IR, placement: Placement) -> None:
    """Before the passes. Each weight that such a function reads then has a node of its own."""
    planned = {unit.name: set(unit.parameters) for unit in placement.units}
    for node in [each for each in ir.graph.nodes if each.op == "call_function"]:
        call = info(node).call
        if call and call.parameters and call.as_graph and not ir.why_closed(node):
            names = (unit_name(piece, node) or "" for piece in range(len(placement.piece_stages)))
            if not any(planned.get(name, set()).issuperset(call.parameters) for name in names):
                ir.open(node)


def lend_units(ir: IR, placement: Placement) -> None:
    """After the passes."""
    planned = {unit.name for unit in placement.units}
    holding = {(unit.piece, name): unit.name for unit in placement.units for name in unit.parameters}
    for node in filter(is_weight, ir.graph.nodes):
        info(node).lent_units = {
            piece: holding[piece, str(node.target)]
            for piece in range(len(placement.piece_stages))
            if unit_name(piece, node) not in planned and (piece, str(node.target)) in holding
        }
