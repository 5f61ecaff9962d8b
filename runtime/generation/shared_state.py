"""Finds what a part has changed of the state that the glue or another rank's part depends on.

Only the owner looks. State that nobody else depends on, such as a block's own cache or a log, stays with it.
"""

import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.lowering.arguments import leaves
from stagecut.compiler.private.modules import parameters_of
from stagecut.compiler.private.tensors import has_values, storage_id
from stagecut.compiler.python_state.contents import Cache, Draws
from stagecut.compiler.python_state.holders import ABSENT, Attributes, Holder, Slots, SomeAttributes
from stagecut.compiler.python_state.ledger import Change, differences
from stagecut.compiler.python_state.names import ASSIGNS, asked_for_class
from stagecut.compiler.python_state.walk import SMALL, UNSEEN_NAMES
from stagecut.compiler.rng import GLOBAL_GENERATORS
from stagecut.compiler.structure import flatten, parts_of, tensors_in
from stagecut.runtime.batches import checksum, digest
from stagecut.runtime.generation.addresses import Address, addresses, at
from stagecut.runtime.generation.bytecode import writes_to_an_argument
from stagecut.runtime.generation.edits import Edit, Writes, is_built_in, is_data, objects_in
from stagecut.runtime.generation.parts import Part
from stagecut.runtime.generation.reach import Code
from stagecut.runtime.generation.users_code import UsersCode

_UNFORESEEN = "Change it in the block's first call too, or generate on one stage."
_FIX = "Keep numbers, tensors and containers of them there, or generate on one stage."


class Update(NamedTuple):
    edits: list[Edit]
    #: How the message names each object in them that is not plain data, by id.
    names: dict[int, Any]


class Watch:
    """Of one part, on its owner."""

    def __init__(self, code: Code, others: Sequence[Code], foreign: set[int]) -> None:
        """`others` are the glue and the other ranks' parts. `foreign` has the ids of their attributes."""
        self.code, self._others, self._foreign = code, others, foreign
        journal = code.journal
        # Weights come and go around each call.
        weights = {id(parameters_of(each)) for each in journal.owners.values()}
        self._keys = {
            holder: key
            for key, holder in journal.holders().items()
            if not (isinstance(holder, Cache) or isinstance(holder.value, io.IOBase) or key[0] in weights)
        }
        self._verdicts: dict[tuple[Holder, Any], bool] = {}
        read = {storage_id(tensor) for each in others for tensor, name in each.tensors() if each.reads(name)}
        self._tensors = [(each, name) for each, name in code.tensors() if storage_id(each) in read]
        self._states = {holder: holder.read() for holder in self._keys}
        #: The places that it may evidently change, and that others depend on.
        self.places = [
            (holder, key)
            for holder in self._states
            for key in self._evident(holder)
            if self.is_shared(holder, key)
        ]
        self._writes: list[tuple[Writes, str]] = []
        self._is_outdated = False

    @property
    def containers(self) -> list[Holder]:
        return [each for each in self._states if not isinstance(each, Attributes)]

    def is_quiet(self, is_given_objects: bool) -> bool:
        """Whether no branch of its code evidently changes what others depend on."""
        changes = self.code.changes
        if is_given_objects and (changes or self.code.acts):
            return False
        if any(map(writes_to_an_argument, self.code.functions)):
            return False
        return not self.places and changes.isdisjoint(name for _, name in self._tensors)

    def _evident(self, holder: Holder) -> Iterable[Any]:
        if isinstance(holder, Attributes):
            # Classes, globals and the objects of libraries have their names from the start.
            state = self._states[holder]
            may_grow = type(holder) in (SomeAttributes, Slots) and "__name__" not in state
            return [name for name in self.code.changes if may_grow or state.get(name, ABSENT) is not ABSENT]
        return [None] if isinstance(holder, Draws) or holder.names & self.code.changes else ()

    def is_shared(self, holder: Holder, key: Any) -> bool:
        if (holder, key) not in self._verdicts:
            self._verdicts[holder, key] = self._is_shared(holder, key)
        return self._verdicts[holder, key]

    def _is_shared(self, holder: Holder, key: Any) -> bool:
        found = ((each, each.journal.holders().get(self._keys[holder])) for each in self._others)
        reaching = [(each, theirs) for each, theirs in found if theirs]
        if isinstance(holder, Draws):
            return bool(reaching) or any(holder.value is each for each in GLOBAL_GENERATORS.values())
        # No code of the user's shows that a library reads its settings.
        is_librarys = id(holder.value) in self._foreign or (
            type(holder) is Attributes and id(holder.value) not in self.code.journal.owners
        )
        if is_librarys and ASSIGNS + str(key) in self.code.journal.named and key in self._states[holder]:
            return True
        for each, theirs in reaching:
            if key is not None and not UNSEEN_NAMES.isdisjoint(each.journal.named):
                return True
            if any(each.reads(name) for name in ([key] if key is not None else theirs.names or [""])):
                return True
        return False

    def begin(self) -> bool:
        """Before a call. Returns false if other code has put something in reach that it has not met."""
        for change in self._take():
            self._note_gains(change)
        if self._is_outdated:
            return False
        found = [*self._tensors]
        for (holder, key), is_shared in self._verdicts.items():
            state = self._states[holder] if is_shared else None
            held: Any = state.get(key) if isinstance(state, dict) else state
            names = holder.names if key is None else {key}
            is_listed = type(held) is list and (len(held) <= SMALL or self.code.acts)
            for each in held if is_listed else [held]:
                found += [(each, min(names, default=""))] if type(each) is Tensor else ()
        self._writes = [(Writes(each, self.code.writes_uncounted), name) for each, name in found]
        return True

    def end(self) -> tuple[list[Change], list[tuple[Tensor, str]]]:
        """What the call has done that others depend on."""
        changes = [each for each in self._take() if self.is_shared(each.holder, each.key)]
        for change in changes:
            self._note_gains(change)
        writes, self._writes = self._writes, []
        return changes, [(each.tensor, name) for each, name in writes if each.happened()]

    def _note_gains(self, change: Change) -> None:
        knows = self.code.journal.knows
        # A tensor in a shared place is watched there. Any other may be a view of one that others read.
        is_written = change.names & self.code.changes and not self.is_shared(change.holder, change.key)
        for each in objects_in(change.holder.gained(change.old, change.new, change.key), knows):
            is_constant = type(each) is tuple or isinstance(each, np.generic) or each is ABSENT
            if is_written if isinstance(each, Tensor) else not (is_constant or knows(each)):
                self._is_outdated = True

    def _take(self) -> list[Change]:
        changes = differences(self._states)
        for change in changes:
            if self.is_shared(change.holder, change.key) or not change.is_log:
                self._states[change.holder] = change.new
            else:
                del self._states[change.holder]  # A log may grow long.
        return changes


