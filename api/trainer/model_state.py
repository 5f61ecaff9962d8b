"""Lets a call of the model run again as it did, with no effect but that of its backward pass.

The first run changes the model, as the plain call would. In the second, the forward passes get the state
that the first one found. What has changed since then stays changed, and the backward passes see it.
"""

import contextlib
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, compress
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.replay import Replay
from stagecut.compiler.graph.dataflow import nested
from stagecut.compiler.graph.nodes import info, join_path
from stagecut.compiler.graph.state_names import kind_of
from stagecut.compiler.ir.effects import effects_muted
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.scribe import OUTPUTS
from stagecut.compiler.private.modules import BUFFERS, CHILDREN, HOOK_OPTIONS, HOOK_TABLES, buffers_of
from stagecut.compiler.private.tensors import has_values
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.holders import Attributes, Holder, identical
from stagecut.compiler.python_state.iterators import Lookahead, copy_of
from stagecut.compiler.python_state.ledger import Change, differences
from stagecut.compiler.python_state.walk import IMMUTABLE, UNSEEN_NAMES
from stagecut.compiler.rng import GLOBAL_GENERATORS
from stagecut.compiler.schedules import Action, Kind
from stagecut.compiler.structure import tensors_in
from stagecut.runtime.programs.variants import Variant
from stagecut.runtime.step.call import Observer
from stagecut.trainer.later_writes import LaterWrites, Written
from stagecut.trainer.settings import Settings
from stagecut.trainer.tensor_holders import Values, Version
from stagecut.trainer.weight_state import WeightState

#: A tensor of more bytes is copied before the run only if the model may write to it.
_SMALL = 1 << 20
_TABLES = operator.itemgetter(BUFFERS, CHILDREN, *HOOK_TABLES, *HOOK_OPTIONS)


class _Tables(Holder):
    """The buffers, children and hooks of all modules. A state leaves out the empty tables, which most are."""

    def read(self) -> Any:
        return {place: dict(table) for place, table in compress(enumerate(self.value), self.value)}

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        pairs = ((place, old.get(place, {}), new.get(place, {})) for place in old | new)
        return [at for at, one, two in pairs if [*one] != [*two] or not identical(one.values(), two.values())]

    def write(self, state: Any, keys: Collection[Any]) -> None:
        for place in keys:
            self.value[place].clear()
            self.value[place].update(state.get(place, ()))

    def gained(self, old: Any, new: Any, key: Any) -> list[Any]:
        return [each for name, each in new.get(key, {}).items() if each is not old.get(key, {}).get(name)]


