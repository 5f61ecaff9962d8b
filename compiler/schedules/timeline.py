"""When each action runs, if every stage starts its next one as soon as the inputs are there."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.schedules.actions import Action, Kind, Link, Schedule
from stagecut.compiler.schedules.costs import Costs, costs_or_equal

NEVER = float("inf")


class Span(NamedTuple):
    action: Action
    start: float
    end: float


def chain_links(pieces: int) -> tuple[Link, ...]:
    """A differentiable link from each piece to the next."""
    return tuple(Link(piece, piece + 1, True) for piece in range(pieces - 1))


def checked_links(links: Iterable[Link], pieces: int) -> tuple[Link, ...]:
    seen: dict[tuple[int, int], Link] = {}
    for link in links:
        if not 0 <= link.source < link.target < pieces:
            raise StagecutError(f"{link} is not valid. A link goes to a later piece, from 0 to {pieces - 1}.")
        if (link.source, link.target) in seen:
            raise StagecutError(
                f"Pieces {link.source} and {link.target} have two links. Merge them into one."
            )
        seen[link.source, link.target] = link
    return tuple(seen.values())


class Task(NamedTuple):
    """One kind of action on one piece, for all microbatches."""

    seconds: float
    #: When it ended for each microbatch. B and I share one list, since either gives the input gradient.
    ends: list[float]
    #: The `ends` of each task that it waits for, with the transfer time from there.
    inputs: list[tuple[list[float], float]]

    def ready(self, microbatch: int) -> float:
        latest = 0.0
        for ends, delay in self.inputs:
            arrival = ends[microbatch] + delay
            if arrival > latest:
                latest = arrival
        return latest


def make_tasks(
    piece_stages: Sequence[int], microbatches: int, costs: Costs, links: Iterable[Link]
) -> list[dict[Kind, Task]]:
    """Each piece's tasks, none of which has run yet."""
    tasks = []
    for cost in costs.pieces:
        seconds = cost.seconds()
        forward = Task(seconds[Kind.FORWARD], [NEVER] * microbatches, [])
        backward = Task(seconds[Kind.BACKWARD], [NEVER] * microbatches, [(forward.ends, 0.0)])
        tasks.append(
            {
                Kind.FORWARD: forward,
                Kind.BACKWARD: backward,
                Kind.INPUT_GRAD: backward._replace(seconds=seconds[Kind.INPUT_GRAD]),
                Kind.WEIGHT_GRAD: Task(
                    seconds[Kind.WEIGHT_GRAD], [NEVER] * microbatches, [(backward.ends, 0.0)]
                ),
            }
        )
    for source, target, differentiable in links:
        local = piece_stages[source] == piece_stages[target]
        delay = 0.0 if local else costs.transfer_seconds.get((source, target), 0.0)
        tasks[target][Kind.FORWARD].inputs.append((tasks[source][Kind.FORWARD].ends, delay))
        if differentiable:
            tasks[source][Kind.BACKWARD].inputs.append((tasks[target][Kind.BACKWARD].ends, delay))
    return tasks


def run_timeline(
    schedule: Schedule, costs: Costs | None = None, links: Iterable[Link] | None = None
) -> list[list[Span]]:
    """Each stage's spans. An order that cannot finish is an error."""
    links = chain_links(len(schedule.piece_stages)) if links is None else links
    costs = costs_or_equal(costs, schedule.piece_stages)
    tasks = make_tasks(schedule.piece_stages, schedule.microbatches, costs, links)
    timeline: list[list[Span]] = [[] for _ in schedule.orders]
    left = sum(map(len, schedule.orders))
    while left:
        before = left
        for order, spans in zip(schedule.orders, timeline, strict=True):
            clock = spans[-1].end if spans else 0.0
            for position in range(len(spans), len(order)):
                action = order[position]
                task = tasks[action.piece][action.kind]
                start = task.ready(action.microbatch)
                if start == NEVER:
                    break
                if start < clock:
                    start = clock
                clock = task.ends[action.microbatch] = start + task.seconds
                spans.append(Span(action, start, clock))
                left -= 1
        if left == before:
            raise StagecutError(_describe_stall(schedule, timeline, tasks))
    return timeline


def _describe_stall(schedule: Schedule, timeline: list[list[Span]], tasks: list[dict[Kind, Task]]) -> str:
    waits = []
    for stage, (order, spans) in enumerate(zip(schedule.orders, timeline, strict=True)):
        if len(spans) == len(order):
            continue
        action = order[len(spans)]
        inputs = tasks[action.piece][action.kind].inputs
        awaited = [
            f"{other} on stage {schedule.piece_stages[other.piece]}"
            for other_order, other_spans in zip(schedule.orders, timeline, strict=True)
            for other in other_order[len(other_spans) :]
            if other.microbatch == action.microbatch
            and any(tasks[other.piece][other.kind].ends is ends for ends, _ in inputs)
        ]
        waits.append(f"  stage {stage} stops at {action}, which needs {' and '.join(awaited)}")
    return "\n".join(
        [f"Schedule {schedule.name!r} cannot finish:", *waits, "Move each action after what it needs."]
    )


def serial_order(schedule: Schedule) -> tuple[Action, ...]:
    """All stages' actions in one valid order, for running them in one process."""
    spans = [span for spans in run_timeline(schedule) for span in spans]
    return tuple(span.action for span in sorted(spans, key=lambda span: span.start))
