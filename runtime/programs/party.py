"""A *party* is the code that one piece runs in its forward pass, or in its backward pass.

Parties run on other ranks or in another order than in the plain model.
"""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stagecut.compiler.schedules import Action, Exchange, Kind


class Party(NamedTuple):
    piece: int
    is_backward: bool = False


#: The hooks that only observe, and what runs once before the whole step.
OBSERVERS, EARLY = Party(-1), Party(-2)


def are_apart(parties: Iterable[Party], in_turns: Callable[[int], bool]) -> bool:
    """Whether they may not run in the plain model's order. `in_turns` is `runs_in_turns` for the step."""
    return len({Party(each.piece) if in_turns(each.piece) else each for each in parties}) > 1


def runs_in_turns(steps: Iterable[Action | Exchange], piece: int) -> bool:
    """Whether the piece ran here, and each of its backward passes before its next forward pass."""
    kinds = [each.kind for each in steps if isinstance(each, Action) and each.piece == piece]
    forward = [each is Kind.FORWARD for each in kinds if each is not Kind.WEIGHT_GRAD]
    return bool(forward) and not any(map(operator.and_, forward, forward[1:]))
