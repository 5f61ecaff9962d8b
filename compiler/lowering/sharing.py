"""Finds the calls that talk to each other through Python state.

A call that runs itself does so on one rank, in the middle of a step. Rehearsed Python runs on all ranks,
before the step. So if one call reads what another writes, both must be rehearsed.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from stagecut.compiler.errors import Reason, fix_for
from stagecut.compiler.lowering.arguments import examples, same_value
from stagecut.compiler.lowering.caches import RunWithout, published
from stagecut.compiler.lowering.calls import holds_values
from stagecut.compiler.lowering.doings import differing, numbered
from stagecut.compiler.lowering.hooks import may_interfere
from stagecut.compiler.lowering.local_objects import vary_arrays
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.readers import Readers
from stagecut.compiler.lowering.scribe import Scribe, holds_fakes, is_state
from stagecut.compiler.lowering.script import UNSHARE, USE_RECOMPUTE, Lessons, Line, Script
from stagecut.compiler.lowering.shared_caches import SharedCaches
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.model.skeleton import Skeleton
from stagecut.compiler.python_state.contents import Array, Cache, Draws, as_table
from stagecut.compiler.python_state.holders import Holder
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import counts_items
from stagecut.compiler.structure import tensors_in

_PLAIN = (int, float, bool, str)
_CAPTURE = "Hand the value to the hook or function as an argument, or in a local variable."


class Sharing:
    """Learns from two runs in a row.

    What only the first one changed is a *cache*, which any rank can fill, if no call needs it filled.
    """

    def __init__(
        self, first: Script, second: Script, scribe: Scribe, skeleton: Skeleton, created: set[Holder]
    ) -> None:
        """`created` are the objects that the first run made. Only the second shows what changes them."""
        journal, self._role_of = scribe.journal, scribe.role
        self._script, self._journal, self._skeleton, self._lessons = first, journal, skeleton, first.lessons
        self._created, self._second, seconds = created, second, numbered(second)
        # Nor does the first show that a call empties a place which began empty.
        filled = {each.place for line in first.calls() for each in line.call.changes}
        for key, line in numbered(first).items():
            changes = seconds[key].call.changes if key in seconds else ()
            unseen = filled - {each.place for each in line.call.changes}
            line.call.changes += [each for each in changes if each.holder in created or each.place in unseen]
        #: The places that only the first run changed, and that are no caches.
        self._published: set[Any] = set()
        self._calls, self.differing = first.calls(), differing(first, second)
        later = [each for line in second.calls() for each in line.call.changes]
        self._again = {(each.holder, each.key) for each in later}
        first.written |= {name for each in later for name in each.names}
        self._readers = Readers(first, journal)
        self._caches = SharedCaches(first, self._readers, skeleton)
        self._backward = Reach.of_backward(first.in_backward, first)

    def learn(self, run_without: RunWithout) -> None:
        once = {
            line: [each for each in line.call.changes if (each.holder, each.key) not in self._again]
            for line in self._calls
        }
        self._published = published(self._script, self._second, once, self._readers, run_without)
        for writer in self._calls:
            for change in {(each.holder, each.key): each for each in writer.call.changes}.values():
                self._script.written |= change.names
                if not isinstance(change.holder, Cache) or change.place in self._published:
                    self._learn(writer, change)
                elif self._forgets_draws(writer, change.holder):
                    self._keep_whole(
                        writer, writer, change.names, "its cache forgets results that differ each time"
                    )
                elif not writer.is_in_leaf and self._reads_settings(change.holder):
                    self._caches.learn(writer, change)
        checkpointed = {line: line.call.checkpointed for line in self._second.calls()}
        for line in self._calls:
            checkpointed[line] = [each for each in line.call.checkpointed if each.place in self._published]
        for line, changes in checkpointed.items():
            if again := next(filter(_counts, changes), None):
                name = min(again.names, default="an object")
                cause = f"checkpoint changes {name} a second time"
                self._keep_whole(line, line, {"checkpoint"}, cause, USE_RECOMPUTE)

    def _reads_settings(self, cache: Cache) -> bool:
        """Whether an entry may depend on when it is made, which differs between ranks."""
        function = Reach(self._script, (), [cache.value.__wrapped__])
        return any(isinstance(each, int | float) for each in function.held())

    def _forgets_draws(self, writer: Line, cache: Cache) -> bool:
        """Whether it may lose entries, which nothing can put back, that would not come out the same again."""
        if not (cache.is_small or "cache_clear" in writer.call.names):
            return False
        function = Reach(self._script, (), [cache.value.__wrapped__])
        return any(each.holder is not cache and function.sees(each) for each in writer.call.changes)

    def _learn(self, writer: Line, change: Change) -> None:
        lessons, name = self._lessons, min(change.names, default="an object")
        if isinstance(change.holder, Array):
            vary_arrays(self._script)
            for line in self._script.lines:
                if (
                    line.specialised
                    and _has_view(line, change.holder.value)
                    and not (line.parent and line.parent.is_in_leaf)
                ):
                    cause = f"it reads a tensor's value that follows from {name}, which it writes to"
                    self._keep_whole(writer, line, change.names, cause, "Read the array itself.")
            if isinstance(change.holder.value.base, torch.Tensor) and writer.kind == "module":
                self._keep_whole(
                    writer, self._calls[0], change.names, f"it writes to a tensor through {name}"
                )
        matters = not change.is_log or writer in self.differing or change.place in self._published
        for line in writer.outward() if matters else ():
            line.call.depends_on_state = True
        for line in self._calls:
            if line is not writer and writer.holds(line) and self._is_steered(line, change):
                _rehearse(line, writer, lessons)
        if writer.is_in_leaf and (module := self._journal.configured(change)) is not None:
            self._keep_with_calls_of(module, writer, change.names, name)
        # Made-up values are the same in both runs, and real ones are not.
        follows_values = any(each.call.guesses for each in writer.outward()) and not holds_fakes(change)
        # Whether something else takes the place of None, the audit of the step sees.
        follows_values = follows_values and (change.key is None or change.new.get(change.key) is not None)
        # A call that counts may come back to a change that its second run did not make.
        counts = any(
            (each.holder, each.key) in self._again and is_state(each) for each in writer.call.changes
        )
        is_once = (change.holder, change.key) not in self._again and not (
            counts and _replaces_something(change)
        )
        # A library fills in an attribute at the first use, as torch does for an operator.
        is_lazy = (
            type(change.key) is str and change.key not in change.old and self._journal.is_librarys(change)
        )
        if is_once and (is_lazy or not follows_values) and change.place not in self._published:
            if not self._is_handed_on(writer, change):
                if holds_fakes(change) and not writer.is_in_leaf:
                    self._caches.learn(writer, change)
                return
            if holds_fakes(change) and not writer.is_in_leaf:
                _rehearse(writer, self._calls[0], lessons)
        is_read = self._backward.sees(change) and (matters or self._backward.depends_on(change.names))
        for reader in self._backward_readers(writer, change) if is_read and writer.target != LOSS else ():
            cause = f"it changes {name}, which the backward pass reads"
            self._keep_whole(writer, reader, change.names, cause, _CAPTURE)
        if holds_fakes(change):
            self._learn_of_tensors(writer, change, name)
            if not (_replaces_something(change, _PLAIN) or self._is_counted(writer, change)):
                return
        if matters and writer.kind == "module" and not lessons.opens_state:
            lessons.closed_state = True
            self._keep_whole(writer, writer, change.names, f"it changes {name}")
        elif (
            matters and writer.kind == "module" and not writer.is_in_leaf and self._may_begin_to_talk(writer)
        ):
            _rehearse(writer, self._calls[0], lessons)
        owner = self._journal.owners.get(id(change.holder.value))
        if change.key == "training" and owner is not None and next(owner.buffers(), None) is not None:
            self._keep_whole(
                writer, writer, {"train", "eval"}, "it switches the mode of a module with running statistics"
            )
        if writer.target == LOSS and matters:
            lessons.rehearsed.add(LOSS)
        elif writer.call.changes_arguments and not writer.call.opaque:
            _rehearse(writer, self._calls[0], lessons)
        if (
            matters
            and writer.kind == "module"
            and holds_values(writer.result, writer.arguments)
            and writer.parent
        ):
            _rehearse(writer, writer.parent, lessons)
        for reader in self._calls:
            if reader is not writer and self._readers.may_read(reader, change):
                self._pair(writer, reader, change, name)

    def _is_counted(self, writer: Line, change: Change) -> bool:
        """Whether a call computes with the length of a container of tensors, or a block may begin to."""
        counting = (
            each
            for each in self._calls
            if "len" in each.call.names
            and (each in self.differing or not (each.holds(writer) or each.is_in_leaf or writer.is_in_leaf))
        )
        return change.key is None and any(
            self._readers.may_read(line, change)
            and any(counts_items(code, change.names) for code in line.call.functions)
            for line in counting
        )

    def _keep_with_calls_of(self, module: nn.Module, writer: Line, names: set[str], name: str) -> None:
        """Their recordings have the setting that a leaf left in lowering, whatever it does in a step."""
        members = set(module.children()) if isinstance(module, nn.ModuleList | nn.ModuleDict) else set()
        for line in self._calls:
            if line.kind == "module" and not line.holds(writer) and line.call.callee in {module, *members}:
                cause = f"code in it that needs real values sets {name} of {line.target}"
                self._keep_whole(writer, line, names, cause, UNSHARE)

    def _backward_readers(self, writer: Line, change: Change) -> list[Line]:
        """The calls that must run with the writer. A hook that has a nearer one means that one's entry."""
        others = [
            line
            for line in self._calls
            for each in line.call.changes
            if each.names & change.names and (each.key is None or each.place != change.place)
        ]
        readers = [writer]
        for line in self._calls:
            if line.call.in_backward and self._readers.left_by(line).sees(change):
                around = (each for each in line.outward() if any(map(each.holds, (writer, *others))))
                readers += [line] * next(around, line).holds(writer)
        return readers

    def _is_handed_on(self, writer: Line, change: Change) -> bool:
        """Whether calls go on from each other's change, as blocks do that number themselves."""
        if not (_replaces_something(change) or ("len" in writer.call.names and not writer.is_in_leaf)):
            return False
        others = (each for line in self._calls if line.path != writer.path for each in line.call.changes)
        return any(each.place == change.place for each in others)

    def _may_begin_to_talk(self, line: Line) -> bool:
        """Whether its own state may take it into a branch that changes what other calls name."""
        unseen = self._readers.reach(line).may_change() - self._script.written
        return any(each.call.names & unseen for each in self._calls if each.holds(line) and each is not line)

    def _learn_of_tensors(self, writer: Line, change: Change, name: str) -> None:
        """The graph carries those that are read, so what is left is code that no recording shows."""
        self._learn_of_arguments(writer, change, name)
        for line in self._calls:
            is_unseen = line.target == LOSS and (line.call.opaque or self._lessons.skips_loss)
            if is_unseen and not line.holds(writer) and self._readers.may_read(line, change):
                if not self._only_writes(line, change, True):
                    cause = f"loss= needs real values and may read its {name}"
                    self._keep_whole(writer, line, change.names, cause, "Return it from forward.")
            elif line.target == LOSS and not line.holds(writer) and self._readers.may_read(line, change):
                # Its rehearsal would end at the first value that it reads, and so miss a later term.
                is_cut_short = any(each.guessed for each in self._script.lines[line.index : line.end])
                if is_cut_short and not self._only_writes(line, change, True):
                    self._lessons.rehearsed.add(LOSS)
            elif line.call.guesses and self._may_read_unseen(line, writer, change):
                cause = f"code in it may read {name} in a branch on values"
                self._keep_whole(line, writer, change.names, cause, "Pass the tensor as an argument.")
            elif change.is_log and line.holds(writer) and line is not writer and self._clears(line, change):
                if not _is_in_leaf(writer):
                    _rehearse(writer, line, self._lessons)
                elif self._readers.reach(line).only_fills(change, may_clear=True):
                    cause = f"it clears {name}, which a leaf in it fills"
                    self._keep_whole(line, writer, change.names, cause, UNSHARE)

    def _learn_of_arguments(self, writer: Line, change: Change, name: str) -> None:
        """If a call is also handed such a tensor, no side input shows that it reads it from there."""
        kept = set(map(self._role_of, tensors_in(change.holder.gained(change.old, change.new, change.key))))
        for line in (each for each in self._calls if not (each.holds(writer) or each.kind == "hook")):
            around = [each for each in line.outward() if not each.holds(writer)]
            if all(kept.isdisjoint(each.inputs) for each in around) or not self._readers.may_read(
                line, change
            ):
                continue
            reach = self._readers.reach(line)
            only_writes = _writes(line, change) and not reach.depends_on(change.names)
            if only_writes or reach.only_fills(change, may_clear=True) or line.end <= writer.index:
                continue
            if any(each.call.opaque for each in around):
                cause = f"a call that needs real values may read its {name}"
                self._keep_whole(writer, line, change.names, cause, "Use the tensor that the call is handed.")
            else:
                _rehearse(line, writer, self._lessons)

    def _may_read_unseen(self, line: Line, writer: Line, change: Change) -> bool:
        is_apart = not (line.holds(writer) or writer.holds(line))
        if not (is_apart and self._readers.may_read(line, change)) or self._only_writes(line, change, True):
            return False
        return self._readers.reach(line).depends_on(change.names)

    def _clears(self, line: Line, change: Change) -> bool:
        later = (
            each
            for other in self._second.calls()
            if other.target == line.target
            for each in other.call.changes
        )
        return any(each.holder is change.holder and not each.is_log for each in later)

    def _only_writes(self, line: Line, change: Change, is_closed: bool) -> bool:
        """It adds to the same log, fills a dict that it never looks into, or sets a tensor in its place."""
        if change.key is not None:
            own = (
                each for each in line.call.changes if (each.holder, each.key) == (change.holder, change.key)
            )
            return is_closed and any(map(holds_fakes, own))
        is_table = is_closed and isinstance(change.holder.value, dict)
        return (change.is_log or is_table) and self._readers.reach(line).only_fills(
            change, may_clear=is_table
        )

    def _is_steered(self, line: Line, change: Change) -> bool:
        """Whether a call may read what the code around it changes."""
        inside = [each for each in self._calls if line.holds(each)]
        # One that cannot be opened may add to the same log, and a hook that was set on it may only listen.
        if line.call.opaque and any(_writes(each, change) for each in inside):
            return False
        if line.is_in_leaf and self._only_listens(change):
            return False
        owner, skeleton = self._journal.owners.get(id(change.holder.value)), self._skeleton
        below = skeleton.subtree(line.target) if line.kind == "module" else ()
        return any(skeleton.modules[each] is owner for each in below) or any(
            self._readers.may_read(each, change) for each in inside
        )

    def _only_listens(self, change: Change) -> bool:
        """Or else it is a hook that is there from the first call on, and stays."""
        if (module := self._journal.hooked(change)) is None:
            return False
        changes = (each for line in self._calls for each in line.call.changes if each.place == change.place)
        is_lent = self._lessons.hooks_late or any(change.key in each.old for each in changes)
        hook = change.new.get(change.key) or change.old[change.key]
        return not (is_lent and may_interfere(module, hook, change.holder.value))

    def _pair(self, writer: Line, reader: Line, change: Change, name: str) -> None:
        apart = [
            each
            for line, other in ((writer, reader), (reader, writer))
            for each in line.outward()
            if not each.holds(other)
        ]
        is_closed = any(each.call.opaque for each in apart)
        is_read = reader in self.differing or change.place in self._published
        if not is_read and self._only_writes(reader, change, is_closed):
            return
        are_apart = all(not each.holds(other) for each, other in ((writer, reader), (reader, writer)))
        is_named = isinstance(change.holder, Draws) and change.holder not in self._created
        if is_named and are_apart and all(map(_is_in_leaf, (writer, reader))):
            self._lessons.ties_leaves = True
            return  # Both draw where they run, and no cut falls between them.
        if is_closed:
            cause = f"code in it shares {name} with a call that needs real values"
            self._keep_whole(writer, reader, change.names, cause, UNSHARE)
        else:
            _rehearse(writer, reader, self._lessons)
            _rehearse(reader, writer, self._lessons)

    def _keep_whole(self, line: Line, other: Line, names: set[str], cause: str, fix: str = "") -> None:
        """The innermost module around both, or else the model and the loss function."""
        around = next((each for each in line.outward() if each.holds(other) and each.kind == "module"), None)
        cause = f"{cause} ({line.call.where(names)})"
        reason = Reason.of(cause, fix or fix_for(cause))
        if around is None:
            self._lessons.whole.setdefault(LOSS, reason)
        if not any(each.call.opaque for each in (around or self._calls[0]).outward()):
            self._lessons.whole.setdefault(around.target if around else "", reason)


