from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stagecut.compiler import (
    IR,
    Estimator,
    Group,
    Partition,
    Pass,
    StagecutError,
    measure_groups,
    require_choice,
    require_count,
    saved_partition,
)
from stagecut.compiler.schedules import chunks_for, parse_schedule, piece_stages_for
from stagecut.passes.stage_assignment.balance import Chain, best_starts
from stagecut.passes.stage_assignment.budget import parse_bytes
from stagecut.passes.stage_assignment.cut_moves import CutMoves
from stagecut.passes.stage_assignment.imbalance import why_uneven
from stagecut.passes.stage_assignment.named_cuts import named_starts, why_no_cuts
from stagecut.passes.stage_assignment.planner import Planner

#: A schedule's name and the stage of each piece.
_Shape = tuple[str, tuple[int, ...]]
#: GPipe keeps the activations of a whole step, so `auto` tries it only if they are this small.
_TRIVIAL_BYTES = 16 << 20
_MAX_STAGES = 1024


@dataclass(frozen=True)
class StageAssignment(Pass):
    """Cuts the groups into pieces, gives each piece a stage, and settles the schedule.

    `stages=None` is one for each process that experts do not need, and `chunks=None` the planner's choice
    of pieces per stage. `cuts` names the module that begins each piece but the first. `balance` is what the
    stages share evenly: estimated "compute", "measured" time, "parameters" or "blocks". `memory` is the
    most that one rank may use, as in "24GiB"; blocks are recomputed to stay under it.
    """

    stages: int | None = None
    chunks: int | None = None
    cuts: Sequence[str] | None = None
    balance: str = "compute"
    memory: int | str | None = None
    needs: ClassVar = ("groups",)
    gives: ClassVar = ("stages",)
    precedes: ClassVar = ("stages",)

    def __post_init__(self) -> None:
        for option in ("stages", "chunks"):
            if getattr(self, option) is not None:
                require_count(option, getattr(self, option), _MAX_STAGES)
        require_choice("balance", self.balance, ("compute", "measured", "parameters", "blocks"))
        if self.cuts is not None:
            cuts = (self.cuts,) if isinstance(self.cuts, str | int) else tuple(self.cuts)
            if not all(isinstance(cut, str) for cut in cuts):
                raise StagecutError(
                    f"cuts={self.cuts!r} is not valid. Name modules, such as 'model.layers.8'."
                )
            object.__setattr__(self, "cuts", cuts)
        self._budget()

    def _budget(self) -> int | None:
        return None if self.memory is None else parse_bytes("memory", self.memory)

    def run(self, ir: IR) -> None:
        for node in ir.graph.find_nodes(op="call_module"):
            ir.info(node).block |= node.target in (self.cuts or ())
        if ir.pinned:
            ir.cut_as_pinned()
        else:
            ir.cut(self._plan(ir, ir.groups()), **self._options())

    def _options(self) -> dict[str, object]:
        return {"balance": self.balance, "memory": self._budget()}

    def _plan(self, ir: IR, groups: list[Group]) -> Partition:
        if self.memory is not None and ir.assumed:
            raise StagecutError(
                f"memory={self.memory!r} needs the real size of a microbatch. Pass example= to compile."
            )
        saved = self._saved(ir, groups) if ir.target.plan else None
        stages, chunks = (max(saved.piece_stages) + 1, None) if saved else self._counts(ir)
        if self.balance == "measured":
            measure_groups(ir)
        estimator = Estimator(ir, groups, stages)
        pins = [group.pin if stages > 1 else None for group in groups]
        chain = Chain([group.no_cut is None for group in groups], pins)
        planner = Planner(estimator, chain, self._budget())
        if saved:
            partition = planner.choose([saved], movable=False, for_speed=False)
        else:
            partition = self._search(planner, estimator, chain, chunks)
        if note := why_uneven(estimator, chain, partition, "the saved plan" if saved else self._chooser()):
            ir.note(note)
        return partition

    def _chooser(self) -> str:
        """What decides the cuts."""
        if self.cuts is not None:
            return "cuts="
        if self.balance in ("parameters", "blocks"):
            return f"balance={self.balance!r}"
        return "the simulated step time" if self.memory is None else f"memory={self.memory!r}"

    def _search(self, planner: Planner, estimator: Estimator, chain: Chain, chunks: int | None) -> Partition:
        ir, stages = estimator.ir, estimator.stages
        by_time = self.balance in ("compute", "measured")
        is_open = ir.target.schedule == "auto" and ir.target.world_size > 1 and stages > 1 and by_time
        shapes = _useful_shapes(estimator, chunks) if is_open else [_asked_shape(ir, stages, chunks)]
        partitions = self._first_cuts(estimator, chain, shapes)
        has_chunks = len(partitions[0].starts) > stages
        if self.cuts is None and has_chunks and not by_time:
            partitions = [CutMoves(chain, self._loads(estimator)).levelled(partitions[0])]
        return planner.choose(
            partitions, movable=self.cuts is None and by_time, for_speed=is_open or has_chunks
        )

    def _saved(self, ir: IR, groups: list[Group]) -> Partition | None:
        """The partition of `plan=`, or None if it is a checkpoint's and does not suit this job."""
        saved = ir.target.plan
        try:
            if not saved.fields:
                raise StagecutError("it records no plan.")
            partition = saved_partition(ir, groups, saved)
            stages = max(partition.piece_stages) + 1
            found = {"stages": stages, "chunks": len(partition.starts) // stages, "cuts": partition.starts}
            cuts = None if self.cuts is None else tuple(named_starts(ir, groups, self.cuts))
            for option, asked in (("stages", self.stages), ("chunks", self.chunks), ("cuts", cuts)):
                if asked not in (None, found[option]):
                    has = (
                        [groups[at].path for at in partition.starts[1:]]
                        if option == "cuts"
                        else found[option]
                    )
                    raise StagecutError(
                        f"it has {option}={has}, and the pass {option}={getattr(self, option)}."
                    )
            if saved.is_checkpoint and saved.fields.get("options") != self._options():
                raise StagecutError(f"it was made with {saved.fields.get('options')}.")
        except StagecutError as error:
            if not saved.is_checkpoint:
                raise StagecutError(f"cannot follow {saved.source}: {error}") from error
            ir.note(f"planned afresh, not as in {saved.source}: {error}")
            return None
        ir.note(f"placed as in {saved.source}")
        return partition

    def _counts(self, ir: IR) -> tuple[int, int | None]:
        """The number of stages, and of chunks if the options settle it."""
        schedule, chunks = ir.target.schedule, self.chunks
        if not isinstance(schedule, str):
            return self._custom_stages(ir), None
        usual = chunks or (1 if schedule == "auto" else chunks_for(schedule))
        degree = max((layer.degree for layer in ir.experts.values()), default=1)
        if self.cuts is None:
            return self.stages or max(1, ir.mesh_shape(stages=1).replicas // degree), chunks
        pieces = len(self.cuts) + 1
        stages = self.stages or max(1, pieces // usual)
        chunks = pieces // stages if chunks is None and pieces % stages == 0 else usual
        if pieces != stages * chunks:
            raise StagecutError(
                f"cuts= makes {pieces} pieces, but {stages} stages of {chunks} chunk(s) need "
                f"{stages * chunks}. Name {stages * chunks - 1} modules, or change stages=."
            )
        return stages, chunks

    def _custom_stages(self, ir: IR) -> int:
        order = parse_schedule(ir.target.schedule)
        stages, pieces = len(order.orders), len(order.piece_stages)
        for option, asked, unit, found in (
            ("stages", self.stages, "stages", stages),
            ("chunks", self.chunks and self.chunks * stages, "pieces", pieces),
            ("cuts", None if self.cuts is None else len(self.cuts) + 1, "pieces", pieces),
        ):
            if asked not in (None, found):
                raise StagecutError(
                    f"{option}= asks for {asked} {unit}, but your schedule has {found}. Make them agree, or "
                    f"drop {option}=."
                )
        return stages

    def _first_cuts(self, estimator: Estimator, chain: Chain, shapes: list[_Shape]) -> list[Partition]:
        """Each shape that the pins allow, with the user's cuts or with its heaviest piece lightest."""
        ir, groups = estimator.ir, estimator.groups
        named = None if self.cuts is None else tuple(named_starts(ir, groups, self.cuts))
        loads = self._loads(estimator)
        repeats = _repeated_weights(ir, groups) if self.balance == "parameters" else []
        partitions = []
        for schedule, piece_stages in shapes:
            if len(piece_stages) <= len(groups):
                starts = named or best_starts(chain, piece_stages, [loads] * len(piece_stages), repeats)
                if starts and chain.allows(starts, piece_stages):
                    partitions.append(Partition(schedule, piece_stages, starts))
        if not partitions:
            raise StagecutError(why_no_cuts(ir, groups, len(shapes[0][1])))
        return partitions

    def _loads(self, estimator: Estimator) -> list[float]:
        groups = estimator.groups
        if self.balance == "parameters":
            return [estimator.ir.size_of(group.parameters) for group in groups]
        if self.balance == "blocks":
            has_blocks = any(group.is_block for group in groups)
            return [float(group.is_block or not has_blocks) for group in groups]
        return [work.seconds for work in estimator.work]


def _asked_shape(ir: IR, stages: int, chunks: int | None) -> _Shape:
    schedule = ir.target.schedule
    if not isinstance(schedule, str):
        return "custom", parse_schedule(schedule).piece_stages
    if schedule == "auto":
        schedule = "1f1b" if chunks in (None, 1) else "interleaved"
    return schedule, piece_stages_for(schedule, stages, chunks or chunks_for(schedule))


def _useful_shapes(estimator: Estimator, chunks: int | None) -> list[_Shape]:
    """What `auto` tries, simplest first."""
    if estimator.defers:
        options = [("1f1b", 1), ("zb1p", 1), ("zbv", 2), ("interleaved", 2)]
    else:
        # With nothing to put off, a V serves only to keep a tied weight on one stage.
        options = [("1f1b", 1), ("interleaved", 2), *[("dualpipev", 2)] * bool(estimator.shared)]
    if estimator.microbatches * sum(work.saved for work in estimator.work) <= _TRIVIAL_BYTES:
        # 1F1B waits for a round trip in each microbatch, and GPipe only once.
        options.insert(1, ("gpipe", 1))
    options.append(("interleaved", chunks if chunks and chunks > 2 else 4))
    return [
        (name, piece_stages_for(name, estimator.stages, count))
        for name, count in options
        if chunks in (None, count)
    ]


def _repeated_weights(ir: IR, groups: list[Group]) -> list[tuple[int, int, float]]:
    """A piece that holds two uses of a weight holds it once."""
    previous_use: dict[str, int] = {}
    sizes: Counter[tuple[int, int]] = Counter()
    for group in groups:
        for name in group.parameters:
            if name in previous_use:
                sizes[previous_use[name], group.index] += ir.size_of([name])
            previous_use[name] = group.index
    return [(*uses, size) for uses, size in sizes.items()]
