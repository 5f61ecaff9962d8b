"""Chooses the program for each microbatch of a step, and lowers the model where none is right."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Self

from stagecut.compiler.errors import LoweringError, StagecutError
from stagecut.compiler.lowering.expressions import guards_hold
from stagecut.compiler.lowering.outcome import Outcome
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.python_state.contents import Draws
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.timeline import Moments, Timeline
from stagecut.compiler.schedules import Action, Exchange, Kind
from stagecut.runtime.batches import Microbatch, digest
from stagecut.runtime.programs.aliases import Aliases
from stagecut.runtime.programs.audit import Audit
from stagecut.runtime.programs.checks import Check
from stagecut.runtime.programs.leftovers import Leftovers
from stagecut.runtime.programs.party import Party, runs_in_turns
from stagecut.runtime.programs.recounts import Recount, require_right_weights
from stagecut.runtime.programs.state_uses import contested, require_one_place
from stagecut.runtime.programs.unseen_draws import DrawWatch
from stagecut.runtime.programs.variants import Variant, Variants

#: Each lowering makes some more values inputs of the graph, at least those of one more level of calls.
_MAX_ATTEMPTS = 16
#: What goes around each forward and backward pass.
AroundActions = Callable[[Action], contextlib.AbstractContextManager[None]]
_Checked = tuple[Variant, Outcome]


class _Outdated(Exception):
    """What has been learned makes the programs wrong that earlier microbatches were given."""


class Choice:
    """Rehearses the microbatches in order. If the step is then refused, what that changed is undone."""

    def __init__(self, variants: Variants, with_loss: bool) -> None:
        self._variants, self._with_loss, self._lessons = variants, with_loss, variants.lessons
        self._mode: Hashable = None
        self._done: list[Outcome] = []
        #: Rehearsals that would go the same way again, by key and by the microbatch's Python values.
        self._steady: dict[Hashable, list[_Checked]] = {}
        #: Why a new program did not fit, why the step was lowered, and how the closest old program failed.
        self._problem: str | None = None
        self._cause: str | None = None
        self._failed: Outcome | None = None
        self._to_audit: dict[Check, list[tuple[Outcome, Microbatch]]] = {}
        self._recounts: list[Recount] = []
        #: Whether what the rehearsals print or send is dropped.
        self.is_muted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        if error:
            self._undo()
        else:
            for outcome in () if self.is_muted else self._done:
                outcome.output.release()
            for each in self._variants.authors.lookaheads.values():
                each.commit()
            self._variants.recurrence.note_step(self._cause)

    def changes(self) -> list[Change]:
        """What the rehearsals have changed for good, in order."""
        return [change for outcome in self._done for change in outcome.changes]

    def known(self, microbatches: list[Microbatch]) -> list[Variant] | None:
        """Without lowering."""
        self._mode = self._variants.mode()
        found = []
        for each in microbatches:
            if (checked := self._find(each)) is None:
                return None
            found.append(checked)
        return self._recounted(microbatches, self._bound(found)) if self._fit_together(found) else None

    def built(self, microbatches: list[Microbatch]) -> list[Variant]:
        """Starts over, and lowers where it has to."""
        while True:
            self._undo()
            for found_before in self._to_audit.values():
                found_before[:] = [each for each in found_before if not each[0].has_effects]
            try:
                found = [self._find(each) or self._lower(each) for each in microbatches]
            except _Outdated:
                self._steady.clear()
                continue
            if self._fit_together(found):
                return self._recounted(microbatches, self._bound(found))

    @contextlib.contextmanager
    def audited(self, steps: Sequence[Action | Exchange]) -> Iterator[AroundActions]:
        """Goes around the step, which this process runs in this order."""
        checks = list(self._to_audit)
        places = {id(each): place for place, each in enumerate(self._done)}
        audits = [
            Audit(check, outcome, microbatch, self._done[places.get(id(outcome), len(places)) + 1 :])
            for check, found in self._to_audit.items()
            for outcome, microbatch in (found if check.glue else ())
        ]
        self._to_audit, self._steady, self._done = {}, {}, []
        trains = any(isinstance(each, Action) and each.kind is not Kind.FORWARD for each in steps)
        for check in checks:
            check.parties.begin(trains)
        leftovers = Leftovers(check.parties.kept_for_backward for check in checks if trains)
        draws, in_turns = (
            DrawWatch(check.parties.draws for check in checks),
            functools.partial(runs_in_turns, steps),
        )

        watches = list(filter(None, (check.parties.around for check in checks)))

        @contextlib.contextmanager
        def watched(action: Action) -> Iterator[None]:
            with leftovers.around(action), draws.around(action), contextlib.ExitStack() as stack:
                party = Party(action.piece, action.kind is not Kind.FORWARD)
                for around in (each for program in watches for each in program.get(party, ())):
                    stack.enter_context(around())
                yield

        try:
            yield leftovers.around if draws.is_idle and not watches else watched
        except (RuntimeError, LookupError):
            # State that two parties share is the likelier cause, and its message has a fix.
            for check in checks:
                check.parties.verify_passing(in_turns)
            raise
        leftovers.verify()
        draws.verify(in_turns)
        for audit in audits:
            audit.verify()
        for check in checks:
            check.parties.verify(in_turns)
        require_right_weights(self._recounts, self._variants.has_replicas)

    def _fit_together(self, found: list[_Checked]) -> bool:
        """Otherwise they are forgotten, since one of them took for constant what another changes."""
        programs = {variant.check.uses for variant, _ in found}
        for each in programs:
            each.mark_as_written(each.written)
        aliases = Aliases((variant.check.uses, outcome) for variant, outcome in found)
        if self._variants.has_peers:
            aliases.refuse_views_of_weights()
        stale = aliases.taken_for_constant | (contested(programs) if len(programs) > 1 else set())
        if new := stale - self._lessons.contested:
            self._lessons.contest(new)
            self._variants.forget()
            self._steady, self._to_audit = {}, {}
            return False
        if len(programs) > 1:
            require_one_place(programs)
        aliases.require_one_place()
        for each in programs:
            each.mark_as_written(self._lessons.contested)
        for variant, outcome in found if self._variants.has_peers else ():
            self._variants.homes.require_at_home(
                variant.check.uses, variant.check.uses.given_generators(outcome)
            )
        return True

    def _undo(self) -> None:
        while self._done:
            self._done.pop().journal.undo()

    def _find(self, microbatch: Microbatch) -> _Checked | None:
        key = self._variants.key(microbatch, self._with_loss, self._mode)
        for variant, outcome in self._steady.get((key, microbatch.exact_signature), ()):
            if guards_hold(variant.guards, microbatch.tensors):
                return variant, outcome
        branches = self._variants.branches(key)
        failed = []
        for variant in branches:
            if guards_hold(variant.guards, microbatch.tensors):
                outcome = variant.check.run(microbatch)
                if not outcome.problem:
                    branches.insert(0, branches.pop(branches.index(variant)))
                    return self._accept(microbatch, key, variant, outcome)
                failed.append(outcome)
        # The closest program is the one that new inputs alone would mend.
        self._failed = next((each for each in failed if not each.where), failed[0] if failed else None)
        return None

    def _accept(self, microbatch: Microbatch, key: Hashable, variant: Variant, outcome: Outcome) -> _Checked:
        if microbatch.is_filler and outcome.has_effects:
            outcome.journal.undo()
            outcome.edits, outcome.times = [], {}
            return variant, outcome
        # The first and the last, if the glue has state that may set them apart.
        audited = self._to_audit.setdefault(variant.check, [])
        audited[int(bool(audited) and audited[0][0].has_effects) :] = [(outcome, microbatch)]
        if outcome.has_effects:
            self._done.append(outcome)
            self._steady.clear()
        elif not (outcome.hands_over or outcome.lends or (outcome.given and self._lessons.unpredictable)):
            self._steady.setdefault((key, microbatch.exact_signature), []).append((variant, outcome))
        return variant, outcome

    def _lower(self, microbatch: Microbatch) -> _Checked:
        variants, lessons = self._variants, self._lessons
        outdating = lessons.size()[0]
        if self._failed:
            self._learn(self._failed)
        self._cause = self._cause or self._why_lowered(microbatch)
        for _ in range(_MAX_ATTEMPTS):
            try:
                variant = variants.build(microbatch.value, self._with_loss)
            except StagecutError as error:
                if self._failed and self._failed.problem:
                    error.args = (
                        f"{error.args[0]}\nThe model was lowered again because {self._failed.problem}.",
                    )
                raise
            finally:
                if is_outdated := lessons.size()[0] != outdating:
                    variants.forget()
            self._refuse_overlooked_writes()
            if is_outdated and self._done:
                raise _Outdated
            outdating = lessons.size()[0]
            if outcome := self._first_rehearsal(variant, microbatch):
                key = variants.key(microbatch, self._with_loss, self._mode)
                # A library may have put its hooks on the model in that rehearsal.
                for each in {key, variants.key(microbatch, self._with_loss, variants.mode())}:
                    variants.branches(each).insert(0, variant)
                return self._accept(microbatch, key, variant, outcome)
        raise LoweringError(
            f"The model's Python does something new on every call: {self._problem}. Move that code into a "
            "small module of its own, and keep it whole with LeafFusion(leaves=[...])."
        )

    def _refuse_overlooked_writes(self) -> None:
        """A rehearsal that was not accepted may have written where its journal could not undo it."""
        failed = self._failed
        if failed and not self._lessons.rewritten.keys().isdisjoint(failed.journal.overlooked):
            raise LoweringError(
                f"The model has begun to write into a container too large to be copied on every step, where "
                f"{failed.problem}. Write to it from the first call on, or from the training loop."
            )

    def _why_lowered(self, microbatch: Microbatch) -> str:
        if self._failed and self._failed.problem:
            return self._failed.problem
        if self._variants.branches(self._variants.key(microbatch, self._with_loss, self._mode)):
            return "the code between blocks reads a tensor's value, which changes"
        if self._variants.has_seen(microbatch):
            return "hooks, modes or frozen weights have changed"
        return f"{microbatch} (a new shape)"

    def _first_rehearsal(self, variant: Variant, microbatch: Microbatch) -> Outcome | None:
        """From the state that lowering saw. None means that lowering would now do better."""
        check, lessons = variant.check, self._lessons
        outcome = check.run(microbatch)
        # A number that differs already may be one that a skipped call would have set.
        if outcome.where or (outcome.varying and any(each.call.leaks for each in check.script.calls()[1:])):
            check.direct(follow_leaks=True)
            outcome = check.run(microbatch)
        if not outcome.problem:
            return outcome
        self._problem = outcome.problem
        lessons.unpredictable |= bool(outcome.varying)
        if not outcome.where:
            self._learn(outcome)
            return None
        if any(line.target == LOSS and line.call.runs_itself for line in outcome.where.outward()):
            lessons.loss_changes += 1
            return None
        opened = [line for line in check.script.calls() if line.call.entered and not line.call.runs_itself]
        if any(line.call.changes or line.varies for line in opened) or outcome.where.call.names:
            reason = f"its Python does not do the same twice: {outcome.problem}"
            owner = next((line for line in outcome.where.outward() if line in opened), outcome.where)
            lessons.whole.setdefault(owner.path, reason)
            return None
        check.fall_back(microbatch)
        return check.run(microbatch)

    def _learn(self, outcome: Outcome) -> None:
        self._lessons.varying.update(outcome.varying)
        self._lessons.kept |= outcome.kept
        if outcome.where and outcome.where.target == LOSS and outcome.where.call.runs_itself:
            self._lessons.loss_changes += 1
        elif outcome.where and any(line.call.runs_itself for line in outcome.where.outward()):
            self._lessons.block_changes += 1

    def _bound(self, found: list[_Checked]) -> list[Variant]:
        """Each program with the values that its microbatch's Python gave."""
        bound: dict[int, Variant] = {}
        timeline = Timeline() if any(outcome.edits for _, outcome in found) else None
        for variant, outcome in found:
            if id(outcome) in bound:
                continue
            given = dict(outcome.given)
            if timeline is not None:
                given[Moments] = timeline.add(
                    outcome.edits, outcome.times, outcome.spared | variant.check.spared
                )
                variant = replace(variant, in_backward=given[Moments].after_forward)
            if self._done or timeline is not None:
                given |= {name: each for name, each in outcome.state.items() if name not in variant.state}
            drew = self._lessons.unpredictable or any(
                isinstance(each.holder, Draws) for each in outcome.changes
            )
            if (drew or variant.check.glue) and self._variants.has_peers:
                values = variant.check.value_digest(outcome, in_full=drew)
                variant = replace(variant, digest=digest((variant.digest, values)))
            bound[id(outcome)] = variant.given(given) if given else variant
        return [bound[id(outcome)] for _, outcome in found]

    def _recounted(self, microbatches: list[Microbatch], variants: list[Variant]) -> list[Variant]:
        """Each program with a watch on the targets, if their count may be stale."""
        self._recounts = []
        for place, (microbatch, variant) in enumerate(zip(microbatches, variants, strict=True)):
            variant.check.require_plain(microbatch)
            variant.check.uses.require_apart(microbatch.tensors)
            if (leaf := variant.check.hides_targets) and variant.targets and not microbatch.is_weighed:
                self._recounts.append(recount := Recount(variant.targets, microbatch))
                variants[place] = variant.given({leaf: recount})
        return variants
