"""The published orders that split the backward: ZB1P, ZB-V and DualPipeV. They assume equal costs."""

from collections import Counter, deque

from stagecut.compiler.schedules.actions import Action, Kind
from stagecut.compiler.schedules.classic import one_f_one_b

_FORWARD, _BACKWARD, _INPUT, _WEIGHT = Kind.FORWARD, Kind.BACKWARD, Kind.INPUT_GRAD, Kind.WEIGHT_GRAD
#: A kind of action and its piece. A W names no piece: it is the oldest one that is due.
_Move = tuple[Kind, int]
_OLDEST_WEIGHT = (_WEIGHT, -1)


def zb1p(stage: int, stages: int, microbatches: int) -> list[Action]:
    """1F1B with each W held back by `stage` microbatches, so every stage peaks as the first does."""
    moves: list[_Move] = []
    for kind, _, index in one_f_one_b(stage, stages, microbatches):
        moves.append((_FORWARD if kind is _FORWARD else _INPUT, stage))
        if kind is _BACKWARD and index >= stage:
            moves.append(_OLDEST_WEIGHT)
    return _number(moves, microbatches)


def zbv(stage: int, stages: int, microbatches: int) -> list[Action]:
    down, up = stage, 2 * stages - 1 - stage
    below = stages - 1 - stage
    padded = max(microbatches, 2 * stages - 1)
    forward_down, forward_up = [(_FORWARD, down)], [(_FORWARD, up)]
    back_down, back_up = [(_INPUT, down), _OLDEST_WEIGHT], [(_INPUT, up), _OLDEST_WEIGHT]
    moves = (
        forward_down * (2 * below + 1)
        + (forward_up + forward_down) * stage
        + (forward_up + back_up) * (below + 1)
        + (forward_down + back_down + forward_up + back_up) * (padded - stages - below)
        + (back_down + forward_up + back_up) * below
        + [(_INPUT, down), (_INPUT, up)] * stage
        + back_down * (below + 1)
    )
    return _number(moves, microbatches)


def dualpipev(stage: int, stages: int, microbatches: int) -> list[Action]:
    down, up = stage, 2 * stages - 1 - stage
    below = stages - 1 - stage
    padded = max(microbatches, 2 * stages)
    forward_down, forward_up = [(_FORWARD, down)], [(_FORWARD, up)]
    back_down, back_up = [(_BACKWARD, down)], [(_BACKWARD, up)]
    draining = [up, down] * (stage + 1)
    moves = (
        forward_down * (2 * below)
        + (forward_down + forward_up) * (stage + 1)
        + [(_INPUT, up), _OLDEST_WEIGHT, *forward_up] * below
        + (forward_down + back_up + forward_up + back_down) * (padded - stages - below)
        + (back_up + forward_up + back_down) * below
        + [(_BACKWARD if turn <= stage else _INPUT, piece) for turn, piece in enumerate(draining)]
        + [_OLDEST_WEIGHT, (_INPUT, down)] * below
    )
    return _number(moves, microbatches)


def _number(moves: list[_Move], microbatches: int) -> list[Action]:
    """Give moves their microbatches and end with the W still due. Dropping padding keeps an order valid."""
    counts: Counter[tuple[bool, int]] = Counter()
    due: deque[Action] = deque()
    order = []
    for kind, piece in moves:
        if kind is _WEIGHT:
            order.append(due.popleft())
            continue
        index = counts[kind is _FORWARD, piece]
        counts[kind is _FORWARD, piece] += 1
        order.append(Action(kind, piece, index))
        if kind is _INPUT:
            due.append(Action(_WEIGHT, piece, index))
    return [action for action in (*order, *due) if action.microbatch < microbatches]