class ModelState(Observer):
    """Observes the first run of one call."""

    def __init__(self, weights: Mapping[str, nn.Parameter]) -> None:
        """`weights` are this rank's, by name."""
        self.weights, self._named_weights = WeightState(list(weights.values())), weights
        #: The ids of those of which the modules compute with a copy.
        self._apart: set[int] | None = None
        self._replays: dict[tuple[int, int], Replay] = {}

    def rehearsed(self, variants: list[Variant], changes: list[Change]) -> None:
        self._programs = list({each.check: each for each in variants}.values())
        script = self._programs[0].check.script
        self._modules = list(script.modules.values())
        functions = dict(chain.from_iterable(each.check.script.functions for each in self._programs))
        attributes = list(map(vars, self._modules))
        with _taken_back(changes):
            self._reach = Reach(script, functions.items(), self._modules if functions else ())
            self._settings = Settings(self._modules, script.authors)
            holders = self._settings.holders | self._reach.holders()
            # A library's modules have settings too, and its code may draw.
            holders |= {(id(each), dict): Attributes(each) for each in attributes}
            holders |= {(id(each), Holder): Draws(each) for each in GLOBAL_GENERATORS.values()}
            tables = _Tables(list(chain.from_iterable(map(_TABLES, attributes))))
            self._before = _snapshot([*holders.values(), tables, *self._tensors()])
        self._iterators = {each: copy_of(each.value) for each in self._before if isinstance(each, Lookahead)}

    def _tensors(self) -> Iterable[Holder]:
        may_write = any(each.may_write_tensors for each in self._programs)
        modules = self._programs[0].check.script.modules.items()
        found: list[tuple[Any, str, bool]] = [
            (each, join_path(path, name), False)
            for path, module in modules
            for name, each in buffers_of(module).items()
        ]
        found += [(each, name, False) for each, name in self._settings.tensors]
        named = ((find(), name) for _, name, find in self._reach.tensors())
        found += [(each, name, may_write) for each, name in named if not isinstance(each, nn.Parameter)]
        for program in self._programs:
            written = [name for name in program.state if not kind_of(name)]
            written += program.check.parties.weights_written_unseen
            found += [(find(), name, True) for name in written if (find := program.check.script.finder(name))]
        holders: dict[int, Holder] = {}
        self._large: list[tuple[torch.Tensor, str]] = []
        for tensor, name, is_written in found:
            if has_values(tensor) and (is_written or tensor.nbytes <= _SMALL):
                holders.setdefault(id(tensor), Values(tensor)).names.add(name.rpartition(".")[2])
            elif has_values(tensor):
                self._large.append((tensor, name))
        return holders.values()

    def around(self, action: Action, variant: Variant) -> contextlib.AbstractContextManager[None]:
        names, script = self._reach.names, variant.check.script
        if self._apart is None:
            in_use = set(map(id, self._modules[0].parameters()))
            self._apart = set(map(id, self._named_weights.values())) - in_use
        if action.kind is Kind.FORWARD and ("next" in names or not OUTPUTS.isdisjoint(names)):
            replay = Replay(script, self._modules, script.journal(*self._modules))
            self._replays[action.piece, action.microbatch] = replay
        return contextlib.nullcontext()

    def changes(self) -> list[Change]:
        """What the user's code has put in place since the call began."""
        if not self._reach.has_code:
            return []
        return differences({each: old for each, old in self._before.items() if not isinstance(each, Values)})

    def note_end(self, changes: list[Change]) -> None:
        """Of the first run, which has made these `changes`."""
        self._gains = [(each, self._holders_gained(each)) for each in changes]
        self._after = _snapshot([*self._before, *(each for _, new in self._gains for each in new)])
        copied = (each.value for each in self._before if isinstance(each, Values))
        #: The weights that a branch has written to without notice, so that their old values are lost.
        self._lost = set(self.weights.note_end()).difference(copied)
        self._later_writes = LaterWrites([*self._large, *self._weights_read()], self._after)

    def _weights_read(self) -> list[tuple[torch.Tensor, str]]:
        named = {name for each in self._programs for unit in each.route for name in unit.parameters}
        may_use_any = any(each.check.parties.may_use_any_weight for each in self._programs)
        return [(each, name) for name, each in self._named_weights.items() if may_use_any or name in named]

    def written(self) -> Written:
        """What others have written to the call's tensors since its first run."""
        return self._later_writes.find(self._is_read, self._apart or (), self._recomputes)

    def _is_read(self, holder: Holder) -> bool:
        """A buffer may be the loss's alone, as a queue of negatives is."""
        if any(holder.value is each for each in self._named_weights.values()):
            return True
        # A library's hook may compute a name, as pruning does.
        seen = {name.rpartition(".")[2] for each in self._programs for name in each.check.uses.read}
        names = self._reach.names
        return bool(names & UNSEEN_NAMES or holder.names & (names | seen | self._settings.names))

    def _recomputes(self) -> bool:
        nodes = (node for program in self._programs for each in program.pieces for node in nested(each.nodes))
        return any(info(node).context.recompute for node in nodes)

    def _holders_gained(self, change: Change) -> set[Holder]:
        """For the new objects and tensors in that place."""
        gained = change.holder.gained(change.old, change.new, change.key)
        found: set[Holder] = set(map(Version, tensors_in(gained)))
        if not all(type(each) in IMMUTABLE or isinstance(each, torch.Tensor) for each in gained):
            known = self._reach.holders(True).values()
            self._reach.follow([change])
            found |= set(self._reach.holders(True).values()).difference(known)
        return found

    @contextlib.contextmanager
    def again(self, written: Written, as_at_first: bool) -> Iterator[Observer]:
        """Goes around a later run, and gives its observer. `as_at_first` is that of `WeightState.again`."""
        since = differences(self._after) + written.changes
        moved, places = {each.holder for each in since}, {each.place for each in since}
        # The run would put other objects in these places, which lack the later changes.
        since += [each for each, new in self._gains if new & moved and each.place not in places]
        # A log that is too long to be copied can only be cut back to its length.
        logs = [Change(each, None, None, each.read()) for each in self._before if not each.can_redo]
        unnoticed = () if as_at_first else written.unnoticed
        present = [
            each
            for each in since
            if each.holder.can_redo and (id(each.holder.value) in unnoticed or self._is_for_backward(each))
        ]
        self._refuse_if_recomputed(present)
        repeat = _Repeat(self._replays, self.weights, present)
        past = [each for each in differences(self._before) if each.holder.can_redo] + written.changes
        lost = _snapshot(map(Values, self._lost))
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.weights.again(as_at_first))
            for holder, iterator in self._iterators.items():
                stack.callback(setattr, holder, "value", holder.value)
                holder.value = copy_of(iterator)
            stack.callback(lambda: _redo([*since, *repeat.present, *logs]))
            for change in past:
                change.undo()
            yield repeat
            # What the run sent was dropped, and so has not changed its receiver again.
            made = {each.place for each in differences({each.holder: each.old for each in past})}
            _redo([each for each in past if each.place not in made and not self._is_for_backward(each)])
        if changed := differences(lost):
            weights = self._modules[0].named_parameters()
            name = next(name for name, each in weights if each is changed[0].holder.value)
            raise StagecutError(
                f"A branch that lowering did not take writes to {name} "
                f"({self._reach.where({name.rpartition('.')[2]})}), and did so again when the call was "
                "repeated for the backward pass. Make that change in a callback, between steps."
            )

    def _reaches(self, in_backward: bool) -> list[Reach]:
        found = (each for program in self._programs for each in program.check.parties.reaches.items())
        return [reach for party, reach in found if party.is_backward == in_backward and reach.has_code]

    def _is_for_backward(self, change: Change) -> bool:
        """Whether the user's code in a backward pass may read or write that place."""
        holder, reaches = change.holder, self._reaches(in_backward=True)
        if isinstance(change.key, str):
            return any(each.sees(change) for each in reaches)
        # A custom function may have been handed any tensor.
        return any(isinstance(holder, Values) or each.watches(holder) for each in reaches)

    def _refuse_if_recomputed(self, present: list[Change]) -> None:
        """A recomputation is part of the backward pass, and takes back only what `forward` changes itself."""
        if not (present and self._recomputes()):
            return
        for change in (each for each in present if each.holder in self._before):
            holder, names = change.holder, change.names
            is_setting = change.key not in holder.changed(self._before[holder], self._after[holder])
            for reach in self._reaches(in_backward=False) if is_setting else ():
                if reach.depends_on(names):
                    raise StagecutError(
                        f"{min(names)} has changed between a call of the model and its backward pass. There "
                        f"a recomputed block needs the old value ({reach.where(names)}), and a hook or a "
                        "custom function may need the new one. Pass it to the model as an argument, or do "
                        "without recomputation."
                    )


