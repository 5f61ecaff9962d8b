"""Sends and receives, derived from a schedule in one global order.

All actions are put in one sequence by their simulated end, each followed by its transfers, and a stage's
steps are its part of that sequence. Whatever a step waits for comes earlier in the sequence, so nothing
can deadlock. Because the sequence is by end and not by start, a receive lands before the action that
runs while its data is sent: that bounds the look-ahead, and no send queues behind a receive whose data
comes later.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from stagecut.compiler.schedules.actions import Action, Exchange, Kind, Link, Schedule, Transfer
from stagecut.compiler.schedules.checks import check_actions
from stagecut.compiler.schedules.costs import Costs, PieceCost, costs_or_equal
from stagecut.compiler.schedules.deadlock import Instruction, Traffic, check_deadlock, ends_of
from stagecut.compiler.schedules.timeline import chain_links, checked_links, run_timeline

_TICKS_IN_LONGEST_ACTION = 1000


def with_transfers(
    schedule: Schedule, links: Iterable[Link], costs: Costs | None = None
) -> tuple[tuple[Instruction, ...], ...]:
    """Each stage's actions with the exchanges to post between them. All ranks must pass equal arguments."""
    piece_stages = schedule.piece_stages
    training = any(action.kind is not Kind.FORWARD for order in schedule.orders for action in order)
    check_actions(schedule, training=training)
    links = checked_links(links, len(piece_stages))
    traffic = Traffic(piece_stages, links)
    steps: list[list[Instruction]] = [[] for _ in schedule.orders]
    # Only the backward holds a fast stage back. Without one, true costs would let receives pile up.
    for ending in _actions_by_end(schedule, costs if training else None):
        outgoing = {stage: _by_peer(traffic.sends(action), piece_stages) for stage, action in ending.items()}
        for stage, peers in outgoing.items():
            if stage in ending:
                steps[stage].append(ending.pop(stage))
            for peer, sends in peers.items():
                opposing = outgoing[peer].pop(stage, ()) if peer in outgoing else ()
                if opposing and peer in ending:
                    steps[peer].append(ending.pop(peer))
                steps[stage].append(Exchange(sends, opposing))
                steps[peer].append(Exchange(opposing, sends))
    for own in steps:
        _post_awaited_receives_early(own, traffic)
    check_deadlock(steps, links)
    return tuple(map(tuple, steps))


def _post_awaited_receives_early(steps: list[Instruction], traffic: Traffic) -> None:
    """Where a stage expects to wait for data, post the receive one action sooner, in case that one is slow.

    A receive never passes another exchange, so the queue keeps its order and stays free of deadlock.
    """
    actions = [(position, step) for position, step in enumerate(steps) if isinstance(step, Action)]
    for (position, action), (following_position, following) in pairwise(actions):
        awaited, count = traffic.receives(following), 0
        for passed, step in enumerate(steps[position + 1 : following_position], 1):
            if isinstance(step, Action) or step.sends:
                break
            if any(transfer in awaited for transfer in step.receives):
                count = passed
        steps[position : position + count + 1] = [*steps[position + 1 : position + count + 1], action]


def _actions_by_end(schedule: Schedule, costs: Costs | None) -> list[dict[int, Action]]:
    """For each moment, the stages that end an action then, upstream ones first."""
    pieces = len(schedule.piece_stages)
    # The chain implies every other link, and keeps stages in step where no gradient flows.
    timeline = run_timeline(
        schedule, _in_ticks(costs_or_equal(costs, schedule.piece_stages)), chain_links(pieces)
    )
    moments = defaultdict(list)
    for stage, spans in enumerate(timeline):
        for action, _, end in spans:
            depth = action.piece if action.kind is Kind.FORWARD else 2 * pieces - action.piece
            moments[end].append((depth, stage, action))
    return [{stage: action for _, stage, action in sorted(moments[end])} for end in sorted(moments)]


def _in_ticks(costs: Costs) -> Costs:
    """Whole numbers, so that ties are exact, and above zero, so that a stage ends one action at a time."""
    actions = [piece[:3] for piece in costs.pieces]
    longest = max(map(max, actions)) or 1.0

    def ticks(seconds: float) -> int:
        return max(1, round(min(seconds / longest, 1e6) * _TICKS_IN_LONGEST_ACTION))

    return Costs(
        [PieceCost(ticks(forward), ticks(inputs), ticks(weights)) for forward, inputs, weights in actions],
        {link: ticks(seconds) - 1 for link, seconds in costs.transfer_seconds.items()},
    )


def _by_peer(transfers: list[Transfer], piece_stages: tuple[int, ...]) -> dict[int, tuple[Transfer, ...]]:
    """Sends by receiving stage. The nearest piece comes first, since it needs its data soonest."""
    if len(transfers) > 1:
        transfers.sort(key=lambda transfer: transfer.target - transfer.source)
    peers: dict[int, tuple[Transfer, ...]] = {}
    for transfer in transfers:
        peer = piece_stages[ends_of(transfer)[1]]
        peers[peer] = (*peers.get(peer, ()), transfer)
    return peers
