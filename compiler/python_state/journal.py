"""Notes what a run of the model's Python changes, so that it can be undone.

Python reaches an old object only through its arguments, globals and closures, the results of its calls, and
then by attributes that its code names. The journal follows the same ways just before the code does, and keeps
a shallow copy of what it finds.
"""

import logging
import os
import random
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from stagecut.compiler.private.modules import buffers_of, children_of
from stagecut.compiler.python_state import contents, holders
from stagecut.compiler.python_state.ages import begin_run, is_old
from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.compiler.python_state.holders import Holder
from stagecut.compiler.python_state.iterators import FORGETFUL, Lookahead, Position, can_look_ahead, sources
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import ASSIGNS, names_used
from stagecut.compiler.python_state.output import HeldOutput
from stagecut.compiler.python_state.parts import parts
from stagecut.compiler.python_state.profiling import unwatched
from stagecut.compiler.python_state.signals import handles_signal
from stagecut.compiler.python_state.walk import CONTAINERS, IMMUTABLE, SMALL, TORCH_KEEPS, Walk
from stagecut.compiler.structure import tensors_in

SETS_SHARED = ("set", "clear", "setvalue")
_NO_NAMES: frozenset[str] = frozenset()


class Journal(Walk):
    def __init__(
        self,
        authors: Authors,
        rewritten: Collection[int] = (),
        output: HeldOutput | None = None,
        looks_ahead: bool = False,
    ) -> None:
        """With `looks_ahead`, each helper function that can be reached counts as if it had run."""
        super().__init__(authors, rewritten)
        self._output, self._looks_ahead = output, looks_ahead
        self._lookaheads: dict[int, Lookahead] = {}
        self._takes_items = False
        #: The ids of the iterators that those draw from.
        self._sources: set[int] = set()
        self._young: set[int] = set()
        #: The signal's handler that is running, which is no part of the model.
        self._handler: types.FrameType | None = None
        self._names_in: dict[types.CodeType, frozenset[str]] = {}
        #: The code of the functions that it has found, and of those that the running code can make.
        self._known_code: set[types.CodeType] = set()
        #: The user's functions that have run, with their globals.
        self.entered: list[tuple[types.CodeType, dict[str, Any]]] = []
        #: If it looks ahead, the tensors other than buffers that can be reached, with a name of each.
        self.tensors: dict[int, tuple[torch.Tensor, str]] = {}

    def enter(self, frame: types.FrameType) -> frozenset[str]:
        """Call it before a function runs. Returns the names that it uses, if it is the user's."""
        if self._handler:
            return _NO_NAMES
        code = frame.f_code
        if self._shared and code.co_name in SETS_SHARED:
            self._watch_shared(frame.f_locals.get("self"))
        if self._homes and code.co_argcount and package_of(frame.f_globals.get("__name__")) in self._homes:
            self._library_method(frame.f_locals.get("self"), code.co_names)
        names = self._names_in.get(code)
        if names is None:
            # What an import does happens once, and must stay.
            module = frame.f_globals.get("__name__")
            is_own = self._authors.is_own(module)
            if (is_own or self._may_draw(code, module)) and _is_importing(frame):
                return _NO_NAMES
            if is_own and handles_signal(frame):
                self._handler = frame
                return _NO_NAMES
            if is_own and not self.entered:
                begin_run()
            names = self.expect(code, frame.f_globals)
            for name, value in list(frame.f_locals.items()) if is_own else ():
                self._meet(value, name)
            if is_own and code not in self._known_code and set(code.co_freevars) - {"__class__"}:
                self._follow([(each, code.co_name) for each in self._authors.closures_running(frame)])
        elif names and code.co_argcount and code.co_name != "__init__":
            self._meet(frame.f_locals.get(code.co_varnames[0]), code.co_name)
        return names

    @property
    def hears_returns(self) -> bool:
        return bool(self.entered or self._handler)

    def undo(self) -> None:
        super().undo()
        if self._output:
            self._output.remove_created()

    def is_users(self, code: types.CodeType) -> bool:
        """For a function that has run."""
        return bool(self._names_in.get(code))

    def returned(self, frame: types.FrameType, result: Any) -> None:
        """Call it when a function returns. A library's may hand the user's code an object that it keeps."""
        caller = frame.f_back
        if self._handler:
            self._handler = None if frame is self._handler else self._handler
            return
        if not (caller and self.is_users(caller.f_code)) or self.is_users(frame.f_code):
            return
        if package_of(frame.f_globals.get("__name__")) not in ("stagecut", "torch", "numpy"):
            is_global = type(result) is dict and any(result is each for each in frame.f_globals.values())
            (self.watch if is_global else self._meet)(result, frame.f_code.co_name)

    def _meet(self, value: Any, name: str) -> None:
        """The user's code has this value, which no name may have led to."""
        kind = type(value)
        if kind in IMMUTABLE or kind is tuple or id(value) in self._seen or id(value) in self._young:
            return
        if issubclass(kind, torch.Tensor | nn.Module | types.FunctionType | types.MethodType | Iterator):
            return
        if issubclass(kind, types.ModuleType | logging.Logger) or is_old(value):
            self.watch(value, name)
        else:
            self._young.add(id(value))

    def _library_method(self, subject: Any, names: Collection[str]) -> None:
        """It may change what lies behind the attributes that it names."""
        if holder := self._of_libraries.get(id(subject)):
            new = holder.value.keys() & names
            self._authors.used_by_methods.setdefault(type(subject), set()).update(new)
            self._follow([(holder.value[each], name) for each in new for name in [*holder.names] or [each]])

    def expect(self, code: types.CodeType, space: dict[str, Any]) -> frozenset[str]:
        names = _NO_NAMES
        if self._may_draw(code, space.get("__name__")):
            self._follow([(random.random, "random"), (np.random.rand, "random")])
            names = frozenset({"random"})
        if self._authors.is_own(space.get("__name__")):
            names = names_used(code).union(self._authors.computed.get(code, ()))
            self.entered.append((code, space))
            self._known_code.update(each for each in code.co_consts if type(each) is types.CodeType)
            # In a branch that has not run, nothing shows what `getattr` would ask for.
            self.use(names | {"attrgetter"} if self._looks_ahead and "getattr" in names else names, space)
            self._hold_builtins(space, names)
        self._names_in[code] = names
        return names

    def pass_over(self, code: types.CodeType) -> None:
        """That it can be reached does not make it count as if it had run."""
        self._names_in[code] = _NO_NAMES

    def _may_draw(self, code: types.CodeType, module: Any) -> bool:
        """Whether it may use the global generator of `random` or numpy."""
        if self._authors.is_third_party(module):
            return any("random" in name for name in code.co_names)
        return "random" in code.co_names and package_of(module) not in (
            "stagecut",
            "torch",
            "numpy",
            "random",
        )

    def _found_function(self, function: types.FunctionType, name: str) -> bool:
        self._known_code.add(function.__code__)
        if not self._looks_ahead or function.__code__ in self._names_in:
            return True
        # A module's forward and hooks belong to its own call.
        if name not in ("forward", ""):
            self.expect_with_nested(function.__code__, function.__globals__)
        return name != "forward"

    def _found_torch_function(self, name: str) -> None:
        if self._looks_ahead:
            self.use({name}, {})

    def _found_tensor(self, tensor: torch.Tensor, name: str) -> None:
        if self._looks_ahead:
            self.tensors[id(tensor)] = tensor, name
            if isinstance(tensor, nn.Parameter):
                self._found_weight(tensor)

    def _found_weight(self, weight: torch.Tensor) -> None:
        prefix = "" if self._looks_ahead else ASSIGNS
        self._add(holders.SomeAttributes(vars(weight), lambda name, _: prefix + name in self.named), dict)

    def _found_class(self, kind: type) -> None:
        # No code names it, and a branch that has not run may apply it.
        if self._looks_ahead and issubclass(kind, torch.autograd.Function):
            self.watch(vars(kind).get("backward"), "backward")

    def expect_with_nested(self, code: types.CodeType, space: dict[str, Any]) -> None:
        self.expect(code, space)
        for each in code.co_consts:
            if isinstance(each, types.CodeType) and each not in self._names_in:
                self.expect_with_nested(each, space)

    def watch_library_module(self, module: nn.Module) -> None:
        """Its attributes, buffers and small containers. That is enough where no code of the user runs."""
        attributes = vars(module)
        self._add(holders.SomeAttributes(attributes, self._is_users_attribute), dict)
        self.watch_buffers(module)
        pending = [attributes[name] for name in attributes.keys() - TORCH_KEEPS]
        for value in pending:
            is_new = (
                type(value) in CONTAINERS and len(value) <= SMALL and (id(value), Holder) not in self._holders
            )
            if is_new and (holder := contents.holder_of(value, in_full=True)):
                self._add(holder, Holder)
                pending += parts(value, in_full=True)

    def watch_buffers(self, module: nn.Module) -> None:
        """Even if it has none yet."""
        self._add(holders.Attributes(buffers := buffers_of(module)), dict)
        self.owners[id(buffers)] = module

    def is_buffer(self, change: Change) -> bool:
        return self.is_buffers(change.holder)

    def is_librarys(self, change: Change) -> bool:
        """Whether it is in or behind an attribute of a library's object that the user's code never names."""
        for holder in self._of_libraries.values():
            if holder is change.holder:
                return change.key not in self.named
            if names := {name for name, each in holder.value.items() if each is change.holder.value}:
                return names.isdisjoint(self.named)
        return False

    def place_of(self, change: Change) -> tuple[int, Any]:
        """The same in lowering and afterwards, though the fake model has tables of its own."""
        return id(self.owners.get(id(change.holder.value), change.holder.value)), change.key

    def hooked(self, change: Change) -> nn.Module | None:
        """The module whose hooks it changes, if any."""
        return self.owners.get(id(change.holder.value)) if isinstance(change.key, int) else None

    def configured(self, change: Change) -> nn.Module | None:
        """The module whose child, or whose setting that no code of the user's need name, it changes."""
        table = change.holder.value
        parent = next((each for each in self.owners.values() if children_of(each) is table), None)
        if parent is not None:
            return parent
        owner = self.owners.get(id(table))
        if owner is None or table is not vars(owner) or change.key not in change.old:
            return None
        is_librarys = not self._authors.is_own(type(owner).forward.__module__)
        return owner if is_librarys or change.key == "training" else None

    def watch_gains(self, changes: Iterable[Change]) -> set[Holder]:
        """Watches the objects that these have put in reach, and returns the holders that are new."""
        known = set(self._first)
        for change in changes:
            holder = change.holder
            is_cache = isinstance(holder, contents.Cache)
            gained = holder.results() if is_cache else holder.gained(change.old, change.new, change.key)  # type: ignore[attr-defined]
            self._follow([(each, name) for each in gained for name in change.names])
        return self._first.keys() - known

    def is_buffers(self, holder: Holder) -> bool:
        owner = self.owners.get(id(holder.value))
        return owner is not None and holder.value is buffers_of(owner)

    def held(self) -> Iterator[Any]:
        """What is in the containers that it has found, and behind the names that the code uses."""
        for value in self._seen.values():
            yield from parts(value, in_full=False)
        for holder, state in self._first.items():
            if isinstance(holder, holders.Attributes):
                yield from (state[name] for name in self.named & state.keys())

    def keys(self, in_lists: bool) -> Iterator[Any]:
        """Those of the dicts that it has found, the members of the sets, and perhaps those of the lists."""
        # All of an optimizer is watched, also where the code reads only its learning rate.
        optimizers = [each for each in self._seen.values() if isinstance(each, torch.optim.Optimizer)]
        unread = {id(each.state) for each in optimizers if "state" not in self.named}
        if "params" not in self.named:
            unread |= {id(group["params"]) for each in optimizers for group in each.param_groups}
        kinds = (dict, set, frozenset, *([list, tuple] if in_lists else []))
        for key, value in self._seen.items():
            if isinstance(value, kinds) and key not in unread and not contents.is_large(value):
                yield from dict.keys(value) if isinstance(value, dict) else parts(value, in_full=False)

    def containers(self) -> set[str]:
        """The names of the lists, dicts and the like that it watches."""
        return {name for each in self._first if isinstance(each.value, CONTAINERS) for name in each.names}

    def places(self, name: str) -> set[int]:
        """The ids of the tables that have this name, and of the objects that it leads to."""
        return {
            id(holder.value)
            for holder, state in self._first.items()
            if name in holder.names
            or (
                isinstance(holder, holders.Attributes)
                and name in state
                and not isinstance(state[name], types.ModuleType | nn.Module | type)
            )
        }

    def variables(self, name: str) -> dict[int, Any]:
        """The attributes and closures' variables of this name, by the id of their table or cell."""
        return {
            id(holder.value): state[name] if isinstance(holder, holders.Attributes) else state
            for holder, state in self._first.items()
            if (isinstance(holder, holders.Variable) and name in holder.names)
            or (isinstance(holder, holders.Attributes) and name in state)
        }

    def is_one_way(self, name: str, value: Any) -> bool:
        """Whether it watches an iterator, of this name or this very one, that cannot take an item back."""
        one_way = (
            each for each in self._first if not each.reversible and id(each.value) not in self._lookaheads
        )
        return any(name in each.names or value is each.value for each in one_way)

    def _hold(self, value: Any, name: str) -> None:
        if self._output and not isinstance(value, Holder):
            self._output.hold(value, self._authors, self._tables_with(value, name))

    def _tables_with(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        for holder in list(self._first):
            table = holders.CellTable(holder.value) if type(holder.value) is types.CellType else holder.value
            if type(table) in (dict, holders.CellTable) and table.get(name) is value:
                yield table, name

    def _hold_builtins(self, space: dict[str, Any], names: Collection[str]) -> None:
        if self._output:
            others = {"getattr": self._by_name, "setattr": self._by_name}
            self._output.hold_builtins(
                space, names, others | {"next": self._take_item} if self._takes_items else others
            )

    def _by_name(self, real: Any, subject: Any, name: Any, /, *rest: Any) -> Any:
        caller = sys._getframe(3)
        names = {name, ASSIGNS + name} if real is setattr else {name}
        if type(name) is str and not names <= self._names_in.get(caller.f_code, names):
            self._authors.computed.setdefault(caller.f_code, set()).update(names)
            self._names_in[caller.f_code] |= names
            with unwatched():
                self.use(names, caller.f_globals)
        return real(subject, name, *rest)

    def _position(self, iterator: Any, name: str) -> Holder:
        position = Position(iterator)
        if type(iterator) in FORGETFUL:
            self._hold_next()
        own = {id(iterator), *map(id, sources(iterator))}
        if position.reversible or not can_look_ahead(iterator) or own & self._sources:
            return position
        self._sources |= own
        # Only `next` looks ahead. A loop would still move the iterator itself.
        self._add(position, Iterator).names.add(name)
        ahead = self._authors.lookaheads.setdefault(id(iterator), Lookahead(iterator))
        self._lookaheads[id(iterator)] = ahead
        self._hold_next()
        return ahead

    def _hold_next(self) -> None:
        self._takes_items = True
        for code, space in self.entered:
            self._hold_builtins(space, names_used(code))

    def _take_item(self, real: Any, iterator: Any, *default: Any) -> Any:
        if type(iterator) in FORGETFUL and self.knows(iterator) and not iterator.__length_hint__():
            return real(iter(()), *default)
        ahead = self._lookaheads.get(id(iterator))
        return ahead.take(*default) if ahead else real(iterator, *default)

    def watch_batch(self, batch: Any) -> None:
        """The values without tensors in a run's own copy of the microbatch."""
        for value in batch.values() if isinstance(batch, dict) else batch:
            if not tensors_in(value):
                self.watch(value, deep=True)

    def watch_all_shared(self) -> None:
        """What other threads and processes may set too, and so is not watched by default."""
        for key in list(self._shared):
            self._watch_shared(self._seen[key])

    def watch_environment(self) -> None:
        if names := self.named & {"environ", "getenv"}:
            self._add(holders.Accessed(os.environ, os.environ.copy, os.environ.update), Holder).names |= names

    def _watch_shared(self, value: Any) -> None:
        if id(value) in self._shared and (holder := contents.shared_holder(value)):
            self._add(holder, Holder).names.add(self._shared[id(value)])


def _is_importing(frame: Any) -> bool:
    """Whether an import, begun by the model's code, is what runs this frame."""
    while frame and not str(frame.f_globals.get("__name__")).startswith("stagecut."):
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
