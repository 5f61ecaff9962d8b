"""Placing a zero-bubble schedule's W actions by their costs, under its memory bound."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from stagecut.compiler.schedules.actions import Action, Kind, Schedule
from stagecut.compiler.schedules.costs import Costs
from stagecut.compiler.schedules.timeline import NEVER, chain_links, make_tasks, run_timeline

# A W goes into a gap longer than this share of itself. Overfilling a gap delays the next stage, and
# leaving it empty lengthens the tail, so no one share suits all costs.
_GAP_SHARES = (0.0, 0.5, 0.999)


def fit_to_costs(published: Schedule, costs: Costs, limit: int) -> Schedule:
    """The fastest of the published order and a few greedy ones that move only its W actions.

    No stage has more than `limit` forwards whose backward is not yet complete.
    """
    extras = costs.end_seconds or [0.0] * len(published.orders)

    def step_seconds(ends: Sequence[float]) -> float:
        return max(end + extra for end, extra in zip(ends, extras, strict=True))

    best = published
    best_seconds = step_seconds([spans[-1].end for spans in run_timeline(published, costs)])
    floor = step_seconds(_earliest_ends(published, costs))
    for gap_share in _GAP_SHARES:
        if best_seconds <= floor * (1 + 1e-9):
            break
        stages = _fill_gaps(published, costs, limit, gap_share)
        seconds = step_seconds([stage.clock for stage in stages])
        if seconds < best_seconds * (1 - 1e-9):
            best, best_seconds = (
                replace(published, orders=tuple(tuple(stage.order) for stage in stages)),
                seconds,
            )
    return best


def _earliest_ends(schedule: Schedule, costs: Costs) -> list[float]:
    """No stage can end before its first input has come and all its work is done."""
    ends: dict[int, float] = {}
    arrival = 0.0
    for stage, cost in zip(schedule.piece_stages, costs.pieces, strict=True):
        work = schedule.microbatches * (cost.forward + cost.input_grad + cost.weight_grad)
        ends[stage] = ends.get(stage, arrival) + work
        arrival += cost.forward
    return [ends[stage] for stage in sorted(ends)]


@dataclass
class _Stage:
    upcoming: deque[Action]
    order: list[Action] = field(default_factory=list)
    #: The W actions whose I has run, oldest first, with their seconds.
    deferred: deque[tuple[Action, float]] = field(default_factory=deque)
    clock: float = 0.0
    held: int = 0

    def run_deferred(self) -> None:
        action, seconds = self.deferred.popleft()
        self.order.append(action)
        self.clock += seconds
        self.held -= 1


def _fill_gaps(schedule: Schedule, costs: Costs, limit: int, gap_share: float) -> list[_Stage]:
    """Run each W when its stage would otherwise wait or pass the limit, or else at the end."""
    piece_stages = schedule.piece_stages
    tasks = make_tasks(piece_stages, schedule.microbatches, costs, chain_links(len(piece_stages)))
    stages = [
        _Stage(deque(action for action in order if action.kind is not Kind.WEIGHT_GRAD))
        for order in schedule.orders
    ]
    while any(stage.upcoming for stage in stages):
        for stage in stages:
            while stage.upcoming:
                kind, piece, microbatch = stage.upcoming[0]
                task = tasks[piece][kind]
                ready = task.ready(microbatch)
                if ready == NEVER:
                    break
                if kind is Kind.FORWARD and stage.held == limit:
                    stage.run_deferred()
                while stage.deferred and ready - stage.clock > gap_share * stage.deferred[0][1]:
                    stage.run_deferred()
                stage.clock = task.ends[microbatch] = max(stage.clock, ready) + task.seconds
                stage.order.append(stage.upcoming.popleft())
                if kind is Kind.INPUT_GRAD:
                    weight_grad = Action(Kind.WEIGHT_GRAD, piece, microbatch)
                    stage.deferred.append((weight_grad, costs.pieces[piece].weight_grad))
                else:
                    stage.held += 1 if kind is Kind.FORWARD else -1
    for stage in stages:
        while stage.deferred:
            stage.run_deferred()
    return stages
