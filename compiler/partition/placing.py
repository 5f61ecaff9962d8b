"""Works out from a finished IR where each weight lives and what it is for."""

from collections import defaultdict
from collections.abc import Iterable

from stagecut.compiler.execution.interpreter import unit_name
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.placement import Placement, Unit
from stagecut.compiler.partition.pieces import Piece


def units_of(pieces: Iterable[Piece]) -> dict[str, Unit]:
    units: dict[str, Unit] = {}
    for piece in pieces:
        for node in piece.nodes:
            if name := unit_name(piece.index, node):
                call = info(node).call
                known = units[name].parameters if name in units else ()
                parameters = call.parameters if call else (str(node.target),)
                units[name] = Unit(name, piece.index, tuple(dict.fromkeys(known + parameters)))
    return units


def place(ir: IR, pieces: list[Piece]) -> Placement:
    skeleton = ir.setting.skeleton
    units = units_of(pieces)
    piece_near: dict[str, int] = {}
    holders: dict[str, set[int]] = defaultdict(set)
    for unit in units.values():
        for name in unit.parameters:
            holders[name].add(ir.piece_stages[unit.piece])
            piece_near.setdefault(name, unit.piece)

    # A weight that this batch did not use goes with the one declared before it: another batch may use it.
    piece, unused = 0, defaultdict(list)
    for name in skeleton.parameters:
        piece = piece_near.get(name, piece)
        if name not in piece_near:
            unused[name.rpartition(".")[0], piece].append(name)
            holders[name].add(ir.piece_stages[piece])
    for (path, piece), names in unused.items():
        name = f"{piece}:{path}"
        units.setdefault(name, Unit(name, piece, tuple(names)))

    changed_on = {
        name: ir.piece_stages[each.index]
        for each in pieces
        for node in each.nodes
        for name in info(node).effects.state
    }
    stage_of_module = {
        path: ir.piece_stages[each.index]
        for each in pieces
        for node in each.nodes
        if node.op == "call_module"
        for path in skeleton.subtree(str(node.target))
    }
    buffers = {
        name: changed_on.get(name, stage_of_module.get(name.rpartition(".")[0], 0))
        for name, _ in skeleton.model.named_buffers(remove_duplicate=False)
    }
    return Placement(
        stages=max(ir.piece_stages) + 1,
        piece_stages=ir.piece_stages,
        parameters=ir.parameters(),
        holders={name: tuple(sorted(holders[name])) for name in skeleton.parameters},
        buffer_stages=buffers,
        units=tuple(units.values()),
        experts=tuple(ir.experts.values()),
        host_attributes=frozenset(skeleton.host_attributes()),
        axes=ir.axes,
        layouts=dict(ir.layouts),
    )
