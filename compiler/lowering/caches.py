"""Tells a cache, which any rank can fill for itself, from a value that one call publishes for others.

Both change in the first of two runs only. A third run takes the change back after every call.
"""

from collections.abc import Callable, Mapping
from typing import Any

from stagecut.compiler.lowering.arguments import same_value
from stagecut.compiler.lowering.doings import comparable_value, computations, computing_otherwise, doings
from stagecut.compiler.lowering.readers import Readers
from stagecut.compiler.lowering.scribe import holds_fakes
from stagecut.compiler.lowering.script import Line, Script
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.holders import Holder, Variable
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.timeline import edits_in
from stagecut.compiler.structure import tensors_in

#: Records the model with these changes undone before each call. None if that fails.
RunWithout = Callable[[list[Change]], Script | None]


def published(
    first: Script,
    second: Script,
    once: Mapping[Line, list[Change]],
    readers: Readers,
    run_without: RunWithout,
) -> set[Any]:
    """The places that are no caches, among the changes that each call made `once`."""
    calls, places = first.calls(), set()
    twice = {each.place for line in calls for each in line.call.checkpointed}
    suspects: list[tuple[Change, list[Line]]] = []
    for writer, changes in once.items():
        # Every rank runs the model's own forward.
        others = [] if writer is calls[0] else [each for each in calls if each is not writer]
        # The graph follows tensors, and a number beside them tells for which size they are.
        filled = [each.holder for each in changes if _fills_tensors(each)]
        for change in filter(_can_be_forgotten, changes):
            if readers.journal.is_librarys(change) or any(_is_beside(change.holder, each) for each in filled):
                continue
            if any(change.holder.value is vars(module) for module, _ in first.caches):
                continue
            found = [each for each in others if readers.may_read(each, change)]
            if any(readers.reads_in_backward(each, change) for each in others if not writer.holds(each)):
                places.add(change.place)
            elif found or change.place in twice:
                suspects.append((change, found))
    if not suspects:
        return places
    third, firsts = run_without([change for change, _ in suspects]), doings(first)
    # A call that the first run lacks shared an alike one's recording there.
    unsure = [firsts.get(key, (line,))[0] for key, line in computing_otherwise(third, computations(second))]
    for change, found in suspects:
        is_read = any(readers.reach(each).depends_on(change.names) for each in found)
        is_other = third is None or (is_read and _is_filled_otherwise(third, change))
        if is_other or any(readers.may_read(each, change) for each in unsure):
            places.add(change.place)
    return places


def _is_beside(one: Holder, other: Holder) -> bool:
    return one is other or isinstance(other, Cache) or type(one) is type(other) is Variable


def _fills_tensors(change: Change) -> bool:
    return (
        bool(tensors_in(change.holder.results())) if isinstance(change.holder, Cache) else holds_fakes(change)
    )


def _can_be_forgotten(change: Change) -> bool:
    """Not a new attribute that is None. The audit sees whether something else takes its place."""
    if type(change.key) is str and change.key not in change.old and change.new.get(change.key) is None:
        return False
    return change.holder.can_redo and change.holder.reversible and not isinstance(change.holder, Draws)


def _is_filled_otherwise(script: Script, change: Change) -> bool:
    """Whether a call of this run stored another value in that place, or the change took something away."""
    if isinstance(change.holder.value, list | set) and len(change.new) < len(change.old):
        return True
    stored = {each.key: each.new for each in edits_in([change])}
    again = (each for line in script.calls() for each in line.call.changes if each.place == change.place)
    return any(
        not same_value(comparable_value(each.new), comparable_value(stored.get(each.key, each.new)))
        for each in edits_in(again)
    )