@dataclass
class _Repeat(Observer):
    replays: dict[tuple[int, int], Replay]
    weights: WeightState
    #: The places that the backward passes see as they are now.
    present: list[Change]
    is_repeat = True

    @contextlib.contextmanager
    def around(self, action: Action, variant: Variant) -> Iterator[None]:
        if action.kind is Kind.FORWARD:
            replay = self.replays.get((action.piece, action.microbatch))
            with effects_muted(), replay.again() if replay else contextlib.nullcontext():
                yield
            self.weights.after_forward()
            return
        past = _as_now(self.present)
        _redo(self.present)
        try:
            yield
        finally:
            self.present = _as_now(self.present)
            _redo(past)


def _snapshot(holders: Iterable[Holder]) -> dict[Holder, Any]:
    """A cache cannot be given entries back, and need not be."""
    return {each: each.read() for each in holders if not isinstance(each, Cache)}


def _as_now(changes: list[Change]) -> list[Change]:
    return [Change(each.holder, each.key, each.old, each.holder.read()) for each in changes]


def _redo(changes: list[Change]) -> None:
    for change in changes:
        change.redo()


@contextlib.contextmanager
def _taken_back(changes: list[Change]) -> Iterator[None]:
    changes = [each for each in changes if each.holder.can_redo and not isinstance(each.holder, Cache)]
    for change in reversed(changes):
        change.undo()
    try:
        yield
    finally:
        _redo(changes)
