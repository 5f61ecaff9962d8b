"""Runs initialisers for a few tensors only, and learns what each tensor's value comes from."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from stagecut.compiler.private.dispatch import TorchDispatchMode, schema_of
from stagecut.compiler.private.tensors import tree_leaves

# These write their first argument without reading it.
_OVERWRITES = frozenset({"copy_", "fill_", "zero_"})


@dataclass(frozen=True)
class Lineage:
    """The steps that make a value, and the tensors that they read or write on the way."""

    steps: frozenset[int] = frozenset()
    tensors: frozenset[str] = frozenset()

    def __or__(self, other: "Lineage") -> "Lineage":
        return Lineage(self.steps | other.steps, self.tensors | other.tensors)


def stand_in(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """One element with a tensor's shape. Not a meta tensor, which some of `torch.nn.init` skips."""
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


class Provenance(TorchDispatchMode):
    """Skips writes to stand-ins, and seeds each random call from its step and its tensor.

    So a tensor gets the same values whichever others are real. The caller restores the generator.
    """

    def __init__(
        self,
        sizes: Mapping[str, int],
        stand_ins: Mapping[StorageWeakRef, str],
        real: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__()
        self._sizes, self._stand_ins = sizes, stand_ins
        self._real = {storage_of(tensor): name for name, tensor in real.items()}
        self._lineages: dict[StorageWeakRef, Lineage] = {}
        self._covered: Counter[StorageWeakRef] = Counter()
        self._step, self._label = Lineage(), ""
        self._draws: Counter[frozenset[str]] = Counter()

    def begin(self, step: int, label: str) -> None:
        self._step, self._label = Lineage(steps=frozenset({step})), label
        self._draws.clear()

    def lineage(self, tensor: torch.Tensor) -> Lineage:
        storage = storage_of(tensor)
        return self._lineages.get(storage) or self._unwritten(storage)

    def is_written(self, tensor: torch.Tensor) -> bool:
        """Whether steps have set as many elements as it has. Scaling, or one zeroed row, is not enough."""
        return self._covered[storage_of(tensor)] >= tensor.numel()

    def _name(self, storage: StorageWeakRef) -> str | None:
        return self._real.get(storage) or self._stand_ins.get(storage)

    def _unwritten(self, storage: StorageWeakRef) -> Lineage:
        name = self._name(storage)
        return Lineage() if name is None else Lineage(tensors=frozenset({name}))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs, written = _tensors((args, kwargs)), list(_written(func, args, kwargs))
        random = torch.Tag.nondeterministic_seeded in func.tags
        overwrites = random or "out" in kwargs or func.overloadpacket.__name__ in _OVERWRITES
        lineage = self._step
        for tensor in inputs:
            unread = overwrites and any(tensor is each for each in written)
            lineage |= self._unwritten(storage_of(tensor)) if unread else self.lineage(tensor)

        if written and all(storage_of(tensor) in self._stand_ins for tensor in written):
            result = written[0] if len(written) == 1 else tuple(written)
        else:
            if random:
                self._draws[lineage.tensors] += 1
                seed_generator(f"{self._label} {sorted(lineage.tensors)} {self._draws[lineage.tensors]}")
            result = func(*args, **kwargs)

        for tensor in written:
            storage = storage_of(tensor)
            if overwrites:
                self._covered[storage] += tensor.numel()
            whole = tensor.numel() == self._sizes.get(self._name(storage) or "")
            self._lineages[storage] = lineage if overwrites and whole else lineage | self.lineage(tensor)
        known = {storage_of(tensor) for tensor in inputs}
        for tensor in _tensors(result):
            if storage_of(tensor) not in known:
                self._lineages[storage_of(tensor)] = lineage
        return result


def seed_generator(label: str) -> int:
    """Seeds the CPU generator from a text, and returns 32 bits for seeding others."""
    digest = int.from_bytes(hashlib.sha256(label.encode()).digest()[:8])
    torch.default_generator.manual_seed(digest & 0xFFFFFFFF)
    # The generator takes only 32 bits, too few to keep thousands of experts distinct; skipping adds more.
    torch.rand(digest >> 52, device="cpu")
    return digest & 0xFFFFFFFF


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    for position, argument in enumerate(schema_of(func).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from _tensors(args[position] if position < len(args) else kwargs.get(argument.name))
