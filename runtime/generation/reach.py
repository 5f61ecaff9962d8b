"""What some of the user's functions can get at, and which of it they read or change."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor

from stagecut.compiler.private.modules import (
    buffers_of,
)
from stagecut.compiler.private.tensors import has_values
from stagecut.compiler.python_state.authors import Authors
from stagecut.compiler.python_state.holders import Attributes, Holder
from stagecut.compiler.python_state.journal import Journal
from stagecut.compiler.python_state.names import (
    acts,
    depends_on,
    names_changed,
    names_used,
    only_fills,
    returns_something,
    where_used,
)
from stagecut.compiler.python_state.parts import parts as parts_in
from stagecut.compiler.torch_calls import is_in_place
from stagecut.runtime.generation.bytecode import only_resets, writes_to_an_argument
from stagecut.runtime.generation.method import functions_in
from stagecut.runtime.programs.backward_passes import UNCOUNTED

#: The name of what the code is given in a way that no bytecode shows.
_ROOT = "root"


class _FromRoots(Journal):
    """A journal passes over forwards and hooks. This one enters its roots, however it first meets them."""

    def __init__(self, authors: Authors, roots: Iterable[Any]) -> None:
        super().__init__(authors, looks_ahead=True)
        self.named_tensors: list[tuple[Any, str]] = []
        self._roots = {function for each in roots for function in functions_in(each)}

    def _found_function(self, function: FunctionType, name: str) -> bool:
        code, defaults = function.__code__, function.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        for key, value in (*zip(names, defaults, strict=False), *(function.__kwdefaults__ or {}).items()):
            self.watch(value, key)
        return super()._found_function(function, _ROOT if function in self._roots else name)

    def _found_tensor(self, tensor: Tensor, name: str) -> None:
        self.named_tensors.append((tensor, name))

    def spread_names(self) -> None:
        """What is in a container goes by all of its names, and not just the one that was met first."""
        for holder in [each for each in self.holders().values() if not isinstance(each, Attributes)]:
            held = list(parts_in(holder.value, in_full=False)) if len(holder.names) > 1 else []
            for each in held:
                if type(each) is tuple:
                    held += each
                elif isinstance(each, Tensor):
                    self.named_tensors += [(each, name) for name in holder.names]
                elif inner := self.holders().get((id(each), Holder)):
                    inner.names |= holder.names

    def watch_root(self, root: Any) -> None:
        """What a `partial` hands over goes by the name of its parameter, as a default does."""
        if type(root) is functools.partial and type(root.func) is FunctionType:
            code = root.func.__code__
            names = code.co_varnames[: code.co_argcount]
            for name, value in (*zip(names, root.args, strict=False), *root.keywords.items()):
                self.watch(value, name if name in code.co_varnames else _ROOT)
            root = root.func, root.args[len(names) :]
        self.watch(root, _ROOT)


class Code:
    """Functions of the user's, with all that they may call or get at."""

    def __init__(self, authors: Authors, roots: Sequence[Any], frames: Iterable[FrameType] = ()) -> None:
        self.journal = journal = _FromRoots(authors, roots)
        for frame in frames:
            journal.expect_with_nested(frame.f_code, frame.f_globals)
            for name, value in list(frame.f_locals.items()):
                journal.watch(value, name)
        for root in roots:
            journal.watch_root(root)
        journal.spread_names()
        self.functions = [code for code, _ in journal.entered]
        self.changes = {name for code in self.functions for name in names_changed(code)}
        self.acts = any(map(acts, self.functions))
        self.writes_uncounted = bool(UNCOUNTED & (journal.named if self.acts else self.changes))
        self._reads: dict[str, bool] = {}

    def only_observes(self, roots: Iterable[Any]) -> bool:
        """Whether these of its roots give the model nothing, by a result or by a write in place."""
        if any(returns_something(each.__code__) for root in roots for each in functions_in(root)):
            return False
        names = {name for code in self.functions for name in code.co_names}
        writes = any(map(is_in_place, names)) or "data" in self.changes
        return not (writes or any(map(writes_to_an_argument, self.functions)))

    def reads(self, name: str) -> bool:
        """Whether it may do more with what has this name than to set, fill or clear it."""
        if name not in self._reads:
            self._reads[name] = name in ("", _ROOT) or not all(
                (only_fills(code, {name}, may_clear=True) and not depends_on(code, {name}))
                or only_resets(code, name)
                for code in self.functions
                if name in names_used(code) or name in code.co_varnames or name in code.co_cellvars
            )
        return self._reads[name]

    def tensors(self) -> Iterator[tuple[Tensor, str]]:
        """Other than weights, each with a name by which the code has it."""
        journal = self.journal
        found = list(journal.named_tensors)
        for module in set(journal.owners.values()):
            found += [(each, name) for name, each in buffers_of(module).items() if name in journal.named]
        return ((each, name) for each, name in found if type(each) is Tensor and has_values(each))

    def where(self, names: Collection[str]) -> str:
        first = (f"{code.co_filename}:{code.co_firstlineno}" for code in self.functions)
        return where_used(self.functions, names) or next(first, "in a library")
