"""Finds the user's code that runs in each part and in the glue."""

import collections
import itertools
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import nn

from stagecut.compiler.model.overrides import is_overridden, own_forward
from stagecut.compiler.private.modules import (
    children_of,
    forward_hooks,
    forward_pre_hooks,
    global_forward_hooks,
)
from stagecut.compiler.program import Compilation
from stagecut.compiler.python_state.authors import Authors, package_of
from stagecut.runtime.generation.bytecode import may_call
from stagecut.runtime.generation.method import functions_in, module_name_of
from stagecut.runtime.generation.parts import Part
from stagecut.runtime.generation.reach import Code

#: Where code begins to run, by a name that every rank gives it.
Entries = dict[Any, Any]


class _WithPatchers(Authors):
    """A library whose hook or `forward` is on the model counts as the user's."""

    def __init__(self, authors: Authors) -> None:
        vars(self).update(vars(authors))
        self.patchers: set[str] = set()

    def is_own(self, name: Any) -> bool:
        return super().is_own(name) or package_of(name) in self.patchers


def users_overrides(compilation: Compilation) -> dict[nn.Module, Any]:
    """What runs as the forward of each module that a pass of the user's has overridden."""
    found, is_own = {}, compilation.skeleton.authors.is_own
    for path, overrides in compilation.ir.overrides.items():
        homes = (module_name_of(function) for each in overrides for function in functions_in(each.apply))
        if any(map(is_own, homes)) and is_overridden(module := compilation.model.get_submodule(path)):
            found[module] = vars(module)["forward"].__self__.forward
    return found


