"""The model's structure as it was compiled, which stays valid after the runtime shards its weights."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import TensorSpec, join_path
from stagecut.compiler.model.moe import expert_candidates, router_parameters
from stagecut.compiler.private.modules import COMPILED_CHILD, buffers_of, children_of, parameters_of
from stagecut.compiler.python_state.authors import Authors

#: A module's class and the name of an attribute, so that it holds for alike blocks too.
Attribute = tuple[type, str]


@dataclass
class Entry:
    live: nn.Module
    kind: type[nn.Module]
    #: Attribute names to first paths, so that shared modules and tied weights have one name.
    children: dict[str, str | None]
    parameters: dict[str, str | None]
    #: Attributes that only repeat the module's position in a list.
    indices: tuple[str, ...] = ()


class Skeleton:
    """Names and shapes, and the modules themselves. It holds no tensor."""

    def __init__(self, model: nn.Module, vouched: Iterable[str] = ()) -> None:
        """`vouched` names the libraries whose models keep no Python state of the user's."""
        self.model = model
        self.modules: dict[str, nn.Module] = dict(model.named_modules())
        for path, module in self.modules.items():
            _check_supported(path, module)
        paths = {id(module): path for path, module in self.modules.items()}
        names: dict[int, str] = {}
        self.parameters: dict[str, TensorSpec] = {}
        self.aliases: dict[str, list[str]] = defaultdict(list)
        self._memories: weakref.WeakKeyDictionary[torch.UntypedStorage, str] = weakref.WeakKeyDictionary()
        for alias, parameter in model.named_parameters(remove_duplicate=False):
            name = names.setdefault(id(parameter), alias)
            if (memory := _memory_of(parameter)) is not None:
                self._memories[memory] = name
            self.parameters[name] = TensorSpec(tuple(parameter.shape), parameter.dtype)
            self.aliases[name].append(alias)
        self.entries = {
            path: Entry(
                module,
                type(module),
                {name: paths.get(id(child)) for name, child in children_of(module).items()},
                {name: names.get(id(parameter)) for name, parameter in parameters_of(module).items()},
            )
            for path, module in self.modules.items()
        }
        self._vouched = tuple(vouched)
        self.authors = Authors(map(type, self.modules.values()), self._vouched)
        kinds = {base for each in model.parameters() for base in type(each).__mro__}
        #: The names of the user's subclasses of `Parameter`. No fake or sharded weight has such a class.
        self.weight_classes = {each.__name__ for each in kinds if self.authors.is_own(each.__module__)}
        self._find_indices()
        self.expert_candidates = expert_candidates(self.modules, names)
        self.routers = {
            layer.path: router_parameters(layer, self.modules)
            for layers in self.expert_candidates.values()
            for layer in layers
        }
        #: Set once ranks hold different parameters, and so must agree on which ones train.
        self.frozen: frozenset[str] | None = None
        #: The plain tensor attributes that lowering found to belong on the GPU.
        self.moved: set[Attribute] = set()
        self._subtrees: dict[str, tuple[str, ...]] = {}
        self._parameters_under: dict[str, tuple[str, ...]] = {}

    def follow_weightless(self) -> None:
        """Takes over the modules without parameters as the model has them now."""
        kept = {
            path: entry for path, entry in self.entries.items() if not path or self.parameters_under(path)
        }
        paths = {id(entry.live): path for path, entry in kept.items()}
        entries = dict(kept)

        def children(path: str, module: nn.Module, old: Mapping[str, str | None]) -> dict[str, str | None]:
            # Partitioned experts have left the model, but not its skeleton.
            found = {name: old[name] if old.get(name) in kept else None for name in children_of(module)}
            for name, child in children_of(module).items():
                if child is not None and found[name] is None:
                    if id(child) not in paths:
                        place = paths[id(child)] = join_path(path, name)
                        known = self.entries.get(place)
                        entries[place] = entry = Entry(
                            child, type(child), {}, dict.fromkeys(parameters_of(child))
                        )
                        entry.indices = known.indices if known and known.live is child else ()
                        entry.children = children(place, child, {})
                    found[name] = paths[id(child)]
            return found | {name: child for name, child in old.items() if child in kept}

        for path, entry in kept.items():
            entry.children, entry.kind = children(path, entry.live, entry.children), type(entry.live)
        self.entries = {path: entries[path] for path in self.entries if path in entries} | entries
        self.modules.clear()
        self.modules.update((path, entry.live) for path, entry in self.entries.items())
        self.authors = Authors(map(type, self.modules.values()), self._vouched)
        self._subtrees.clear()
        self._parameters_under.clear()

    def is_trainable(self, name: str) -> bool:
        if self.frozen is not None:
            return name not in self.frozen
        path, _, attribute = name.rpartition(".")
        return bool(getattr(parameters_of(self.modules[path])[attribute], "requires_grad", False))

    def weight_parted_from(self, tensor: torch.Tensor) -> str | None:
        """The parameter whose memory it shared when the model was compiled, and shares no longer."""
        memory = _memory_of(tensor)
        if memory is None or (name := self._memories.get(memory)) is None:
            return None
        path, _, attribute = name.rpartition(".")
        return None if _memory_of(parameters_of(self.modules[path]).get(attribute)) is memory else name

    def host_attributes(self) -> dict[str, Attribute]:
        """The plain tensor attributes that are on the host and stay there, by path."""
        held = [
            (join_path(path, name), (entry.kind, name), value)
            for path, entry in self.entries.items()
            for name, value in vars(entry.live).items()
            if type(value) is torch.Tensor and value.is_cpu
        ]
        moved = {id(value) for _, attribute, value in held if attribute in self.moved}
        moved |= {id(each) for module in self.modules.values() for each in buffers_of(module).values()}
        return {path: attribute for path, attribute, value in held if id(value) not in moved}

    def subtree(self, path: str) -> tuple[str, ...]:
        """The module and everything below it, shared modules included."""
        if path not in self._subtrees:
            self._subtrees[path] = (path,)
            below = [
                each
                for child in self.entries[path].children.values()
                if child
                for each in self.subtree(child)
            ]
            self._subtrees[path] = tuple(dict.fromkeys([path, *below]))
        return self._subtrees[path]

    def parameters_under(self, path: str) -> tuple[str, ...]:
        if path not in self._parameters_under:
            names = [
                name for each in self.subtree(path) for name in self.entries[each].parameters.values() if name
            ]
            self._parameters_under[path] = tuple(dict.fromkeys(names))
        return self._parameters_under[path]

    def size_of(self, names: tuple[str, ...] | set[str]) -> int:
        return sum(torch.Size(self.parameters[name].shape).numel() for name in names)

    def _find_indices(self) -> None:
        values: dict[tuple[type, str], dict[str, int]] = defaultdict(dict)
        for path, entry in self.entries.items():
            for name, value in vars(entry.live).items():
                if type(value) is int:
                    values[entry.kind, name][path] = value
        for (kind, name), by_path in values.items():
            positional = all(str(value) in path.split(".") for path, value in by_path.items())
            if positional and len(set(by_path.values())) > 1 and not hasattr(kind, name):
                for path in by_path:
                    self.entries[path].indices += (name,)


def _check_supported(path: str, module: nn.Module) -> None:
    where = path or "The model"
    if isinstance(module, torch.jit.ScriptModule) or COMPILED_CHILD in children_of(module):
        raise StagecutError(f"{where} is scripted or wrapped by torch.compile. Compile the plain module.")
    for name, parameter in parameters_of(module).items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise StagecutError(
                f"{join_path(path, name)} is lazy and has no shape. Run one forward call first."
            )


def _memory_of(tensor: Any) -> torch.UntypedStorage | None:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain and not tensor.is_meta else None