def _is_in_leaf(line: Line) -> bool:
    return line.parent is not None and line.is_in_leaf


def _has_view(line: Line, array: Any) -> bool:
    values = examples(line.arguments)
    return any(isinstance(each, np.ndarray) and np.may_share_memory(each, array) for each in values)


def _counts(change: Change) -> bool:
    """Whether doing it twice is not the same as doing it once, and it is more than a log."""
    if change.is_log or holds_fakes(change):
        return False
    if change.key is None:
        return not same_value(change.old, change.new)
    return not same_value(change.old.get(change.key), change.new.get(change.key))


def _replaces_something(change: Change, kinds: tuple[type, ...] = (int, float)) -> bool:
    """Whether a value of one of these kinds has given way to another, also in a tuple."""
    old, new = change.old, change.new
    if isinstance(change.holder.value, dict) and change.key is None and isinstance(old, list):
        old, new = as_table(old), as_table(new)
    if isinstance(old, dict):
        pairs = [(old.get(key), new.get(key)) for key in (old if change.key is None else [change.key])]
    else:
        pairs = list(zip(old, new, strict=False)) if isinstance(old, list) else [(old, new)]
    for one, other in pairs:
        if type(one) is type(other) is tuple:
            pairs += zip(one, other, strict=False)
    return any(type(one) is type(other) in kinds and one != other for one, other in pairs)


def _writes(line: Line, change: Change) -> bool:
    return any(each.holder is change.holder for each in line.call.changes)


def _rehearse(line: Line, other: Line, lessons: Lessons) -> None:
    """The call, and those around it that do not also hold the other."""
    for each in line.outward():
        if not each.holds(other) and (each.kind == "module" or each.target == LOSS) and each.target:
            lessons.rehearsed.add(each.target)