class UsersCode:
    """Lasts for one `generate`. A model from a library with no patch or hook has none."""

    def __init__(
        self,
        model: nn.Module,
        parts: Sequence[Part],
        authors: Authors,
        overrides: dict[nn.Module, Any],
        given: Any,
    ) -> None:
        """`given` is the `generate` method with its arguments, which the caller is about to run."""
        self.authors, self._model, self._given = _WithPatchers(authors), model, given
        self._whole = {part.module for part in parts}
        self._parts, self._outermost = parts, sys._getframe(1).f_code
        self._overrides, self._is_own = overrides, authors.is_own
        self._of_kinds: dict[type, Entries] = {}
        self._of_libraries: dict[str, Entries] = {}

    def entries(self, part: Part) -> Entries:
        """The hooks on the part's own module are glue."""
        found: Entries = {}
        for path, module in part.named_modules():
            self._add(found, path, module, with_hooks=bool(path))
        return found

    def of(self, parts: Iterable[Part], given: Iterable[Any] = ()) -> Code:
        """`given` is the code among their arguments."""
        roots = [each for part in parts for each in (*self.entries(part).values(), *part.modules())]
        roots += given
        # Nothing else leads into the forward of a module that they are given or have in a closure.
        reached = set((code := Code(self.authors, roots)).journal.owners.values())
        outside: Entries = {}
        for number, module in enumerate(reached.difference(*(part.modules() for part in self._parts))):
            if not any(map(self._whole.__contains__, module.modules())):
                self._add(outside, number, module, with_hooks=True)
        return Code(self.authors, [*roots, *outside.values()]) if outside else code

    def everything(self) -> list[Code]:
        """Empty if no code of the user's can run."""
        found = [self.glue(), self.of(filter(self.entries, self._parts))]
        return [each for each in found if each.functions]

    def glue(self) -> Code:
        """With the variables of those of its functions that are running."""
        found: Entries = {}
        modules = [self._model]
        for number, module in enumerate(modules):
            if module in self._whole:
                found |= self._hooks(number, module)
            else:
                self._add(found, number, module, with_hooks=True)
                modules += (each for each in children_of(module).values() if each is not None)
        roots, frames = [*self._given, self._model, *found.values()], self._frames()
        code = Code(self.authors, roots, frames)
        # All ranks run a module inside a part if the glue calls it itself.
        inner: Entries = {}
        reached = set(code.journal.owners.values()) - self._whole
        for part in self._parts if code.functions else ():
            for path, module in part.named_modules():
                name = path.rpartition(".")[2]
                if module in reached and any(may_call(each, name) for each in code.functions):
                    for each in module.modules():
                        self._add(inner, id(each), each, with_hooks=True)
                        inner[id(each)] = each
        return Code(self.authors, [*roots, *inner.values()], frames) if inner else code

    def line(self) -> str:
        """Where the user's code is now."""
        return next((f"{each.f_code.co_filename}:{each.f_lineno}" for each in self._frames()), "in a library")

    def _frames(self) -> list[FrameType]:
        """Those of the user's functions that `generate` has entered, the innermost first."""
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = itertools.takewhile(lambda each: each.f_code is not self._outermost, stack)
        return [each for each in inside if self.authors.is_own(each.f_globals.get("__name__"))]

    def _add(self, found: Entries, path: Any, module: nn.Module, with_hooks: bool) -> None:
        if (kind := type(module)) not in self._of_kinds:
            self._of_kinds[kind] = self._in_class(kind)
        for key, each in self._of_kinds[kind].items():
            found[path, *key] = each
        if (forward := own_forward(module)) is not None and self._is_users(forward):
            found[path, "forward"] = forward
        if module in self._overrides:
            found[path, "override"] = self._overrides[module]
        if with_hooks and (forward_hooks(module) or forward_pre_hooks(module)):
            found |= self._hooks(path, module)

    def _hooks(self, path: Any, module: nn.Module) -> Entries:
        return self._named(path, [*forward_pre_hooks(module).values(), *forward_hooks(module).values()])

    def _named(self, path: Any, hooks: Iterable[Any]) -> Entries:
        """Not by their places, since one rank may have a hook more."""
        found, counts = {}, collections.Counter[str]()
        for hook in filter(self._is_users, hooks):
            name = next(functions_in(hook)).__qualname__
            found[path, name, counts[name]] = hook
            counts[name] += 1
        return found

    def _in_class(self, kind: type) -> Entries:
        found = self._named("", (hook for table in global_forward_hooks() for hook in table.values()))
        found |= self._patches(torch.nn.functional.__name__)
        bases = [each for each in kind.__mro__ if each not in (nn.Module, object)]
        of_libraries = [each for each in bases if not self._is_own(each.__module__)]
        # A library calls the methods that it defines.
        called = {"forward", "__call__"}.union(*map(vars, of_libraries)) - {"__init__"}
        for depth, base in enumerate(bases):
            for name, each in vars(base).items():
                if type(each) is FunctionType and name in called and self._has_own_code(each):
                    found[depth, name] = each
            if base in of_libraries:
                found |= self._patches(base.__module__)
        return found

    def _patches(self, library: str) -> Entries:
        """The user's functions among its globals, and in its registries, as for kinds of attention."""
        if library not in self._of_libraries:
            found: Entries = {}
            for name, value in getattr(sys.modules.get(library), "__dict__", {}).items():
                if type(value) is FunctionType:
                    if self._has_own_code(value):
                        found[library, name] = value
                elif isinstance(value, Mapping) and self.authors.is_vouched(type(value).__module__):
                    found |= {
                        (library, name, key): each for key, each in value.items() if self._has_own_code(each)
                    }
            self._of_libraries[library] = found
        return self._of_libraries[library]

    def _has_own_code(self, function: Any) -> bool:
        """A library's own decorators, whoever wrote them, are part of it."""
        while type(function) is FunctionType:
            if self._is_own(module_name_of(function)):
                return True
            function = getattr(function, "__wrapped__", None)
        return False

    def _is_users(self, callee: Any) -> bool:
        """For a hook, or a forward that was set on one module."""
        homes = list(map(module_name_of, functions_in(callee)))
        self.authors.patchers.update(map(package_of, filter(self.authors.is_third_party, homes)))
        return any(map(self.authors.is_own, homes))
