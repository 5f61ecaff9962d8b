"""The built-in schedules by name, and the placements that each one fits."""

from collections.abc import Sequence

from stagecut.compiler.errors import StagecutError, require_choice, require_count
from stagecut.compiler.schedules import classic, zero_bubble
from stagecut.compiler.schedules.actions import Action, Kind, Schedule
from stagecut.compiler.schedules.costs import Costs, costs_or_equal
from stagecut.compiler.schedules.fitting import fit_to_costs

_ONE, _LOOPED, _V = (
    "one chunk per stage",
    "two or more chunks per stage in a loop",
    "two chunks per stage in a V",
)
_SHAPES = {"gpipe": _ONE, "1f1b": _ONE, "zb1p": _ONE, "interleaved": _LOOPED, "zbv": _V, "dualpipev": _V}
_ORDERS = {
    "gpipe": classic.gpipe,
    "1f1b": classic.one_f_one_b,
    "zb1p": zero_bubble.zb1p,
    "zbv": zero_bubble.zbv,
    "dualpipev": zero_bubble.dualpipev,
}
SCHEDULES = tuple(_SHAPES)
#: Those that compute weight gradients in actions of their own.
SPLIT_BACKWARD = ("zb1p", "zbv", "dualpipev")


def chunks_for(name: str) -> int:
    """The schedule's default number of pieces per stage."""
    require_choice("schedule", name, SCHEDULES)
    return 1 if _SHAPES[name] == _ONE else 2


def piece_stages_for(name: str, stages: int, chunks: int) -> tuple[int, ...]:
    """The stage of each piece."""
    require_choice("schedule", name, SCHEDULES)
    require_count("stages", stages)
    require_count("chunks", chunks)
    placement = _placement(name, stages, chunks)
    if placement is None:
        others = ", ".join(other for other in SCHEDULES if _placement(other, stages, chunks))
        raise StagecutError(
            f"schedule={name!r} does not fit chunks={chunks}: it needs {_SHAPES[name]}. "
            f"Use chunks={chunks_for(name)}, or one of: {others}."
        )
    return placement


def _placement(name: str, stages: int, chunks: int) -> tuple[int, ...] | None:
    down = tuple(range(stages))
    if _SHAPES[name] == _V:
        return down + down[::-1] if chunks == 2 else None
    return down * chunks if (chunks == 1) == (_SHAPES[name] == _ONE) else None


def schedules_for(piece_stages: Sequence[int]) -> list[str]:
    """The names of the schedules that fit a placement."""
    stages = len(set(piece_stages))
    if not stages:
        return []
    chunks = len(piece_stages) // stages
    return [name for name in SCHEDULES if _placement(name, stages, chunks) == tuple(piece_stages)]


def build_schedule(
    name: str, piece_stages: Sequence[int], microbatches: int, costs: Costs | None = None
) -> Schedule:
    """The named schedule for any number of microbatches. Zero-bubble ones are fitted to `costs`."""
    require_choice("schedule", name, SCHEDULES)
    require_count("microbatches", microbatches)
    piece_stages = tuple(piece_stages)
    fitting = schedules_for(piece_stages)
    if name not in fitting:
        fix = f"Use one of: {', '.join(fitting)}." if fitting else "Give an order of your own."
        raise StagecutError(
            f"schedule={name!r} does not fit pieces on stages {list(piece_stages)}: "
            f"it needs {_SHAPES[name]}. {fix}"
        )
    costs = costs_or_equal(costs, piece_stages)
    stages = max(piece_stages) + 1
    chunks = len(piece_stages) // stages
    if name == "interleaved":
        orders = [classic.interleaved(stage, stages, chunks, microbatches) for stage in range(stages)]
    else:
        orders = [_ORDERS[name](stage, stages, microbatches) for stage in range(stages)]
    schedule = Schedule(name, microbatches, piece_stages, tuple(map(tuple, orders)))
    if name == "dualpipev":
        return fit_to_costs(schedule, costs, limit=len(piece_stages) + 1)
    if name in ("zb1p", "zbv"):
        return fit_to_costs(schedule, costs, limit=len(piece_stages))
    return schedule


def forward_only(piece_stages: Sequence[int], microbatches: int) -> Schedule:
    """Forwards alone, for evaluation, on any placement."""
    require_count("microbatches", microbatches)
    stages = len(set(piece_stages))
    if not stages or set(piece_stages) != set(range(stages)):
        raise StagecutError(f"Pieces on stages {list(piece_stages)} leave a stage empty. Number them from 0.")
    orders: list[list[Action]] = [[] for _ in range(stages)]
    # Each microbatch enters at the first tick from which it can pass every piece without waiting.
    booked: dict[tuple[int, int], Action] = {}
    entry = 0
    for index in range(microbatches):
        while any((entry + piece, stage) in booked for piece, stage in enumerate(piece_stages)):
            entry += 1
        for piece, stage in enumerate(piece_stages):
            booked[entry + piece, stage] = Action(Kind.FORWARD, piece, index)
    for (_, stage), action in sorted(booked.items()):
        orders[stage].append(action)
    return Schedule("forward", microbatches, tuple(piece_stages), tuple(map(tuple, orders)))
