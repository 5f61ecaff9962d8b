"""Checks that a step's parts have not talked to each other through state in a way that no recording showed.

What one party changes, another must not depend on. Lowering has made sure of that for the branches that it
took. This finds the others, by what a step really changed.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.execution.partial_gradients import USES_GRADIENTS
from stagecut.compiler.graph.nodes import info
from stagecut.compiler.graph.state_names import kind_of
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.lowering.reach import Reach
from stagecut.compiler.lowering.script import Line
from stagecut.compiler.model.objective import LOSS
from stagecut.compiler.partition.pieces import Piece
from stagecut.compiler.private.modules import CHILDREN, children_of, forward_hooks, forward_pre_hooks
from stagecut.compiler.private.tensors import has_values, version_of
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.holders import Attributes, Holder, SomeAttributes
from stagecut.compiler.python_state.ledger import Change, differences
from stagecut.compiler.python_state.names import where_used
from stagecut.runtime.programs.backward_passes import UNCOUNTED, BackwardPasses
from stagecut.runtime.programs.entries import fills_own_entries
from stagecut.runtime.programs.fences import PartsOnly, fenced
from stagecut.runtime.programs.leftovers import Kept
from stagecut.runtime.programs.party import EARLY, OBSERVERS, Party, are_apart
from stagecut.runtime.programs.passing_changes import Around, PassingChanges
from stagecut.runtime.programs.unseen_draws import UnseenDraws

_ADDS_HOOK = {"register_forward_hook", "register_forward_pre_hook"}
_HOOKS = "a module's hooks"
_FIX = "Give each block or hook state of its own, or make that change in the training loop, on every rank."


class _Tensor(Holder):
    """A buffer or another lasting tensor. `value` finds it."""

    def __init__(self, find: Callable[[], Any], name: str, by_value: bool) -> None:
        super().__init__(find)
        self.names, self._by_value = {name}, by_value

    def read(self) -> Any:
        tensor = self.value()
        is_plain = has_values(tensor) and not tensor.is_inference()
        return (
            tensor,
            is_plain and version_of(tensor),
            tensor.detach().clone() if is_plain and self._by_value else None,
        )

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        is_same = old[0] is new[0] and old[1] == new[1]
        if is_same and old[2] is not None:
            is_same = (old[2].shape, old[2].dtype) == (new[2].shape, new[2].dtype)
            is_same = is_same and torch.allclose(old[2], new[2], 0, 0, equal_nan=True)
        return () if is_same else (None,)


class Parties:
    def __init__(
        self, ir: IR, pieces: list[Piece], lines: Mapping[int, list[Line]], is_sharded: bool, is_alone: bool
    ) -> None:
        """`lines` has each piece's calls that run themselves."""
        self._script, self._pieces, self._lines = ir.lowered.script, pieces, lines
        subtree, is_own = ir.setting.skeleton.subtree, self._script.authors.is_own
        self._by_themselves = {line for each in lines.values() for line in each}
        self._foreseen = {
            name: piece.index for piece in pieces for node in piece.nodes for name in info(node).effects.state
        }
        self._backward = BackwardPasses(self._script, pieces, lines, ir.target.zero)
        #: With ZeRO, gathering changes the weights during a step.
        self._watches_weights, self._is_sharded = not ir.target.zero, is_sharded
        #: One process has every weight whole.
        self._layouts, self._axes = {} if is_alone else ir.layouts, ir.axes
        #: The weights of which a rank has only a slice.
        self._slices = {name for name, each in self._layouts.items() if each.sliced}
        #: Whether any of the user's code runs in a step, and whether it could tell a split backward.
        self.has_users_code = self.needs_autograd = False
        #: What more than one party can reach, with those parties.
        self._shared: dict[Holder, set[Party]] = {}
        self._reaches: dict[Party, Reach] = {}
        #: For each piece's forward pass, the calls in it that branch on values or on their own state.
        self._guessing: dict[Party, Reach] = {}
        #: The pieces that run each module, by the id of its attributes.
        self._callers: dict[int, set[Party]] = defaultdict(set)
        for piece, calls in lines.items():
            for path in (each for line in calls if line.kind == "module" for each in subtree(line.target)):
                self._callers[id(vars(self._script.modules[path]))].add(Party(piece))
        #: The ids of the modules' tables of children and hooks, which decide what a call of them does.
        self._structure: set[int] = set()
        self._note_structure()
        self._seen_changing = {each.place for line in self._script.calls() for each in line.call.changes}
        self._by_libraries = {
            id(vars(each)) for each in self._script.modules.values() if not is_own(type(each).__module__)
        }
        self._before: dict[Holder, Any] = {}
        self._by_key: dict[Any, Holder] = {}
        self.passing = PassingChanges()
        #: What goes around each party's code.
        self.around: dict[Party, list[Around]] = {}
        self.kept_for_backward: dict[int, Kept] = {}
        #: The names in code that may write to a tensor and leave its version as it is.
        self.written_unseen: set[str] = set()

    @functools.cached_property
    def may_use_any_weight(self) -> bool:
        """Whether code that no recording shows can get at a weight outside its own call."""
        script = self._script
        hooks = [line for line in script.calls() if line.kind == "hook"]
        for line in (*hooks, *filter(script.may_branch, self._by_themselves)):
            own = set(map(id, script.modules[line.path].parameters())) if line.target != LOSS else set()
            if not own.issuperset(map(id, Reach.of_all([line], script).weights(recurse=True))):
                return True
        return False

    @functools.cached_property
    def weights_written_unseen(self) -> set[str]:
        """Those that a branch which lowering did not take may write to, and leave their version as it is."""
        return {name for each in self._pieces for name in self._backward.writable_weights(each, True)}

    def _note_structure(self) -> None:
        script = self._script
        # Those that the glue calls, and those whose own code is the glue.
        met = [line for line in script.calls() if self._by_themselves.isdisjoint(list(line.outward())[1:])]
        called = {id(script.modules[line.target]) for line in met if line.kind == "module"}
        opened = {id(script.modules[line.path]) for line in met if line not in self._by_themselves}
        for module in (
            script.modules.values() if any(line.call.all_names for line in self._by_themselves) else ()
        ):
            callers, children = self._callers.get(id(vars(module)), set()), children_of(module)
            for table in (children, forward_hooks(module), forward_pre_hooks(module)):
                is_early = (
                    not called.isdisjoint(map(id, children.values()))
                    if table is children
                    else id(module) in opened
                )
                self._callers[id(table)] = callers | ({EARLY} if is_early else set())
                self._structure.add(id(table))

    @property
    def reaches(self) -> Mapping[Party, Reach]:
        """Once a step has begun."""
        return self._reaches

    def can_reach(self, change: Change) -> bool:
        return any(each.watches(change.holder) for each in self._reaches.values())

    def begin(self, trains: bool) -> None:
        """Before a step."""
        if self._backward.has_changed() or any(map(_leads_elsewhere, differences(self._before))):
            self._survey()
        if trains:
            self._backward.refuse_parted_hooks(self._layouts, self._axes)
        self._before = {holder: holder.read() for holder in self._shared}
        self.passing.clear()

    def verify(self, in_turns: Callable[[int], bool]) -> None:
        """After it. `in_turns` is `runs_in_turns` for that step."""
        self._verify(differences(self._before), in_turns)
        self.verify_passing(in_turns)

    def verify_passing(self, in_turns: Callable[[int], bool]) -> None:
        """Also in the middle of a step."""
        self._verify(self.passing.changes(self._by_key), in_turns)

    def _verify(self, changes: list[Change], in_turns: Callable[[int], bool]) -> None:
        for change in changes:
            parties = self._shared[change.holder]
            if not isinstance(change.holder, _Tensor):
                parties = self._involved(change, parties)
            if are_apart(parties, in_turns):
                self._refuse(change, parties)

    def _involved(self, change: Change, parties: set[Party]) -> set[Party]:
        """Those that may have made the change or depend on it. None if nothing depends on it."""
        names, reaches = _names_of(change), self._reaches
        if id(change.holder.value) in self._structure:
            return set() if change.place in self._seen_changing else parties
        parties = {each for each in parties if names & reaches[each].names}
        writers = {each for each in parties if names & reaches[each].changes()}
        readers = {each for each in parties if reaches[each].depends_on(names)}
        table = id(change.holder.value)
        if change.key == "training" or (table in self._by_libraries and change.key in change.old):
            # No bytecode of the user's shows that a module reads its own settings.
            parties |= (callers := self._callers.get(table, set()))
            readers |= callers
        # Another object may have an attribute of that name. A module's may be that of an alike one.
        is_seen = type(change.key) is not str or change.place in self._seen_changing or CHILDREN in change.old
        if is_seen and names <= self._script.written and not self._is_one_sided(names, writers, readers):
            # Lowering has dealt with what the forward pass changes.
            parties = parties if any(each.is_backward for each in writers) else set()
            parties = {each for each in parties if each.is_backward}
        # An entry that a branch on values adds follows from more than a size.
        may_be_own = readers <= writers and writers.isdisjoint(self._guessing)
        if may_be_own and fills_own_entries(change, {each: reaches[each] for each in writers}, readers):
            return set()
        if all(each.is_backward for each in readers):
            parties = {each for each in parties if each.is_backward or each in writers}
        return parties if readers & parties else set()

    def _is_one_sided(self, names: set[str], writers: set[Party], readers: set[Party]) -> bool:
        """Whether a piece reads it and lacks code that changes it. A cache is filled wherever it is read."""
        code: dict[int, set[Any]] = defaultdict(set)
        for party in writers - {OBSERVERS}:
            code[party.piece] |= self._reaches[party].changers(names)
        every = set().union(*code.values())
        return any(code[each.piece] != every for each in readers - {OBSERVERS})

    def _refuse(self, change: Change, parties: set[Party]) -> None:
        names = {name.rpartition(".")[2] for name in _names_of(change)} or _ADDS_HOOK
        lines = [self._reaches[each].where(names) for each in sorted(parties - {EARLY})]
        where = next(filter(None, lines), "") or where_used(dict(self._script.functions), names)
        hooks = (code for each in parties if each.is_backward for code in self._reaches[each].functions)
        where = where or next((f"{code.co_filename}:{code.co_firstlineno}" for code in hooks), None)
        other = "the code between blocks" if EARLY in parties else "code of another stage or pass"
        raise StagecutError(
            f"The step changed {min(change.names, default=_HOOKS)} in code that lowering did not see run "
            f"({where}), and {other} depends on it, so the step's gradients are dropped. {_FIX}"
        )

    def _survey(self) -> None:
        script = self._script
        self._reaches, self._guessing, self.kept_for_backward = {}, {}, {}
        for piece in self._pieces:
            lines = self._lines[piece.index]
            forward = self._reaches[Party(piece.index)] = Reach.of_all(lines, script)
            backward = self._reaches[Party(piece.index, True)] = self._backward.reach(piece)
            if kept := self._backward.kept(piece, forward, backward):
                self.kept_for_backward[piece.index] = kept
            if guessing := list(filter(script.may_branch, lines)):
                self._guessing[Party(piece.index)] = Reach.of_all(guessing, script)
        # A hook that only observes is a node of the graph.
        hooks = [
            line.call.callee
            for line in script.calls()
            if line.kind == "hook" and self._by_themselves.isdisjoint(line.outward())
        ]
        self._reaches[OBSERVERS] = Reach(script, (), hooks)
        unseen = self._guessing | {at: each for at, each in self._reaches.items() if at.is_backward}
        self.written_unseen = {
            name for each in unseen.values() if UNCOUNTED & each.names for name in each.names
        }
        glue = [line for line in script.calls() if self._by_themselves.isdisjoint(line.outward())]
        # Lowering has dealt with the draws that it saw, as when a leaf fills a cache.
        drew = any(
            isinstance(each.holder, Draws)
            for line in script.calls_in(self._by_themselves)
            for each in line.call.changes
        )
        drawers = unseen if drew else {at: each for at, each in self._reaches.items() if at.piece >= 0}
        self.draws = UnseenDraws(script, drawers, self._foreseen, glue)
        found: dict[Any, tuple[Holder, set[Party]]] = {}
        for party, reach in self._reaches.items():
            for key, holder in reach.holders().items():
                if not isinstance(holder, Cache | Draws):
                    first, parties = found.setdefault(key, (holder, set()))
                    first.names |= holder.names
                    if isinstance(first, SomeAttributes) and isinstance(holder, SomeAttributes):
                        found[key] = first.joined(holder), parties
                    parties |= {party, *self._callers.get(id(holder.value), ())}
        self._shared = {holder: parties for holder, parties in found.values() if len(parties) > 1}
        self._shared |= {holder: parties for holder, parties in self._tensors() if len(parties) > 1}
        self._by_key = {key: holder for key, (holder, parties) in found.items() if len(parties) > 1}
        glue_names = {name for line in glue if line.call.entered for name in line.call.names}

        def matters(key: Any, names: set[str]) -> bool:
            others = self._shared[self._by_key[key]] - {EARLY} if key in self._by_key else ()
            return bool(names & glue_names) or any(self._reaches[each].depends_on(names) for each in others)

        for line in self._by_themselves:
            if line.call.all_names and script.may_branch(line):
                reach = Reach.of_all([line], script)
                arounds = self.passing.watch(line, reach, matters), self._without_slices(line, reach)
                line.call.around = list(filter(None, arounds))
        self.around = defaultdict(list)
        for party, fence in self._fences():
            self.around[party].append(fence)
        self.has_users_code = any(each.has_code for each in self._reaches.values())
        self.needs_autograd = self._backward.needs_autograd(self._reaches)
        for party, reach in self._reaches.items():
            if party.is_backward and (around := self.passing.watch(party, reach, matters)):
                self.around[party].append(around)

    def _without_slices(self, line: Line, reach: Reach) -> Around | None:
        """A rule may have given a call slices of its own weights."""
        own = line.call.callee.parameters() if line.kind == "module" else ()
        slices = self._slices and self._slices & self._backward.names_of(reach.weights())
        slices = slices and slices - self._backward.names_of(own)
        return functools.partial(PartsOnly, self._script.modules[""], slices, False) if slices else None

    def _fences(self) -> Iterator[tuple[Party, Around]]:
        script = self._script
        for piece in self._pieces:
            foreign: frozenset[str] = frozenset()
            # Forward code may leave any part of itself for the backward pass.
            for party in (Party(piece.index), Party(piece.index, True)):
                foreign |= self._backward.foreign_weights(piece.index, self._reaches[party], recurse=True)
                if foreign:
                    yield party, functools.partial(fenced, script.modules[""], foreign, script.device)
            reach = self._reaches[party]
            slices = self._slices & self._backward.names_of(reach.weights()) if self._slices else set()
            is_sharded = self._is_sharded and not reach.names.isdisjoint({*USES_GRADIENTS, "data"})
            if slices or is_sharded:
                yield party, functools.partial(PartsOnly, script.modules[""], slices, is_sharded)

    def _tensors(self) -> Iterator[tuple[Holder, set[Party]]]:
        """Those that the graph does not write to, and that the user's code could."""
        reached: dict[str, tuple[Callable[[], Any], str]] = {}
        writers: dict[str, set[Party]] = defaultdict(set)
        for party, reach in self._reaches.items():
            for name, shown, find in reach.tensors():
                reached[name] = find, shown
                writers[name].add(party)
        readers = self._readers()
        backward = {party for party, reach in self._reaches.items() if party.is_backward and reach.has_code}
        for name in readers.keys() - reached.keys() if backward else ():
            # A backward pass may have been handed any of them.
            if not kind_of(name) and (found := self._script.finder(name)):
                reached[name] = found, name
                writers[name] |= backward
        for piece in self._pieces:
            handed, party = self._backward.handed_to(piece), Party(piece.index, True)
            for name in reached.keys() if handed and party in backward else ():
                if name.rpartition(".")[2] in handed and Party(piece.index) in readers.get(name, ()):
                    writers[name].add(party)
        for party, name in self._weight_writers() if self._watches_weights else ():
            if found := self._script.finder(name):
                reached[name], readers[name] = (found, name), set(map(Party, self._backward.users[name]))
                writers[name].add(party)
        for party, reach in (*self._guessing.items(), *((each, self._reaches[each]) for each in backward)):
            # The graph has the writes to these, but not every read.
            for name, shown, find in reach.tensors():
                if name in self._foreseen and self._foreseen[name] != party.piece:
                    yield _Tensor(find, shown, True), {party, Party(self._foreseen[name])}
        for name in reached.keys() - self._foreseen.keys():
            by_value = any(not UNCOUNTED.isdisjoint(self._reaches[each].names) for each in writers[name])
            yield _Tensor(*reached[name], by_value), writers[name] | readers.get(name, set())

    def _weight_writers(self) -> Iterator[tuple[Party, str]]:
        """Who may write to a weight that another party reads."""
        passes = self._backward
        for piece in self._pieces:
            forward, backward = Party(piece.index), Party(piece.index, True)
            names = {name for name in passes.writable_weights(piece) if len(passes.users[name]) > 1}
            if forward in self._guessing:
                # A rank may have several pieces, and so another's weights.
                names |= passes.foreign_weights(piece.index, self._guessing[forward])
            yield from ((forward, name) for name in names)
            steppable = passes.steppable_weights(piece.index, self._reaches[backward])
            yield from ((backward, name) for name in steppable)

    def _readers(self) -> dict[str, set[Party]]:
        readers: dict[str, set[Party]] = defaultdict(set)
        for line in self._script.calls():
            for name in line.call.guarded if self._by_themselves.isdisjoint(line.outward()) else ():
                readers[name].add(EARLY)
        for piece in self._pieces:
            for node in piece.nodes:
                users = node.users if node.op == "get_attr" else (node,)
                for name in info(node).effects.reads:
                    readers[name].add(Party(piece.index) if piece.invariant.isdisjoint(users) else EARLY)
        return readers


def _names_of(change: Change) -> set[str]:
    return change.names | {"train", "eval"} if change.key == "training" else change.names


def _leads_elsewhere(change: Change) -> bool:
    """Whether an edit between steps has put an object in reach that the survey has not met."""
    gained = change.holder.gained(change.old, change.new, change.key)
    is_named = isinstance(change.holder, Attributes)
    return is_named and not all(isinstance(each, int | float | str | torch.Tensor | None) for each in gained)
