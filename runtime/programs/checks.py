"""Checks, before a step, that a program still does what the model's Python would do."""

import enum
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.interpreter import runs_as_graph
from stagecut.compiler.graph.dataflow import Flow, nested
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.graph.primitives import carry_of, keep
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.lowering.calls import holds_numbers, holds_values
from stagecut.compiler.lowering.outcome import Outcome
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.rehearsal import Rehearsal
from stagecut.compiler.lowering.retrial import Retrial
from stagecut.compiler.lowering.script import Line
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.partition.pieces import Piece
from stagecut.compiler.python_state.holders import cell_value, identical
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import ASSIGNS
from stagecut.compiler.python_state.parts import attributes_of
from stagecut.compiler.structure import Given
from stagecut.runtime.batches import Microbatch, checksum, digest
from stagecut.runtime.programs.block_settings import BlockSettings
from stagecut.runtime.programs.library_settings import LibrarySettings
from stagecut.runtime.programs.parties import Parties
from stagecut.runtime.programs.recounts import TargetSettings, leaf_that_hides
from stagecut.runtime.programs.state_uses import StateUses
from stagecut.runtime.programs.trained_tensors import TrainedTensors

#: A loss function that runs itself, and has taken another way so often, is no longer rehearsed.
_RESTLESS = 3
#: The same for blocks. The shapes of their results are still checked on every call.
_RESTLESS_BLOCKS = 6


