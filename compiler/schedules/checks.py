"""Reading a user's schedule, and checking anyone's."""

import re
from collections.abc import Iterable, Sequence

from stagecut.compiler.errors import StagecutError, require_count
from stagecut.compiler.schedules.actions import Action, Kind, Schedule
from stagecut.compiler.schedules.timeline import run_timeline

_ACTION = re.compile(r"([0-9]{1,9})([FBIW])([0-9]{1,9})")


def parse_schedule(orders: Sequence[str | Iterable[str | Action]], name: str = "custom") -> Schedule:
    """A checked schedule from one order per stage, such as "0F0 0F1 0B0 0B1" (piece, kind, microbatch)."""
    if isinstance(orders, str) or not isinstance(orders, Sequence) or not orders:
        raise StagecutError(
            f'{orders!r} is not a schedule. Give a list with one order per stage: ["0F0 0B0"].'
        )
    parsed = tuple(_parse_order(order, stage) for stage, order in enumerate(orders))
    stage_of: dict[int, int] = {}
    for stage, order in enumerate(parsed):
        for action in order:
            stage_of.setdefault(action.piece, stage)
    for piece in range(len(stage_of)):
        if piece not in stage_of:
            raise StagecutError(
                f"Schedule {name!r} has piece {max(stage_of)} but no piece {piece}. "
                "Number the pieces from 0 without gaps."
            )
    microbatches = 1 + max(action.microbatch for order in parsed for action in order)
    schedule = Schedule(name, microbatches, tuple(stage_of[piece] for piece in sorted(stage_of)), parsed)
    check_schedule(schedule)
    return schedule


def _parse_order(order: str | Iterable[str | Action], stage: int) -> tuple[Action, ...]:
    words = order.replace(",", " ").split() if isinstance(order, str) else order
    actions = []
    for word in words if isinstance(words, Iterable) else [words]:
        match = _ACTION.fullmatch(str(word))
        if match is None:
            raise StagecutError(
                f"{word!r} on stage {stage} is not an action. "
                "Write the piece, one of F, B, I and W, and the microbatch, as in 0F3."
            )
        actions.append(Action(Kind(match[2]), int(match[1]), int(match[3])))
    if not actions:
        raise StagecutError(f"Stage {stage} has no actions. Give every stage at least one piece.")
    return tuple(actions)


def check_schedule(schedule: Schedule, *, training: bool = True) -> None:
    """Refuse a schedule that is incomplete or cannot finish. Without `training` it has only forwards."""
    check_actions(schedule, training=training)
    run_timeline(schedule)


def check_actions(schedule: Schedule, *, training: bool) -> None:
    """Every action is there exactly once, on its piece's stage."""
    name, piece_stages = schedule.name, schedule.piece_stages
    require_count("microbatches", schedule.microbatches)
    if not piece_stages or set(piece_stages) != set(range(len(schedule.orders))):
        raise StagecutError(
            f"Schedule {name!r} has orders for {len(schedule.orders)} stages, but its pieces are on stages "
            f"{list(piece_stages)}. Give every stage one order and at least one piece."
        )
    letters: dict[tuple[int, int], str] = {}
    for stage, order in enumerate(schedule.orders):
        for action in order:
            kind, piece, microbatch = action
            seen, letter = letters.get((piece, microbatch), ""), kind.value
            if not (0 <= piece < len(piece_stages) and 0 <= microbatch < schedule.microbatches):
                fault = (
                    f"but only {len(piece_stages)} pieces and {schedule.microbatches} microbatches. Remove it"
                )
            elif piece_stages[piece] != stage:
                fault = (
                    f"on stage {stage}, but piece {piece} is on stage {piece_stages[piece]}. Move it there"
                )
            elif letter in seen:
                fault = "twice. Remove one"
            elif not training and kind is not Kind.FORWARD:
                fault = "but is not for training. Keep only the forwards"
            else:
                letters[piece, microbatch] = seen + letter
                continue
            raise StagecutError(f"Schedule {name!r} has {action} {fault}.")
    for piece in range(len(piece_stages)):
        for microbatch in range(schedule.microbatches):
            seen = letters.get((piece, microbatch), "")
            if seen not in (("FB", "FIW") if training else ("F",)):
                _check_complete(name, piece, microbatch, seen)


def _check_complete(name: str, piece: int, microbatch: int, letters: str) -> None:
    halves = [letter for letter in "IW" if letter in letters]
    if halves and "B" in letters:
        raise StagecutError(
            f"Schedule {name!r} has both {piece}B{microbatch} and {piece}{halves[0]}{microbatch}. "
            "Use either B, or I and then W."
        )
    for letter in "FIW" if halves else "FB":
        if letter not in letters:
            raise StagecutError(
                f"Schedule {name!r} lacks {piece}{letter}{microbatch}. "
                "Each piece and microbatch needs F, and to train either B, or I and then W."
            )
