"""Works out from a finished IR where each weight lives and what it is for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from torch import nn

from stagecut.compiler.execution.interpreter import unit_name
from stagecut.compiler.graph.nodes import info, is_under
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.ir.selectors import ancestors
from stagecut.compiler.model.placement import Placement, Unit
from stagecut.compiler.partition.pieces import Piece


def unit_calls(pieces: Iterable[Piece]) -> Iterator[Unit]:
    """A unit for each node that reads weights, in the order in which they run."""
    for piece in pieces:
        for node in piece.nodes:
            if name := unit_name(piece.index, node):
                call = info(node).call
                yield Unit(name, piece.index, call.parameters if call else (str(node.target),))


def units_of(pieces: Iterable[Piece]) -> dict[str, Unit]:
    return joined_units(unit_calls(pieces))


def joined_units(calls: Iterable[Unit]) -> dict[str, Unit]:
    """Each unit once, with all that its calls read."""
    units: dict[str, Unit] = {}
    for unit in calls:
        known = units.get(unit.name, unit).parameters
        units[unit.name] = replace(unit, parameters=tuple(dict.fromkeys(known + unit.parameters)))
    return units


def _unused_units(ir: IR, piece_of: Mapping[str, int]) -> Iterator[Unit]:
    """Places the weights that the example does not use, since another batch may. `piece_of` has the rest.

    An encoder, and what else is unused beside it, goes where the module around it begins. Any other
    weight goes with the one declared before it.
    """
    skeleton = ir.setting.skeleton
    used = ancestors(piece_of)
    blocks = set(ir.repeated_blocks()) - used

    def outward(name: str) -> list[str]:
        return sorted(ancestors([name]), key=len, reverse=True)

    def used_around(name: str) -> str:
        return next((path for path in outward(name) if path in used), "")

    encoders = set(ir.setting.objective.conventions.encoders(skeleton.model)) - used
    begins = {
        path: min((piece for name, piece in piece_of.items() if is_under(name, path)), default=0)
        for path in map(used_around, encoders)
    }
    piece = 0
    for name in skeleton.parameters:
        piece = piece_of.get(name, piece)
        if name not in piece_of:
            path = next((each for each in outward(name) if each in blocks), name.rpartition(".")[0])
            place = begins.get(used_around(name), piece)
            yield Unit(f"{place}:{path}", place, (name,))


def _has_extra_state(module: nn.Module) -> bool:
    names = ("get_extra_state", "set_extra_state")
    return all(getattr(type(module), name) is not getattr(nn.Module, name) for name in names)


def _stages_of(path: str, ir: IR, pieces: list[Piece], holders: Mapping[str, set[int]]) -> tuple[int, ...]:
    """Those that run some of a module. If the example does not use it, those that hold its weights."""
    running = {
        ir.piece_stages[each.index]
        for each in pieces
        for node in each.nodes
        if is_under(info(node).origin.path, path)
        or (node.op == "call_module" and is_under(path, str(node.target)))
    }
    holding = {stage for name, stages in holders.items() if is_under(name, path) for stage in stages}
    return tuple(sorted(running or holding or {0}))


def place(ir: IR, pieces: list[Piece]) -> Placement:
    skeleton = ir.setting.skeleton
    units = units_of(pieces)
    piece_near: dict[str, int] = {}
    holders: dict[str, set[int]] = defaultdict(set)
    for unit in units.values():
        for name in unit.parameters:
            holders[name].add(ir.piece_stages[unit.piece])
            piece_near.setdefault(name, unit.piece)

    for unit in joined_units(_unused_units(ir, piece_near)).values():
        units.setdefault(unit.name, unit)
        for name in unit.parameters:
            holders[name].add(ir.piece_stages[unit.piece])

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
        extra_state_stages={
            path: _stages_of(path, ir, pieces, holders)
            for path, module in skeleton.model.named_modules()
            if _has_extra_state(module)
        },
        axes=ir.axes,
        layouts=dict(ir.layouts),
    )
