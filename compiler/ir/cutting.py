"""A way to cut the groups into pieces, and how it is written on the nodes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.ir.pinned import Pinned

#: The entry of `IR.decisions` that has the keys of the groups which the cut recomputes.
RECOMPUTED = "recomputed groups"
#: The entry that has the options which the cut was chosen with, if there was a cut.
OPTIONS = "planning options"


class Partition(NamedTuple):
    schedule: str
    piece_stages: tuple[int, ...]
    #: The first group of each piece.
    starts: tuple[int, ...]
    #: Groups to recompute, besides those that the IR already does.
    recomputed: frozenset[int] = frozenset()

    def spans(self, groups: int) -> list[range]:
        return [range(*ends) for ends in itertools.pairwise((*self.starts, groups))]

    def pieces(self, groups: int) -> list[int]:
        """The piece of each group."""
        return [piece for piece, span in enumerate(self.spans(groups)) for _ in span]


class Cuttable(Protocol):
    """The part of the IR that a cut changes."""

    graph: fx.Graph
    pinned: Pinned | None
    piece_stages: tuple[int, ...]
    schedule: str
    decisions: dict[str, Any]

    def groups(self) -> list[Group]: ...
    def note(self, text: str) -> None: ...


def cut(ir: Cuttable, partition: Partition, options: dict[str, Any]) -> None:
    groups, starts = ir.groups(), partition.starts
    in_order = all(start < end for start, end in itertools.pairwise((*starts, len(groups))))
    if not (starts and starts[0] == 0 and in_order and len(starts) == len(partition.piece_stages)):
        raise StagecutError(
            f"starts={starts} does not cut {len(groups)} groups into {len(partition.piece_stages)} pieces. "
            "Give the first group of each piece, rising from 0."
        )
    ir.schedule, ir.piece_stages = partition.schedule, partition.piece_stages
    ir.decisions[OPTIONS] = options
    ir.decisions[RECOMPUTED] = frozenset(groups[index].key for index in partition.recomputed)
    _mark(ir, groups, partition.pieces(len(groups)))


def cut_as_pinned(ir: Cuttable) -> None:
    if ir.pinned is None:
        raise StagecutError("no cut is pinned yet. Call ir.cut(...) while ir.pinned is None.")
    ir.piece_stages, ir.schedule = ir.pinned.piece_stages, ir.pinned.schedule
    ir.decisions[RECOMPUTED] = ir.pinned.decisions[RECOMPUTED]
    groups, pieces = ir.groups(), [0]
    for group in groups:
        pieces.append(ir.pinned.pieces.get(group.key, pieces[-1]))
        if group.anchor and group.anchor.op != "call_module":
            # The glue may read a weight once less than it did, which numbers its later reads otherwise.
            pieces[-1] = max(pieces[-2:])
        if pieces[-1] < pieces[-2]:
            raise StagecutError(
                f"this batch runs {group.path} after {groups[group.index - 1].path}, which the plan has put "
                "in a later piece. Keep the order of the blocks the same in every call, or use one stage."
            )
        if pieces[-1] > pieces[-2] and group.no_cut:
            raise StagecutError(
                f"the plan cuts before {group.path}, but in this step {group.no_cut}. Use a new tensor for "
                "each part of the model, or cut elsewhere."
            )
    _mark(ir, groups, pieces[1:])


def _mark(ir: Cuttable, groups: list[Group], pieces: Sequence[int]) -> None:
    for group, piece in zip(groups, pieces, strict=True):
        for details in map(info, group.nodes):
            details.piece = piece
            # A script with placement rules still runs on one process.
            if details.pin and max(ir.piece_stages) == 0:
                details.pin = None
                ir.note("There is one stage, so pins to other stages have no effect.")
        if group.anchor and group.key in ir.decisions[RECOMPUTED] and group.can_recompute:
            details = info(group.anchor)
            details.context = replace(details.context, recompute=True)
