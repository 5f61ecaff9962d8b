"""Notes what a run of the model's Python changes, so that it can be undone.

Python reaches an old object only through its arguments, globals and closures, and then by attributes that
its code names. The journal follows the same ways just before each function first runs, and keeps a shallow
copy of what it finds.
"""

import random
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from torch import nn

from stagecut.compiler.private.modules import BUFFERS, buffers_of
from stagecut.compiler.python_state import contents, holders
from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.compiler.python_state.holders import Holder
from stagecut.compiler.python_state.iterators import Lookahead, Position, can_look_ahead
from stagecut.compiler.python_state.ledger import Change
from stagecut.compiler.python_state.names import names_used
from stagecut.compiler.python_state.output import HeldOutput
from stagecut.compiler.python_state.parts import parts
from stagecut.compiler.python_state.walk import CONTAINERS, SMALL, TORCH_KEEPS, Walk

_SETS_SHARED = ("set", "clear", "setvalue")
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
        self._names_in: dict[types.CodeType, frozenset[str]] = {}
        #: The user's functions that have run, with their globals.
        self.entered: list[tuple[types.CodeType, dict[str, Any]]] = []

    def enter(self, frame: types.FrameType) -> frozenset[str]:
        """Call it before a function runs. Returns the names that it uses, if it is the user's."""
        if self._shared and frame.f_code.co_name in _SETS_SHARED:
            self._watch_shared(frame.f_locals.get("self"))
        names = self._names_in.get(frame.f_code)
        if names is None:
            # What an import does happens once, and must stay.
            module = frame.f_globals.get("__name__")
            if (self._authors.is_own(module) or self._may_draw(frame.f_code, module)) and _is_importing(
                frame
            ):
                return _NO_NAMES
            names = self.expect(frame.f_code, frame.f_globals)
        return names

    def expect(self, code: types.CodeType, space: dict[str, Any]) -> frozenset[str]:
        names = _NO_NAMES
        is_own = self._authors.is_own(space.get("__name__"))
        if self._may_draw(code, space.get("__name__")):
            self._follow([(random.random, "random"), (np.random.rand, "random")])
            names = frozenset({"random"})
        if is_own:
            names = names_used(code)
            self.entered.append((code, space))
            self.use(names, space)
            self._hold_builtins(space, names)
        self._names_in[code] = names
        return names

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

    def _found_function(self, function: types.FunctionType, name: str) -> None:
        # A module's forward and hooks belong to its own call.
        if self._looks_ahead and name not in ("forward", "") and function.__code__ not in self._names_in:
            self._expect_with_nested(function.__code__, function.__globals__)

    def _expect_with_nested(self, code: types.CodeType, space: dict[str, Any]) -> None:
        self.expect(code, space)
        for each in code.co_consts:
            if isinstance(each, types.CodeType):
                self._expect_with_nested(each, space)

    def watch_library_module(self, module: nn.Module) -> None:
        """Its attributes, buffers and small containers. That is enough where no code of the user runs."""
        attributes, buffers = vars(module), vars(module)[BUFFERS]
        self._add(holders.SomeAttributes(attributes, self._is_users_attribute), dict)
        self._add(holders.Attributes(buffers), dict)
        self.owners[id(buffers)] = module
        pending = [attributes[name] for name in attributes.keys() - TORCH_KEEPS]
        for value in pending:
            is_new = (
                type(value) in CONTAINERS and len(value) <= SMALL and (id(value), Holder) not in self._holders
            )
            if is_new and (holder := contents.holder_of(value, in_full=True)):
                self._add(holder, Holder)
                pending += parts(value, in_full=True)

    def is_buffer(self, change: Change) -> bool:
        owner = self.owners.get(id(change.holder.value))
        return owner is not None and change.holder.value is buffers_of(owner)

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

    def is_one_way(self, name: str, value: Any) -> bool:
        """Whether it watches an iterator, of this name or this very one, that cannot take an item back."""
        one_way = (
            each for each in self._first if not each.reversible and id(each.value) not in self._lookaheads
        )
        return any(name in each.names or value is each.value for each in one_way)

    def _hold(self, value: Any, name: str) -> None:
        if self._output:
            self._output.hold(value, self._authors, self._tables_with(value, name))

    def _tables_with(self, value: Any, name: str) -> Iterator[tuple[Any, str]]:
        for holder in list(self._first):
            table = holders.CellTable(holder.value) if type(holder.value) is types.CellType else holder.value
            if type(table) in (dict, holders.CellTable) and table.get(name) is value:
                yield table, name

    def _hold_builtins(self, space: dict[str, Any], names: Collection[str]) -> None:
        if self._output:
            self._output.hold_builtins(space, names, self._take_item if self._lookaheads else None)

    def _position(self, iterator: Any, name: str) -> Holder:
        position = Position(iterator)
        if position.reversible or not can_look_ahead(iterator):
            return position
        # Only `next` looks ahead. A loop would still move the iterator itself.
        self._add(position, Iterator).names.add(name)
        ahead = self._authors.lookaheads.setdefault(id(iterator), Lookahead(iterator))
        self._lookaheads[id(iterator)] = ahead
        for code, space in self.entered:
            self._hold_builtins(space, names_used(code))
        return ahead

    def _take_item(self, real: Any, iterator: Any, *default: Any) -> Any:
        ahead = self._lookaheads.get(id(iterator))
        return ahead.take(*default) if ahead else real(iterator, *default)

    def _watch_shared(self, value: Any) -> None:
        if id(value) in self._shared and (holder := contents.shared_holder(value)):
            self._add(holder, Holder).names.add(self._shared[id(value)])


def _is_importing(frame: Any) -> bool:
    """Whether an import, begun by the model's code, is what runs this frame."""
    while frame and not str(frame.f_globals.get("__name__")).startswith("stagecut."):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
