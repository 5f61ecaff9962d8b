"""Finds the calls that talk to each other through Python state.

A call that runs itself does so on one rank, in the middle of a step. Rehearsed Python runs on all ranks,
before the step. So if one call reads what another writes, both must be rehearsed.
"""

from collections import Counter
from typing import Any

from stagecut.compiler.lowering.arguments import is_array, leaves
from stagecut.compiler.lowering.holders import Array, Cache, Draws
from stagecut.compiler.lowering.journal import Change, Journal, is_global_generator
from stagecut.compiler.lowering.scribe import holds_fakes
from stagecut.compiler.lowering.script import LOSS, Lessons, Line, Script
from stagecut.compiler.lowering.skeleton import Skeleton
from stagecut.compiler.structure import Given


def learn_sharing(
    first: Script, second: Script, journal: Journal, skeleton: Skeleton, lessons: Lessons
) -> None:
    """From two runs in a row. What only the first one changed is a cache, which any rank fills for itself."""
    again = {(each.holder, each.key) for line in second.calls() for each in line.call.changes}
    calls, differing = first.calls(), _differing(first, second)
    for writer in calls:
        for change in {(each.holder, each.key): each for each in writer.call.changes}.values():
            first.written |= change.names
            if isinstance(change.holder, Cache):
                continue
            if isinstance(change.holder, Array):
                _vary_arrays(first, lessons)
            for line in calls:
                if line is not writer and writer.holds(line):
                    if _is_steered(line, change, calls, journal, skeleton):
                        _rehearse(line, writer, lessons)
                    if line.call.late_names & change.names:
                        _too_late(writer, change, lessons)
            if writer.call.late_names & change.names:
                _too_late(writer, change, lessons)
            if not change.is_log or writer in differing:
                for line in writer.outward():
                    line.call.depends_on_state = True
            if (change.holder, change.key) in again and not holds_fakes(change):
                _learn_readers(writer, change, calls, differing, lessons)
    first.written |= {name for line in second.calls() for each in line.call.changes for name in each.names}


def _is_steered(line: Line, change: Change, calls: list[Line], journal: Journal, skeleton: Skeleton) -> bool:
    """Whether a call may read what the code around it changes."""
    inside = [each for each in calls if line.holds(each)]
    if line.call.opaque:
        # It cannot be opened. It only adds to the same log, or a hook that was set on it only listens.
        writes_too = any(each.holder is change.holder for call in inside for each in call.call.changes)
        if writes_too or isinstance(change.key, int):
            return False
    owner = journal.owners.get(id(change.holder.value))
    if line.kind == "module" and any(
        skeleton.modules[each] is owner for each in skeleton.subtree(line.target)
    ):
        return True
    return any(_may_read(each, change) for each in inside)


def _may_read(line: Line, change: Change) -> bool:
    """A call that writes to another place of the same name means its own."""
    places = {each.holder for each in line.call.changes if each.names & change.names}
    return bool(line.call.names & change.names) and (not places or change.holder in places)


def _learn_readers(
    writer: Line, change: Change, calls: list[Line], differing: set[Line], lessons: Lessons
) -> None:
    if writer.target == LOSS and not writer.call.opaque and (writer in differing or not change.is_log):
        lessons.rehearsed.add(LOSS)
    if writer.call.changes_arguments and not writer.call.opaque:
        _rehearse(writer, calls[0], lessons)
    is_global = is_global_generator(change.holder.value)
    for reader in calls:
        if writer.holds(reader) or not _may_read(reader, change):
            continue
        is_needed = not is_global and (reader in differing or isinstance(change.holder, Draws))
        if (
            not is_needed
            and change.is_log
            and any(each.holder is change.holder for each in reader.call.changes)
        ):
            continue
        if is_needed or not any(each.call.opaque for line in (writer, reader) for each in line.outward()):
            _rehearse(writer, reader, lessons)
            _rehearse(reader, writer, lessons)


def _rehearse(line: Line, other: Line, lessons: Lessons) -> None:
    """The call, and those around it that do not also hold the other."""
    for each in line.outward():
        if not each.holds(other) and (each.kind == "module" or each.target == LOSS) and each.target:
            lessons.rehearsed.add(each.target)


def _too_late(writer: Line, change: Change, lessons: Lessons) -> None:
    name = min(change.names)
    lessons.whole.setdefault(writer.path, f"a tensor hook reads {name}, which its next call changes")


def _differing(first: Script, second: Script) -> set[Line]:
    """The calls of the first run whose own Python did something else in the second."""
    ours, theirs = _doings(first), _doings(second)
    return {line for key, (line, done) in ours.items() if key not in theirs or theirs[key][1] != done}


def _doings(script: Script) -> dict[Any, tuple[Line, list[Any]]]:
    done: dict[Line, list[Any]] = {line: [] for line in script.calls()}
    for line in script.lines:
        if line.parent:
            done[line.parent].append((line.site[1:], _numbers(line.arguments)))
    seen: Counter[Any] = Counter()
    found = {}
    for line in done:
        seen[line.target] += 1
        found[line.target, seen[line.target]] = line, done[line.call.original or line]
    return found


def _numbers(layout: Any) -> list[Any]:
    values = [each.example if isinstance(each, Given) else each for each in leaves(layout)]
    return [each for each in values if isinstance(each, int | float)]


def _vary_arrays(script: Script, lessons: Lessons) -> None:
    script.writes_arrays = True
    for line in script.lines:
        values = [*leaves(line.arguments), *(role.outside for role in line.inputs)]
        if not lessons.varying[line.site] and any(map(is_array, values)):
            lessons.varying[line.site] += 1