class Check:
    """Decides which calls of one program a rehearsal goes into, and runs rehearsals."""

    def __init__(self, ir: IR, pieces: list[Piece], is_sharded: bool, is_alone: bool) -> None:
        self.script, self._objective, self._lessons = (
            ir.lowered.script,
            ir.setting.objective,
            ir.setting.lessons,
        )
        self._skeleton = ir.setting.skeleton
        by_piece = {piece.index: list(_run_by_themselves(piece.nodes)) for piece in pieces}
        self._by_itself = {line for lines in by_piece.values() for line in lines}
        self.parties = Parties(ir, pieces, by_piece, is_sharded, is_alone)
        self.uses = StateUses(self.script, pieces, by_piece)
        #: The containers that those calls were seen to change, as places.
        self.spared = {
            change.place
            for line in self._by_itself
            for each in self.script.lines[line.index : line.end]
            for change in (each.call.changes if each.call else ())
            if change.key is None
        }
        # A value that every piece computes for itself is one only while it draws and changes nothing.
        self._rematerialised = {
            call.line for node in Flow(ir.graph).rematerialised if (call := info(node).call)
        }
        self._computes = False
        self._keepers = {
            node.args[0]: piece.index
            for piece in pieces
            for node in nested(piece.nodes)
            if node.target is keep
        }
        #: In place of rehearsals, for library code that cannot be rehearsed: its objects, and its batch.
        self._fallback: tuple[Journal, Any] | None = None
        self.direct(follow_leaks=False)
        self._settings: list[Any] = [BlockSettings(self.script), LibrarySettings(self.script, self._skeleton)]
        self._settings += [] if is_alone else [TrainedTensors(self.script)]
        targets = ir.lowered.targets if self._objective.targets is None else None
        #: The leaf that makes the counted labels, if no rehearsal sees that.
        self.hides_targets = targets and leaf_that_hides(targets, self.script)
        if targets and self.hides_targets:
            self._settings.append(TargetSettings(targets, self.script))

    def direct(self, follow_leaks: bool) -> None:
        """With `follow_leaks`, also into blocks that leave values for their callers by the side."""
        script, calls = self.script, self.script.calls()
        borrowed: set[Line] = set()
        around: set[Line] = set()
        while True:
            opened: set[Line | None] = {None}
            shared = []
            for line in calls:
                call = line.call
                call.runs_itself = line in self._by_itself
                is_open = line.parent in opened and (not call.runs_itself or line in self._rematerialised)
                is_open = (is_open and not call.opaque) or line in borrowed
                is_met = line.parent is None or line.parent.call.entered
                call.entered = is_met and (is_open or line in around or self._must_enter(line, follow_leaks))
                if call.entered and call.original:
                    call.entered = False
                    shared.append(line)
                elif is_open or call.absent:
                    opened.add(line)
            originals = {line.call.original for line in shared} - borrowed
            if not originals:
                break
            borrowed.update(filter(None, originals))
            around = {each for line in borrowed for each in line.outward()}
        met = [line for line in calls if line.parent is None or line.parent.call.entered]
        entered = [line for line in met if line.call.entered]
        script.cued = {line.target for line in met if line.kind == "module"}
        self.watched = any(
            line.call.names or (line.kind == "function" and not line.call.absent) for line in entered
        )
        #: The user's code that only rehearsals run, and the names in it.
        self.glue = [
            line
            for line in entered
            if line.call.names and not any(each.call.runs_itself for each in line.outward())
        ]
        inside = set(script.calls_in(self._by_itself))
        script.of_leaves = {each for line in inside for each in line.call.assigns}
        script.of_leaves -= {each for line in calls if line not in inside for each in line.call.assigns}
        self.glue_names = {name for line in self.glue for name in line.call.names}
        # The user's code may call any module's `forward` directly. A library's leaves the skipped ones alone.
        skipped = (
            [] if self.watched else [line for line in met if line.kind == "module" and not line.call.entered]
        )
        hidden = {each for line in skipped for each in self._skeleton.subtree(line.target)}
        hidden -= {line.target for line in entered}
        script.exposed = [module for path, module in script.modules.items() if path not in hidden]
        self._lines = [line for line in script.lines if line.parent is None or line.parent.call.entered]
        given = (each for line in self._lines if self.watched for each in leaves(line.arguments))
        self._arrays = [(each, each.shape) for each in given if isinstance(each, np.ndarray)]
        # What one call's recording stands for is right while the others' attributes stay as they are.
        paths = {each for line in shared for each in self._skeleton.subtree(line.target)}
        self._alike = {path: attributes_of(script.modules[path]) for path in paths}

    def _must_enter(self, line: Line, follow_leaks: bool) -> bool:
        call = line.call
        if line.target == LOSS:
            return self._lessons.loss_changes < _RESTLESS and not self._lessons.skips_loss
        if line.kind == "function" or (follow_leaks and call.leaks):
            return True
        lessons = self._lessons
        follows = lessons.follows_blocks and lessons.block_changes < _RESTLESS_BLOCKS
        if follows and line.kind == "module" and call.all_names and not call.opaque:
            return True
        if self._may_leave_something(line):
            return True
        is_pure = any(role.pure for role in line.results)
        tells = holds_values(line.result, line.arguments) if call.all_names else holds_numbers(line.result)
        is_followed = call.counts_targets or line.target in lessons.followed
        return not call.opaque and (line.varies or is_pure or tells or is_followed)

    def _may_leave_something(self, line: Line) -> bool:
        """Whether it has code, perhaps in a branch not yet taken, that sets what its callers name."""
        names = line.call.all_names | (Reach.of(line, self.script).names if line.call.names else set())
        assigned = {name[1:] for name in names if name.startswith(ASSIGNS)}
        if not assigned or line.call.opaque:
            return False
        if ASSIGNS in names:
            assigned |= names & self.script.containers
        return not assigned.isdisjoint(self.script.names_outside(line))

    def run(self, microbatch: Microbatch) -> Outcome:
        if self._fallback:
            journal, signature = self._fallback
            same = signature == microbatch.exact_signature and not journal.changes()
            return Outcome(
                Journal(self.script.authors), problem=None if same else "an attribute or argument changed"
            )
        if problem := next(filter(None, (each.problem() for each in self._settings)), None):
            return Outcome(Journal(self.script.authors), problem=problem)
        if any(each.shape != shape for each, shape in self._arrays):
            return Outcome(Journal(self.script.authors), problem="an array was resized")
        modules = self.script.modules
        if unlike := {
            path for path, old in self._alike.items() if not identical(old, attributes_of(modules[path]))
        }:
            self._lessons.unlike |= unlike
            return Outcome(Journal(self.script.authors), problem=f"an attribute of {min(unlike)} changed")
        outcome = Rehearsal(self.script, self.watched, self._computes).run(self._objective, microbatch.value)
        if outcome.caches and not outcome.problem:
            self._computes = True
            outcome = Rehearsal(self.script, self.watched, True).run(self._objective, microbatch.value)
        if not outcome.problem and (alias := self.uses.new_alias(outcome.state)):
            outcome.journal.undo()
            outcome.note(alias)
        for given, piece in self._keepers.items():
            if carry := carry_of(outcome.given.get(given)):
                carry.piece = piece
        return outcome

    def require_plain(self, microbatch: Microbatch) -> None:
        """A step has copies of the batch's tensors, without their gaps and attributes."""
        for tags in filter(None, map(vars, microbatch.tensors)):
            if named := tags.keys() & self.script.lines[0].call.all_names:
                raise StagecutError(
                    f"A tensor of the batch has the attribute {min(named)}, which the model names, and a "
                    "step has only a copy without it. Pass that value in the batch."
                )
        for place, source in self.script.must_be_dense.items():
            if not microbatch.tensors[place].is_contiguous():
                raise StagecutError(
                    f"What the model does ({source}) depends on how a tensor of the batch lies in memory. "
                    "This one is not contiguous, and a step has only a contiguous copy. Pass `.contiguous()`."
                )

    def retry(
        self, microbatch: Microbatch, audited: list[Change], changes: list[Change], from_the_start: bool
    ) -> list[Any]:
        """What the glue asks for if the calls that run themselves make these changes."""
        asked = Retrial(self.script, self._computes, audited, changes, from_the_start).arguments(
            self._objective, microbatch.value
        )
        return [repr(list(map(_described, call))) for call in asked]

    def fall_back(self, microbatch: Microbatch) -> None:
        modules = [self.script.modules[line.path] for line in self.script.calls() if line.call.entered]
        self._fallback = self.script.journal(*modules, deep=True), microbatch.exact_signature

    def shape_digest(self) -> int:
        """Equal on ranks whose own Python takes the same way. A cache may be full on one and not another."""
        lines = self._lines if self.watched else []
        own = [
            line for line in lines if not any(each.call and each.call.runs_itself for each in line.outward())
        ]
        return digest([line.site[2] for line in own if any(not role.pure for role in line.results)])

    def value_digest(self, outcome: Outcome, in_full: bool) -> int:
        """Equal on ranks whose Python has the same numbers. An integer may be a device, which differs."""
        values: list[Any] = []
        for line in self._lines:
            is_own = not (line.parent and any(each.call.runs_itself for each in line.parent.outward()))
            # A cache may be full on one rank and not on another.
            if is_own and (in_full or not all(role.pure for role in line.results)):
                found = leaves(line.arguments)
                values += [
                    outcome.given.get(each, each.example) if isinstance(each, Given) else each
                    for each in found
                ]
                outside = [role for role in line.inputs if role.outside is not None and not role.carry]
                values += [outcome.given.get(role.given, role.outside) for role in outside]
        return digest([_plain(each) for each in values if in_full or isinstance(each, float)])


