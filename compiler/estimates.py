"""Turns the IR's costs into seconds, so that schedules can be fitted to them."""

from stagecut.compiler.ir import IR
from stagecut.compiler.nodes import Cost, info
from stagecut.compiler.pieces import Piece, spec_of
from stagecut.compiler.schedules import Costs, PieceCost

_FLOPS_PER_SECOND = {"cpu": 8e10, "cuda": 4e14}
_BYTES_PER_SECOND = {"cpu": 1e9, "cuda": 5e10}


def schedule_costs(ir: IR, pieces: list[Piece]) -> Costs:
    rate, bandwidth = _FLOPS_PER_SECOND[ir.target.device], _BYTES_PER_SECOND[ir.target.device]
    totals = [sum((info(node).cost for node in piece.nodes), Cost()) for piece in pieces]
    transfers = {
        (piece.index, receiver): sum(spec_of(node).nbytes for node in nodes) / bandwidth
        for piece in pieces
        for receiver, nodes in piece.sends.items()
    }
    seconds = [
        PieceCost(cost.forward / rate, cost.input_grad / rate, cost.weight_grad / rate, int(cost.saved_bytes))
        for cost in totals
    ]
    return Costs(seconds, transfers)
