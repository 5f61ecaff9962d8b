"""Works out from a finished IR where each weight lives and what it is for."""

from collections import defaultdict
from collections.abc import Iterable

from torch import fx, nn

from stagecut.compiler.dataflow import is_weight, own_parameters
from stagecut.compiler.interpreter import unit_name
from stagecut.compiler.ir import IR
from stagecut.compiler.nodes import info, move_path
from stagecut.compiler.pieces import Piece
from stagecut.compiler.placement import ParameterInfo, Placement, Role, Unit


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
        parameters=describe_parameters(ir),
        holders={name: tuple(sorted(holders[name])) for name in skeleton.parameters},
        buffer_stages=buffers,
        units=tuple(units.values()),
        experts=tuple(ir.experts.values()),
        host_attributes=frozenset(skeleton.host_attributes()),
    )


def describe_parameters(ir: IR) -> dict[str, ParameterInfo]:
    skeleton = ir.setting.skeleton
    roles: dict[str, Role] = dict.fromkeys(_heads(ir, ir.lowered.graph, "", ""), "head")
    for entry in skeleton.entries.values():
        if issubclass(entry.kind, nn.Embedding | nn.EmbeddingBag):
            roles.update(dict.fromkeys(filter(None, entry.parameters.values()), "embedding"))
    for layer in ir.experts.values():
        roles.update(dict.fromkeys(skeleton.routers[layer.path], "router"))
        roles.update(dict.fromkeys(layer.parameters, "expert"))
    stacked = {
        name
        for layer in ir.experts.values()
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


def _heads(ir: IR, graph: fx.Graph, old: str, new: str) -> list[str]:
    """Matrices outside the blocks whose results reach the output without meeting another matrix."""
    parameters, blocks = ir.setting.skeleton.parameters, set(ir.repeated_blocks())
    found: list[str] = []
    covered: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        names = [] if node.op == "output" else [move_path(name, old, new) for name in own_parameters(node)]
        matrices = [name for name in names if len(parameters[name].shape) > 1]
        call = info(node).call
        if matrices and node not in covered and not (call and move_path(call.path, old, new) in blocks):
            inner = call and any(each.op == "call_module" or is_weight(each) for each in call.body.nodes)
            found += (
                _heads(ir, call.body, call.body_path, move_path(call.path, old, new))
                if call and inner
                else matrices
            )
        if matrices or node in covered:
            covered.update(node.all_input_nodes)
    return found