class SharedState:
    """Lasts for one `generate`."""

    def __init__(self, model: nn.Module, parts: Sequence[Part], place: int, code: UsersCode) -> None:
        self._model, self.code = model, code
        self._own = [each for each in parts if each.owner == place]
        self._foreign = [each for each in parts if each.owner != place]
        #: The parts in which no code of the user's runs, unless it is among their arguments.
        self.without_code: set[Part] = set()
        self._watches: dict[Part, Watch | None] = {}
        self._given: dict[Part, list[Any]] = {}
        self._others: list[Code] = []
        #: The keys of the holders that this rank's parts reached when `_others` were found.
        self._surveyed: set[Any] = set()
        self._glue: Code | None = None

    @property
    def glue_asks_for_class(self) -> bool:
        """Whether it may tell a `Remote` from a tensor."""
        self._glue = self._glue or self.code.glue()
        return any(map(asked_for_class, self._glue.functions))

    def begin(self, part: Part, given: list[Any]) -> Watch | None:
        """On the owner, before a call. `given` is the code among its arguments."""
        if part in self._watches:
            watch = self._watches[part]
            if given == self._given[part] and (watch is None or watch.begin()):
                return watch
            self._watches.clear()
            self._surveyed.clear()
        self._given[part] = list(given)
        self._watches[part] = watch = self._survey(part, given)
        if watch:
            watch.begin()
        return watch

    def _survey(self, part: Part, given: list[Any]) -> Watch | None:
        if not (given or self.code.entries(part)):
            self.without_code.add(part)
            return None
        if not (code := self.code.of([part], given)).functions:
            return None
        if not code.journal.holders().keys() <= self._surveyed:
            self._surveyed = {*self.code.of(self._own, given).journal.holders(), *code.journal.holders()}
            self._glue = self.code.glue()
            self._others = [self._glue]
            if not self._only_collect(self._glue, given):
                self._others.append(self.code.of(self._foreign, given))
        own = {module for each in self._own for module in each.modules()}
        foreign = {id(vars(each)) for each in self._model.modules() if each not in own}
        return Watch(code, self._others, foreign)

    def _only_collect(self, glue: Code, given: list[Any]) -> bool:
        """Whether no token can depend on the user's code in the parts, as with hooks that take statistics."""
        parts = [*self._own, *self._foreign]
        code, roots = self.code.of(parts, given), [*given]
        roots += [each for part in parts for each in self.code.entries(part).values()]
        if any(isinstance(each, nn.Module) for each in roots) or not code.only_observes(roots):
            return False
        settings = {name for each in self._model.modules() for name in vars(each)}
        return code.changes.isdisjoint(settings) and not any(map(glue.reads, code.changes))

    def left_by_training(self) -> list[tuple[str, str, Any]]:
        """The path, name and value of each attribute of this rank's parts that others may have stale."""
        code = self.code.of(self._own)
        if not code.changes:
            return []
        watch = Watch(code, [self.code.glue(), self.code.of(self._foreign)], set())
        found = []
        for part in self._own:
            for path, module in part.named_modules():
                holder = code.journal.holders()[id(vars(module)), dict]
                for name in sorted(code.changes & vars(module).keys()):
                    held = objects_in([value := vars(module)[name]], lambda _: False)
                    if watch.is_shared(holder, name) and all(map(_travels, held)):
                        found.append((join_path(part.path, path), name, value))
        return found

    def read_outside_modules(self) -> dict[tuple[str, str], int]:
        """A digest of each other value that parts change and the glue only reads, by its name and a line.

        Training changes it on one stage alone, and nothing says which rank has the newest.
        """
        if not (parts := list(filter(self.code.entries, [*self._own, *self._foreign]))):
            return {}
        code, glue, found = self.code.of(parts), self.code.glue(), {}
        watch = Watch(code, [glue], set())
        # A hook may have a container as an argument, and no name then shows that it changes.
        handed = [each for each in watch.containers if code.acts and watch.is_shared(each, None)]
        for holder, key in (*watch.places, *((each, None) for each in handed)):
            names = {key} if key else holder.names
            if isinstance(holder, Draws) or id(holder.value) in code.journal.owners or names & glue.changes:
                continue
            state = holder.read()
            held = state.get(key) if key else state
            tensors = [checksum(each) for each in tensors_in(held) if has_values(each)]
            numbers = [each for each in leaves(flatten(held)[1]) if isinstance(each, int | float | str)]
            found[min(filter(glue.reads, names), default="an object"), code.where(names)] = digest(
                (tensors, numbers)
            )
        return found

    def end(self, part: Part, watch: Watch, is_awaited: bool) -> Update | None:
        """After the call. `is_awaited` says that the other ranks wait for a message."""
        changes, writes = watch.end()
        if not (changes or writes):
            return None
        code, journal = watch.code, watch.code.journal
        named = [(Edit.of(each), {each.key} if each.key else each.names) for each in changes]
        named += [(Edit(each, None, (each.detach(),)), {name}) for each, name in writes]
        if not is_awaited:
            _refuse(part, code, named[0][1], "first in a later call", _UNFORESEEN)
        for change in changes:
            if not (change.holder.can_redo and change.holder.reversible):
                _refuse(part, code, change.names, "and no other rank can repeat that", _FIX)

        edits = [edit for edit, _ in named]
        modules = set(map(id, self._model.modules()))

        def knows(value: Any) -> bool:
            return id(value) in modules or journal.knows(value)

        held = list(objects_in((each for edit in edits for each in edit.new), knows))
        before = [
            each.old if each.key is None else each.old.get(each.key) for each in changes if not each.is_log
        ]
        old = {id(each) for each in tensors_in(before)}
        kept = [each for each in held if (id(each) in old if isinstance(each, Tensor) else knows(each))]
        kinds = {type(each) for each in held if not (isinstance(each, Tensor) or is_data(each))}
        wanted = [*(edit.subject for edit in edits), *kept, *filter(journal.knows, kinds)]
        private = code.changes - {key for _, key in watch.places}
        # The others still have things where they were.
        for change in changes:
            change.undo()
        found = addresses(self._roots(part, self._given[part]), set(map(id, wanted)), knows, private)
        for change in changes:
            change.redo()
        names: dict[int, Any] = {key: ("at", address) for key, address in found.items()}
        for edit, its_names in named:
            if id(edit.subject) not in names:
                _refuse(part, code, its_names, "where no other rank can find it", "Keep it in an attribute.")
            for each in objects_in(edit.new, lambda each: id(each) in found):
                if id(each) in names or isinstance(each, Tensor) or _travels(each):
                    continue
                if not self._can_build(type(each)):
                    _refuse(part, code, its_names, f"to a {type(each).__name__}, which cannot be sent", _FIX)
                names[id(each)] = "built", type(each), *parts_of(each)
        return Update(edits, names)

    def _can_build(self, kind: type) -> bool:
        """Whether its items and attributes are all of it."""
        authors = self.code.authors
        return all(
            base in (object, tuple, list, dict) or authors.is_own(base.__module__) for base in kind.__mro__
        )

    def _roots(self, part: Part, given: list[Any]) -> dict[Any, Any]:
        own = {"": part.module, **GLOBAL_GENERATORS, **dict(enumerate(given)), **self.code.entries(part)}
        return own | {nn.Module.__name__: self._model}

    def find(self, part: Part, given: list[Any], address: Address) -> Any:
        """On another rank. `ABSENT` if it is behind a hook that this rank does not have."""
        roots = self._roots(part, given)
        if (value := at(roots, address)) is ABSENT and address[0] in roots:
            names = {each for each in address[1:] if isinstance(each, str) and not each.startswith("_")}
            fix = "Make it on every rank, before generate."
            _refuse(part, self.code.of([part], given), names, "inside an object that only its rank has", fix)
        return value


def _travels(value: Any) -> bool:
    return has_values(value) or is_data(value) or is_built_in(value)


def _refuse(part: Part, code: Code, names: set[str], how: str, fix: str) -> NoReturn:
    raise StagecutError(
        f"In generate, {part.path} changed {min(names, default='an object')} {how} ({code.where(names)}), "
        f"but code on other ranks depends on it. {fix}"
    )
