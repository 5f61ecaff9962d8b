"""Step time, idle share and peak memory of a schedule."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stagecut.compiler.schedules.actions import Action, Kind, Link, Schedule
from stagecut.compiler.schedules.costs import Costs, PieceCost, costs_or_equal
from stagecut.compiler.schedules.timeline import Span, checked_links, run_timeline


@dataclass(frozen=True)
class Simulation:
    step_seconds: float
    #: The share of the step in which each stage does nothing.
    stage_idle_shares: tuple[float, ...]
    #: The most activation and deferred bytes that each stage holds at once.
    peak_bytes: tuple[int, ...]
    #: Each stage's actions with their start and end.
    timeline: tuple[tuple[Span, ...], ...] = field(repr=False)

    @property
    def idle_share(self) -> float:
        return sum(self.stage_idle_shares) / len(self.stage_idle_shares)


def simulate(
    schedule: Schedule, costs: Costs | None = None, links: Iterable[Link] | None = None
) -> Simulation:
    """Play a checked schedule. A transfer delays its receiver but occupies neither stage.

    Without `links` each piece feeds the next.
    """
    costs = costs_or_equal(costs, schedule.piece_stages)
    if links is not None:
        links = checked_links(links, len(schedule.piece_stages))
    timeline = run_timeline(schedule, costs, links)
    stages = list(zip(timeline, costs.end_seconds or [0.0] * len(timeline), strict=True))
    step = max(spans[-1].end + extra for spans, extra in stages)
    busy = [sum(end - start for _, start, end in spans) + extra for spans, extra in stages]
    training = any(action.kind is not Kind.FORWARD for action in schedule.orders[0])
    return Simulation(
        step_seconds=step,
        stage_idle_shares=tuple(max(0.0, 1 - seconds / step) if step else 0.0 for seconds in busy),
        peak_bytes=tuple(_peak_bytes(order, costs.pieces, training) for order in schedule.orders),
        timeline=tuple(map(tuple, timeline)),
    )


def _peak_bytes(order: Sequence[Action], pieces: Sequence[PieceCost], training: bool) -> int:
    if not training:
        return max(pieces[action.piece].activation_bytes for action in order)
    held = peak = 0
    for kind, piece, _ in order:
        cost = pieces[piece]
        if kind is Kind.FORWARD:
            held += cost.activation_bytes
        elif kind is Kind.BACKWARD:
            held -= cost.activation_bytes
        elif kind is Kind.INPUT_GRAD:
            held += cost.deferred_bytes - cost.activation_bytes
        else:
            held -= cost.deferred_bytes
        if held > peak:
            peak = held
    return peak