def _run_by_themselves(nodes: Iterable[fx.Node]) -> Iterator[Line]:
    present = set(nodes)
    for node in present:
        if call := info(node).call:
            if runs_as_graph(node, present):
                yield from _run_by_themselves(call.body.nodes)
            elif call.line:
                yield call.line


def _described(value: Any, depth: int = 3) -> Any:
    """What a callee could tell it by, though it may be made anew for each call."""
    if isinstance(value, str | enum.Enum):
        return value
    if isinstance(value, torch.Tensor | torch.nn.Module | np.ndarray | np.number | int | float):
        return _plain(value)
    if isinstance(value, types.FunctionType) and depth:
        held = (*map(cell_value, value.__closure__ or ()), *(value.__defaults__ or ()))
        parts = (each for each in held if isinstance(each, int | float | str | types.FunctionType))
        return value.__qualname__, [_described(each, depth - 1) for each in parts]
    fields = [each for each in getattr(value, "__dict__", {}).values() if isinstance(each, int | float | str)]
    return getattr(value, "__qualname__", None) or fields


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return checksum(value) if value.is_cpu and not isinstance(value, torch.nn.Parameter) else None
    if isinstance(value, np.ndarray | np.number):
        return value.tobytes()
    return value if isinstance(value, int | float) else None
