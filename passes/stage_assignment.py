from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from stagecut.compiler.errors import StagecutError, near_matches, require_choice, require_count
from stagecut.compiler.groups import Group
from stagecut.compiler.ir import IR
from stagecut.compiler.nodes import is_under
from stagecut.compiler.pass_manager import Pass
from stagecut.compiler.schedules import chunks_for, parse_schedule, piece_stages_for
from stagecut.compiler.target import MAX_STAGES
from stagecut.passes.balance import Matrix, best_starts, span_sums


@dataclass(frozen=True)
class StageAssignment(Pass):
    """Cuts the groups into pieces and gives each piece a stage.

    `stages=None` is one for each process that experts do not need. `cuts` names the module that
    begins each piece but the first; without it the slowest stage is made as fast as it can be by
    `balance`: estimated "compute", "parameters" or "blocks".
    """

    stages: int | None = None
    chunks: int | None = None
    cuts: Sequence[str] | None = None
    balance: str = "compute"
    needs: ClassVar = ("groups",)
    gives: ClassVar = ("stages",)
    precedes: ClassVar = ("stages",)

    def __post_init__(self) -> None:
        for option in ("stages", "chunks"):
            if getattr(self, option) is not None:
                require_count(option, getattr(self, option), MAX_STAGES)
        require_choice("balance", self.balance, ("compute", "parameters", "blocks"))
        if self.cuts is not None:
            cuts = (self.cuts,) if isinstance(self.cuts, str) else tuple(self.cuts)
            if not all(isinstance(cut, str) for cut in cuts):
                raise StagecutError(
                    f"cuts={self.cuts!r} is not valid. Name modules, such as 'model.layers.8'."
                )
            object.__setattr__(self, "cuts", cuts)

    def run(self, ir: IR) -> None:
        for node in ir.graph.find_nodes(op="call_module"):
            ir.info(node).block |= node.target in (self.cuts or ())
        groups = ir.groups()
        if ir.pinned:
            ir.piece_stages, ir.schedule = ir.pinned.piece_stages, ir.pinned.schedule
            pieces = [0]
            for group in groups:
                pieces.append(ir.pinned.pieces.get(group.key, pieces[-1]))
            del pieces[0]
        else:
            ir.schedule, ir.piece_stages = self._layout(ir)
            starts = self._balanced(ir, groups) if self.cuts is None else named_starts(ir, groups, self.cuts)
            pieces = [sum(start <= group.index for start in starts) - 1 for group in groups]
        for group, piece in zip(groups, pieces, strict=True):
            for node in group.nodes:
                ir.info(node).piece = piece

    def _layout(self, ir: IR) -> tuple[str, tuple[int, ...]]:
        schedule, world = ir.target.schedule, ir.target.world_size
        if not isinstance(schedule, str):
            return "custom", parse_schedule(schedule).piece_stages
        chunks = self.chunks or (1 if schedule == "auto" else chunks_for(schedule))
        degree = max((layer.degree for layer in ir.experts.values()), default=1)
        stages = self.stages or max(
            1, world // degree if self.cuts is None else (len(self.cuts) + 1) // chunks
        )
        if self.cuts is not None:
            if self.chunks is None and (len(self.cuts) + 1) % stages == 0:
                chunks = (len(self.cuts) + 1) // stages
            if len(self.cuts) + 1 != stages * chunks:
                raise StagecutError(
                    f"cuts= makes {len(self.cuts) + 1} pieces, but {stages} stages of {chunks} chunk(s) need "
                    f"{stages * chunks}. Name {stages * chunks - 1} modules, or change stages=."
                )
        if schedule == "auto":
            schedule = "1f1b" if chunks == 1 else "interleaved"
        return schedule, piece_stages_for(schedule, stages, chunks)

    def _balanced(self, ir: IR, groups: list[Group]) -> list[int]:
        loads = self._loads(ir, groups)
        spans = []
        for stage in ir.piece_stages:
            misplaced = span_sums([group.pin not in (None, stage) for group in groups])
            spans.append(np.where(misplaced > 0, np.inf, loads))
        starts = best_starts(spans, [group.no_cut is None for group in groups])
        if starts is None:
            raise StagecutError(why_no_cuts(ir, groups, len(ir.piece_stages)))
        return starts

    def _loads(self, ir: IR, groups: list[Group]) -> Matrix:
        if self.balance == "compute":
            return span_sums([group.cost.total for group in groups])
        if self.balance == "blocks":
            has_blocks = any(group.is_block for group in groups)
            return span_sums([group.is_block or not has_blocks for group in groups])
        loads = span_sums([ir.size_of(group.parameters) for group in groups])
        previous_use: dict[str, int] = {}
        for group in groups:
            for name in group.parameters:
                if name in previous_use:
                    # A piece that holds both uses of a weight holds it once.
                    loads[: previous_use[name] + 1, group.index + 1 :] -= ir.size_of([name])
                previous_use[name] = group.index
        return loads


def named_starts(ir: IR, groups: list[Group], cuts: Sequence[str]) -> list[int]:
    starts = [0]
    for cut in cuts:
        matches = [group for group in groups if cut and is_under(group.path, cut)]
        if not matches:
            holder = next(
                (group for group in groups if cut in ir.modules and is_under(cut, group.path)), None
            )
            if holder:
                raise StagecutError(
                    f"cuts= names {cut}, which is inside the group {holder.path or 'of the whole model'}. Cut before "
                    "that group, or make finer ones with BlockGrouping(blocks=[...])."
                )
            hint = near_matches(cut, [group.path for group in groups])
            raise StagecutError(f"cuts= names {cut!r}, which begins no group. {hint}")
        later = [group for group in matches if group.index > starts[-1]]
        if not later or (later[0] is not matches[0] and later[0].occurrence == 0):
            raise StagecutError(
                f"cuts= names {cut}, which would leave the piece before it empty. "
                "List the cuts in the order in which the model runs, and leave out the first piece."
            )
        if later[0].no_cut:
            raise StagecutError(f"no piece can begin at {cut}: {later[0].no_cut}. Choose another cut.")
        starts.append(later[0].index)
    return starts


def why_no_cuts(ir: IR, groups: list[Group], pieces: int) -> str:
    most = 1 + sum(group.no_cut is None for group in groups[1:])
    if most >= pieces:
        pins = ", ".join(f"{group.path} on stage {group.pin}" for group in groups if group.pin is not None)
        return f"no cut into {pieces} pieces keeps these pins: {pins}. Pin groups in the order in which they run."
    reasons = [f"No piece can begin at {group.path}: {group.no_cut}." for group in groups if group.no_cut][:3]
    for group in groups:
        call = ir.info(group.anchor).call if group.anchor else None
        if call and call.opaque and any(is_under(block, group.path) for block in ir.repeated_blocks()):
            reasons.append(f"{group.path or 'The model'} is one leaf because {call.opaque}.")
    return " ".join(
        [
            f"{pieces} pieces (stages x chunks) were asked for, but the model can be cut into at most {most}.",
            *reasons,
            "Use fewer stages, or finer groups with BlockGrouping(blocks=[...]).",
        ]
    )
