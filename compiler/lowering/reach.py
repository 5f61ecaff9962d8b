"""What a call's own Python could get at, also through helpers and branches that have not run yet."""

import functools
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.graph.state_names import outside_name
from stagecut.compiler.lowering.arguments import examples
from stagecut.compiler.lowering.script import BackwardCode, Line, Script
from stagecut.compiler.model.former_weights import current
from stagecut.compiler.private.dispatch import FakeTensor
from stagecut.compiler.private.modules import buffers_of
from stagecut.compiler.python_state.holders import Holder
from stagecut.compiler.python_state.journal import SETS_SHARED, Journal
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import (
    ASSIGNS,
    asks_identity,
    depends_on,
    fills_an_argument,
    keys_used,
    names_changed,
    only_fills,
    only_looks_up,
    where_used,
)
from stagecut.compiler.python_state.walk import CONTAINERS

_HOOKS_OWN = "what a hook adds to"


class Reach:
    def __init__(
        self, script: Script, functions: Iterable[Any], roots: Iterable[Any], without: Iterable[Any] = ()
    ) -> None:
        """`functions` are pairs of code and globals. It does not look ahead into the code in `without`."""
        self._script = script
        #: What built-in functions write to.
        self._written: set[str] = set()
        self._followed: set[Any] = set()
        self._journal = Journal(script.authors, script.lessons.rewritten, looks_ahead=True)
        for code in without:
            self._journal.pass_over(code)
        for code, space in functions:
            self._journal.expect_with_nested(code, space)
        for root in roots:
            self._journal.watch(root, "root")
        if not self.names.isdisjoint(SETS_SHARED):
            self._journal.watch_all_shared()

    @classmethod
    def of(cls, line: Line, script: Script) -> "Reach":
        shared = line.call.original
        return cls._of([line], script.lines[shared.index : shared.end] if shared else [line], script)

    @classmethod
    def of_backward(
        cls, code: Sequence[BackwardCode], script: Script, context: Mapping[str, Any] | None = None
    ) -> "Reach":
        reach = cls(script, (), (each.function for each in code))
        for each in code:
            reach._note_built_in(each.function)
        for name, value in (context or {}).items():
            reach._journal.watch(value, name)
        for value in (value for each in code for value in each.handed if reach.has_code):
            reach._journal.watch(value, "root" if isinstance(value, types.FunctionType) else "")
        return reach

    @classmethod
    def of_all(cls, calls: Iterable[Line], script: Script) -> "Reach":
        """Of these calls together, and of those inside them."""
        own = [line for line in calls if line.call.all_names]
        inside = [each for line in own for each in script.lines[line.index : line.end] if each.call]
        shared = {each.call.original: None for each in inside if each.call.original}
        recorded = [each for line in shared for each in script.lines[line.index : line.end]]
        return cls._of([each for each in inside if each.call.names], inside + recorded, script)

    @classmethod
    def _of(cls, calls: list[Line], recorded: list[Line], script: Script) -> "Reach":
        functions = {
            code: space for each in recorded if each.call for code, space in each.call.functions.items()
        }
        roots = [each for line in calls for each in (line.call.callee, *examples(line.arguments))]
        hooks = {getattr(each.function, "__code__", None) for each in script.in_backward}
        return cls(script, functions.items(), roots if functions else [], hooks)

    def _note_built_in(self, hook: Any) -> None:
        """A hook such as `log.append` or `partial(setattr, module, "grad")` has no bytecode to tell by."""
        if isinstance(hook, types.BuiltinMethodType) and isinstance(
            hook.__self__, (*CONTAINERS, torch.Tensor)
        ):
            name, subject = _HOOKS_OWN, hook.__self__
        elif isinstance(hook, functools.partial) and [type(each) for each in hook.args[1:]] == [str]:
            if isinstance(hook.func, types.FunctionType) and self._script.authors.is_own(
                hook.func.__module__
            ):
                return
            subject, name = hook.args
        else:
            return
        self._written.add(name)
        self._journal.use({name, ASSIGNS + name}, {})
        self._journal.watch(subject, name)

    @property
    def names(self) -> set[str]:
        return self._journal.named

    @property
    def functions(self) -> list[types.CodeType]:
        return [code for code, _ in self._journal.entered]

    @property
    def with_globals(self) -> list[tuple[types.CodeType, dict[str, Any]]]:
        """Its `functions`, each with its globals."""
        return self._journal.entered

    @property
    def has_code(self) -> bool:
        """Whether any of it is the user's."""
        return bool(self._journal.entered or self._written)

    def sees(self, change: Change) -> bool:
        return bool(change.names & self._journal.named) and self._journal.watches(change.holder)

    def watches(self, holder: Holder) -> bool:
        return self._journal.watches(holder)

    def holders(self, with_buffers: bool = False) -> dict[Any, Holder]:
        """By default without the tables of buffers, which `tensors` has."""
        found = self._journal.holders().items()
        return {key: each for key, each in found if with_buffers or not self._journal.is_buffers(each)}

    def first_changes(self) -> list[Change]:
        """Those in places that have changed for the first time, as when a first call makes an object."""
        changes = [each for each in self._journal.changes() if each.place not in self._followed]
        self._followed.update(each.place for each in changes)
        return changes

    def follow(self, changes: list[Change]) -> None:
        """Watches the objects that they have put in place."""
        self._journal.watch_gains(changes)

    def tensors(self) -> Iterator[tuple[str, str, Callable[[], Any]]]:
        """The lasting tensors that it names: the graph's name for each, the user's, and a getter."""
        others, owners = dict(self._journal.tensors), self.modules()
        for path, module in self._script.modules.items() if owners else ():
            for table in (buffers_of(module), vars(module)) if module in owners else ():
                for name in table.keys() & self.names:
                    if type(table[name]) in (torch.Tensor, FakeTensor):
                        others.pop(id(table[name]), None)
                        yield (full := join_path(path, name)), full, functools.partial(table.get, name)
        for tensor, name in others.values():
            yield outside_name(tensor), name, functools.partial(operator.getitem, (tensor,), 0)

    def keys(self) -> Iterator[Any]:
        """The values by which its code may tell one object from another."""
        return self._journal.keys(in_lists=any(asks_identity(code) for code, _ in self._script.functions))

    def held(self) -> Iterator[Any]:
        """The values behind the names that it uses."""
        return self._journal.held()

    def modules(self) -> set[nn.Module]:
        return set(self._journal.owners.values())

    def weights(self, recurse: bool = False) -> Iterator[torch.Tensor]:
        """With `recurse`, also those that only a module's own methods lead to, as `zero_grad` does."""
        found = (current(each) for each, _ in self._journal.tensors.values())
        yield from (each for each in found if isinstance(each, nn.Parameter))
        for module in self.modules():
            yield from module.parameters(recurse)

    def can_tell_modules_apart(self) -> bool:
        """Whether it may act on which module or weight it has, as in `self in TAPS`, not on attributes."""
        marks = (nn.Module, nn.Parameter, weakref.ref)
        return bool(self.names & {"id", "hash"}) or any(
            isinstance(each, marks) for each in self._journal.held()
        )

    def depends_on(self, names: set[str], in_messages: bool = False) -> bool:
        return any(depends_on(code, names, in_messages) for code, _ in self._journal.entered)

    def only_looks_up(self, names: set[str]) -> bool:
        return all(only_looks_up(code, names) for code, _ in self._journal.entered)

    def has_several_keys(self, names: set[str]) -> bool:
        """Whether one function uses the dicts of these names with several, such as a neighbour's."""
        return any(len(keys_used(code, names)) > 1 for code in self.functions)

    def keys_for(self, names: set[str]) -> dict[int, Any]:
        """The keys that it has at hand for those dicts, by where each is kept."""
        ends = {key[-1] for code in self.functions for key in keys_used(code, names)}
        return {place: each for name in ends for place, each in self._journal.variables(name).items()}

    def where(self, names: set[str]) -> str | None:
        return where_used((code for code, _ in self._journal.entered), names)

    def only_fills(self, change: Change, may_clear: bool) -> bool:
        """Whether it never looks into the container."""
        return self.only_fills_named(change.names, may_clear)

    def only_fills_named(self, names: set[str], may_clear: bool) -> bool:
        return all(only_fills(code, names, may_clear) for code, _ in self._journal.entered)

    def places(self, name: str) -> set[int]:
        return self._journal.places(name)

    def changes(self) -> set[str]:
        """The names that its code evidently assigns or writes into."""
        return {name for code, _ in self._journal.entered for name in names_changed(code)} | self._written

    def changers(self, names: set[str]) -> set[Any]:
        """The functions in it that evidently change one of these."""
        return {code for code, _ in self._journal.entered if names & names_changed(code)}

    def may_change(self) -> set[str]:
        """Also the containers that it names, if it fills one that it is handed."""
        fills = any(fills_an_argument(code) for code, _ in self._journal.entered)
        return self.changes() | (self.names & self._script.containers if fills else set())

    def assigns(self) -> set[str]:
        named = self._journal.named
        return named if "setattr" in named else {name[1:] for name in named if name.startswith(ASSIGNS)}
