"""Modules that passes replace or add. The model holds them only while it is compiled, and in a Pipeline."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import is_under, join_path
from stagecut.compiler.ir.derivation import Derivation, storages_of
from stagecut.compiler.private.modules import children_of


@dataclass(frozen=True)
class _Substitution:
    #: The position in the list of the pass that asked for it.
    author: int
    path: str
    #: None for a module that is added.
    old: nn.Module | None
    new: nn.Module
    #: What each of its tensors was made from.
    sources: dict[str, list[str]]


class Substitutions:
    """Passes start again when this grows, so a request that has been met already changes nothing."""

    def __init__(self, earlier: "Substitutions | None" = None) -> None:
        self.author = 0
        #: Whether the weights are placed, so that no new request can be met.
        self.closed = False
        #: Whether it has grown since the model was lowered.
        self.pending = False
        self._active: list[_Substitution] = []
        self._made: dict[tuple[int, str], _Substitution] = earlier._made if earlier else {}
        self._model_storages: Callable[[], dict[StorageWeakRef, str]] = dict

    @property
    def change_the_model(self) -> bool:
        return bool(self._active)

    def replaced(self) -> dict[str, nn.Module]:
        """What the model had at each path that now holds something else."""
        return {
            join_path(each.path, name): module
            for each in reversed(self._active)
            if each.old is not None
            for name, module in each.old.named_modules()
        }

    def sources(self) -> dict[str, list[list[str]]]:
        """What each new tensor was made from, by every pass that made one of that name."""
        found: dict[str, list[list[str]]] = {}
        for each in self._active:
            for name, sources in each.sources.items():
                found.setdefault(join_path(each.path, name), []).append(sources)
        return found

    def request(self, path: str, old: nn.Module | None, make: Callable[[], nn.Module]) -> None:
        if any(each.author >= self.author and is_under(path, each.path) for each in self._active):
            return
        if self.closed:
            raise StagecutError(
                f"it changes the module {path} only for this batch or mode, and weights cannot move now. "
                "Replace and add the same modules on every run."
            )
        made = self._made.get((self.author, path))
        if made is None or made.old is not old:
            with Derivation(self._model_storages()) as derivation:
                new = make()
            if not isinstance(new, nn.Module):
                raise StagecutError(f"got a {type(new).__name__} for {path}. Return a torch.nn.Module.")
            if new is old:
                return
            made = _Substitution(self.author, path, old, new, derivation.of(new))
            self._made[self.author, path] = made
        self._active.append(made)
        self.pending = True

    def is_added(self, path: str) -> bool:
        return any((each.author, each.path, each.old) == (self.author, path, None) for each in self._active)

    @contextlib.contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        before = [(module, dict(children_of(module))) for module in model.modules()] if self._active else []
        before += [
            (module, dict(children_of(module))) for each in self._active for module in each.new.modules()
        ]
        self.pending = False
        self._model_storages = functools.cache(functools.partial(storages_of, model))
        try:
            self.install(model)
            yield
        finally:
            for module, children in before:
                children_of(module).clear()
                children_of(module).update(children)

    def install(self, model: nn.Module) -> None:
        if not self._active:
            return
        present = set(model.modules())
        # A module that the model holds under several names is replaced under all of them.
        sites: dict[nn.Module | None, list[tuple[nn.Module, str]]] = {}

        def note_sites(holder: nn.Module) -> None:
            for name, child in children_of(holder).items():
                sites.setdefault(child, []).append((holder, name))

        for module in present:
            note_sites(module)
        for each in self._active:
            parent_path, _, name = each.path.rpartition(".")
            parent = model.get_submodule(parent_path)
            places = [(parent, name)] if each.old is None else sites.pop(each.old, [])
            for holder, key in places:
                children_of(holder)[key] = each.new
            sites.setdefault(each.new, []).extend(places)
            for module in set(each.new.modules()) - present:
                module.training = (parent if each.old is None else each.old).training
                present.add(module)
                note_sites(module)
