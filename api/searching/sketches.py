"""Quick estimates that tell which layouts are worth compiling. They price work as the plan does."""

import functools
import math
from collections import Counter
from typing import NamedTuple

from stagecut.compiler import Estimator, Partition
from stagecut.compiler.cost.work import Work
from stagecut.compiler.schedules import Kind, build_schedule, piece_stages_for, simulate
from stagecut.passes.stage_assignment.balance import Chain, best_starts
from stagecut.passes.stage_assignment.cut_moves import CutMoves


class Sketch(NamedTuple):
    #: Infinite if it does not fit.
    seconds: float
    peak: int


class _Pattern(NamedTuple):
    """What a schedule does when all pieces cost the same."""

    #: The idle time of a step, in a stage's time for one microbatch.
    bubble: float
    #: For each stage, the counts of forwards and of put-off weight gradients that it holds at some time.
    held: list[set[tuple[int, int]]]


class Sketcher:
    def __init__(self, budget: int, host_budget: float) -> None:
        self._budget, self._host_budget = budget, host_budget
        self._pattern = functools.cache(_pattern)
        #: Dividing every block changes little about where the cuts are best.
        self._cuts: dict[object, tuple[int, ...] | None] = {}

    def sketch(self, estimator: Estimator, schedule: str, chunks: int) -> Sketch | None:
        """None if the model cannot be cut so, or the host cannot hold what is offloaded."""
        stages, count = estimator.stages, estimator.microbatches
        if (layout := self._even_layout(estimator, schedule, chunks)) is None:
            return None
        is_short = schedule == "gpipe" or count < 3 * stages
        pattern = self._pattern(schedule, stages, chunks, count if is_short else 3 * stages)
        work, is_split = estimator.work, estimator.is_split(layout)
        members, resting = estimator.members(layout), estimator.holdings(layout, [0] * stages)[0]
        recomputed, in_flight, on_host = set(), [], []
        for own, memory, held in zip(members, resting, pattern.held, strict=True):
            room = self._budget - memory.parameters - memory.gradients - memory.optimizer
            chosen, nbytes = _fewest_recomputed({at: work[at] for at in own}, held, chunks, is_split, room)
            recomputed.update(chosen)
            in_flight.append(nbytes)
            on_host.append(max(held)[0] * sum(work[at].offloaded for at in own) // chunks)
        layout = layout._replace(recomputed=frozenset(recomputed))
        memories, update = estimator.holdings(layout, in_flight, on_host)
        if max(each.host for each in memories) > self._host_budget:
            return None
        if (peak := max(each.peak for each in memories)) > self._budget:
            return Sketch(math.inf, peak)
        costs, totals = estimator.costs(layout)[0], [0.0] * stages
        for stage, piece in zip(layout.piece_stages, costs.pieces, strict=True):
            totals[stage] += piece.forward + piece.input_grad + piece.weight_grad
        busy = max(count * total + end for total, end in zip(totals, costs.end_seconds, strict=True))
        # A step crosses every cut twice as the pipeline fills and drains. Later the stages next to a cut
        # wait for its round trip once in each round of microbatches, unless they have other work.
        crossings = (
            2 * sum(costs.transfer_seconds.values()) * (max(1, count / stages) if schedule == "1f1b" else 1)
        )
        return Sketch(busy + pattern.bubble * sum(totals) / stages + crossings + update, peak)

    def _even_layout(self, estimator: Estimator, schedule: str, chunks: int) -> Partition | None:
        groups, piece_stages = estimator.groups, piece_stages_for(schedule, estimator.stages, chunks)
        key = piece_stages, tuple(group.no_cut is None for group in groups)
        if key not in self._cuts and len(piece_stages) <= len(groups):
            chain = Chain(key[1], [group.pin if estimator.stages > 1 else None for group in groups])
            loads = [work.seconds for work in estimator.work]
            starts = best_starts(chain, piece_stages, [loads] * len(piece_stages))
            if starts and chunks > 1:
                starts = CutMoves(chain, loads).levelled(Partition(schedule, piece_stages, starts)).starts
            self._cuts[key] = starts
        starts = self._cuts.get(key)
        return Partition(schedule, piece_stages, starts) if starts else None


def _fewest_recomputed(
    work: dict[int, Work], held: set[tuple[int, int]], chunks: int, is_split: bool, room: int
) -> tuple[list[int], int]:
    """The groups of one stage that it must recompute, or all that it can, and its bytes in flight then."""
    saved = sum(each.saved for each in work.values())
    deferred = sum(each.deferred for each in work.values()) * is_split
    transient = max(each.transient for each in work.values())
    queue = sorted((at for at in work if work[at].droppable), key=lambda at: work[at].droppable)
    chosen: list[int] = []
    while True:
        in_flight = max(forwards * saved + waiting * deferred for forwards, waiting in held) // chunks
        if in_flight + transient <= room or not queue:
            return chosen, in_flight
        chosen.append(queue.pop())
        last = work[chosen[-1]]
        saved, transient = saved - last.droppable, max(transient, last.transient + last.droppable)


def _pattern(name: str, stages: int, chunks: int, microbatches: int) -> _Pattern:
    schedule, held = build_schedule(name, piece_stages_for(name, stages, chunks), microbatches), []
    for order in schedule.orders:
        done: Counter[Kind] = Counter()
        most: dict[int, int] = {}
        for action in order:
            done[action.kind] += 1
            waiting = done[Kind.INPUT_GRAD] - done[Kind.WEIGHT_GRAD]
            forwards = done[Kind.FORWARD] - done[Kind.BACKWARD] - done[Kind.INPUT_GRAD]
            most[waiting] = max(most.get(waiting, 0), forwards)
        held.append({(forwards, waiting) for waiting, forwards in most.items()})
    return _Pattern(simulate(schedule).step_seconds / (3 * chunks) - microbatches, held)
