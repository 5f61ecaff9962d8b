"""Turns a plan file, or a checkpoint's choices, into a partition of this IR's groups."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence

from stagecut.compiler.errors import StagecutError, near_matches
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.ir.cutting import Partition
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.plan_file import JOB_FIELDS, PLACING_FIELDS, SavedPlan
from stagecut.compiler.schedules import parse_schedule, schedules_for


def saved_partition(ir: IR, groups: list[Group], saved: SavedPlan) -> Partition:
    """Every edit is either in the result or refused."""
    _check_model(ir, groups, saved)
    piece_stages = _piece_stages(saved)
    _check_job(ir, saved, max(piece_stages) + 1)
    starts = _starts(groups, saved, piece_stages)
    layout = Partition(_schedule(ir, saved, piece_stages), piece_stages, starts, _recomputed(groups, saved))
    for group, piece in zip(groups, layout.pieces(len(groups)), strict=True):
        if group.no_cut and group.index in starts[1:]:
            raise StagecutError(f"no piece can begin at {group.path}: {group.no_cut}. Choose another cut.")
        if max(piece_stages) > 0 and group.pin not in (None, piece_stages[piece]):
            raise StagecutError(
                f"it puts {group.path} on stage {piece_stages[piece]}, and a pass pinned it to stage "
                f"{group.pin}. Make them agree."
            )
    return layout


def _check_model(ir: IR, groups: list[Group], saved: SavedPlan) -> None:
    name, size = type(ir.modules[""]).__name__, ir.size_of(ir.setting.skeleton.parameters)
    planned = saved.fields["model"], saved.fields.get("parameters", size)
    if planned != (name, size):
        raise StagecutError(
            f"it is for a {planned[0]} of {planned[1]} parameters, and this model is a {name} of {size}. "
            "Make a plan for this model."
        )
    pairs = itertools.zip_longest(saved.fields["groups.path"], (group.path for group in groups))
    for index, (theirs, ours) in enumerate(pairs):
        if theirs != ours:
            raise StagecutError(
                f"its group {index} is {theirs or 'missing'}, and this model's is {ours or 'missing'}. "
                "Use the model, passes and kind of example that it was made with."
            )


def _check_job(ir: IR, saved: SavedPlan, stages: int) -> None:
    for name in JOB_FIELDS:
        ours = getattr(ir.target, name) or (stages if name == "microbatches" else getattr(ir.target, name))
        if name == "microbatches" and not isinstance(ir.target.schedule, str):
            ours = parse_schedule(ir.target.schedule).microbatches
        theirs = saved.fields.get(name, ours)
        if theirs != ours and saved.is_checkpoint:
            raise StagecutError(f"it was made for {name}={theirs!r}, and this job has {name}={ours!r}.")
        if theirs != ours and name in saved.edited:
            raise StagecutError(
                f"{name} was edited to {theirs!r}, but this job has {name}={ours!r}. A plan does not set it: "
                "give the job the same value, or undo the edit."
            )


def _piece_stages(saved: SavedPlan) -> tuple[int, ...]:
    lists = saved.fields["stages.pieces"]
    pairs = sorted((piece, stage) for stage, pieces in enumerate(lists) for piece in pieces)
    if not all(lists) or [piece for piece, _ in pairs] != list(range(len(pairs))):
        raise StagecutError(
            f"its stages have the pieces {lists}. Give each stage at least one, and each number from 0 once."
        )
    return tuple(stage for _, stage in pairs)


def _schedule(ir: IR, saved: SavedPlan, piece_stages: tuple[int, ...]) -> str:
    asked, written = ir.target.schedule, saved.fields["schedule"]
    name = written if asked == "auto" else asked if isinstance(asked, str) else "custom"
    if name != written and (saved.is_checkpoint or "schedule" in saved.edited):
        raise StagecutError(f"its schedule is {written}, and schedule= asks for {name}.")
    if name == "custom" and asked == "auto":
        raise StagecutError("it was made for an order of your own. Pass that order as schedule= again.")
    fitting = schedules_for(piece_stages)
    if name not in fitting and (isinstance(asked, str) or parse_schedule(asked).piece_stages != piece_stages):
        raise StagecutError(
            f"schedule {name} does not fit its pieces, which are on stages {list(piece_stages)}. "
            f"Use {' or '.join(fitting) or 'an order of your own that has them there'}."
        )
    return str(name)


def _starts(groups: list[Group], saved: SavedPlan, piece_stages: tuple[int, ...]) -> tuple[int, ...]:
    """Three fields say where a group is. Those that were edited count, and they must agree."""
    pieces = saved.fields["groups.piece"]
    edited = [name for name in PLACING_FIELDS if name in saved.edited]
    if "groups.piece" in edited or not edited:
        _check_runs(groups, pieces, range(len(piece_stages)), "piece")
    starts = tuple(bisect.bisect_left(pieces, piece) for piece in range(len(piece_stages)))
    views = {
        name: _stages_by_modules(groups, saved.fields[name], piece_stages)
        if name == "stages.modules"
        else [piece_stages[value] if name == "groups.piece" else value for value in saved.fields[name]]
        for name in edited
    }
    for (name, stages), (other_name, others) in itertools.pairwise(views.items()):
        for group, stage, other in zip(groups, stages, others, strict=True):
            if stage != other:
                raise StagecutError(
                    f"{name} puts {group.path} on stage {stage}, and {other_name} on stage {other}. "
                    "Edit only one of them, or make them agree."
                )
    if "groups.piece" in edited or not edited:
        return starts
    return _starts_of_stages(groups, views[edited[0]], piece_stages, starts)


def _check_runs(groups: list[Group], values: Sequence[int], order: Sequence[int], unit: str) -> None:
    runs = [list(run) for _, run in itertools.groupby(groups, lambda group: values[group.index])]
    for run, expected in itertools.zip_longest(runs, order):
        if run is None or values[run[0].index] != expected:
            found = (
                f"{run[0].path} is in {unit} {values[run[0].index]}" if run else f"{unit} {expected} is empty"
            )
            raise StagecutError(
                f"{found}, but the model must run through {unit}s {', '.join(map(str, order))} "
                "in that order, with a group in each. Move only groups next to a cut."
            )


def _starts_of_stages(
    groups: list[Group], stages: list[int], piece_stages: tuple[int, ...], before: tuple[int, ...]
) -> tuple[int, ...]:
    """Where two pieces in a row share a stage, the cut between them stays as near as it can."""
    turns = [(stage, len(list(run))) for stage, run in itertools.groupby(piece_stages)]
    _check_runs(groups, stages, [stage for stage, _ in turns], "stage")
    starts: list[int] = []
    end = 0
    for (stage, count), (_, run) in zip(turns, itertools.groupby(stages), strict=True):
        start, end = end, end + len(list(run))
        if end - start < count:
            raise StagecutError(f"stage {stage} has {count} pieces in a row, and needs a group for each.")
        starts.append(start)
        for left in reversed(range(1, count)):
            starts.append(min(max(before[len(starts)], starts[-1] + 1), end - left))
    return tuple(starts)


def _stages_by_modules(
    groups: list[Group], lists: list[list[str]], piece_stages: tuple[int, ...]
) -> list[int]:
    left, calls = [Counter(paths) for paths in lists], Counter(group.path for group in groups)
    listed = sum(left, Counter[str]())
    for path in [*(listed - calls), *(calls - listed)]:
        if path not in calls:
            raise StagecutError(
                f"stages.modules names {path!r}, which is no group. {near_matches(path, calls)}"
            )
        raise StagecutError(
            f"stages.modules lists {path} {listed[path]} time(s), and the model runs it {calls[path]} "
            "time(s). Move it from one stage's list to another's."
        )
    piece, stages = 0, []
    for group in groups:
        # A module that runs more than once is taken from the nearest piece that has it.
        onward = [*range(piece, len(piece_stages)), *range(piece)]
        piece = next(each for each in onward if left[piece_stages[each]][group.path])
        left[piece_stages[piece]][group.path] -= 1
        stages.append(piece_stages[piece])
    return stages


def _recomputed(groups: list[Group], saved: SavedPlan) -> frozenset[int]:
    paths = [path for paths in saved.fields.get("stages.recomputed", ()) for path in paths]
    blocks = [group for group in groups if group.can_recompute or group.is_recomputed]
    for path in sorted(set(paths) - {group.path for group in blocks}):
        raise StagecutError(
            f"stages.recomputed names {path!r}, which is not a block that can be recomputed. "
            + near_matches(path, [group.path for group in blocks])
        )
    for group in groups:
        if group.is_recomputed and group.path not in paths and "stages.recomputed" in saved.edited:
            raise StagecutError(
                f"stages.recomputed leaves out {group.path}, which an earlier pass or the model itself "
                "recomputes. Change it there, or list it."
            )
    return frozenset(group.index for group in blocks if group.path in paths and not group.is_recomputed)
