"""Sends a nested Python value from one rank of a pipeline to the others.

Its structure goes from host to host, and its tensors from device to device.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.axes import STAGE
from stagecut.compiler.structure import Branch, assemble, set_attribute
from stagecut.runtime.generation.remote import Hollow, fetched
from stagecut.runtime.job import host_messages, hypercube
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.collectives import as_bytes, flat_bytes, joined

DIVERGED = (
    "The ranks of a pipeline took different paths through generate. Give all of them the same arguments and "
    "hooks, and use no logits processor or stopping criterion that reads the time or a generator of its own."
)
_Spec = tuple[tuple[int, ...], torch.dtype]


class Channel:
    """Among the ranks that pass the same batch. A *place* counts those ranks. All ranks build it together."""

    def __init__(self, mesh: Mesh, watch: FailureWatch) -> None:
        self._mesh, self._watch = mesh, watch
        axes = (STAGE, *mesh.added_axes)
        self.ranks = next(ranks for ranks in mesh.partition(axes) if mesh.rank in ranks)
        self.place = self.ranks.index(mesh.rank)
        self._group = mesh.spanning(axes)
        mesh.connect_hosts(self.ranks)

    def share(
        self,
        owner: int,
        topic: str,
        value: Any = None,
        known: Sequence[Any] = (),
        stays: Callable[[Tensor], bool] = lambda tensor: False,
        names: dict[int, Any] | None = None,
        find: Callable[[Any], Any] | None = None,
    ) -> Any:
        """The owner's value, on all. Each rank has its own `known` objects, which are sent as their numbers.

        The others get a `Hollow` for each tensor that `stays`. `names` has, by id, the objects that go as
        an address, which the others `find`, or as a class with items and attributes.
        """
        if self._group is None:
            return value
        topic_and_count, device = (topic, len(known)), self._mesh.device
        if owner == self.place:
            writer = _Writer(owner, device, known, stays, names or {})
            writer.dump(value)
            specs = [(tuple(each.shape), each.dtype) for each in writer.tensors]
            self._pass_on(owner, topic, (topic_and_count, specs, writer.file.getvalue()))
            if parts := [flat_bytes(each) for each in writer.tensors if each.numel()]:
                dist.broadcast(joined(parts), self.ranks[owner], group=self._group)
            return value
        header = self._pass_on(owner, topic, None)
        if header[0] != topic_and_count:
            raise StagecutError(DIVERGED)
        _, specs, content = header
        return _Reader(content, device, known, self._receive(owner, specs), find).load()

    def _pass_on(self, owner: int, topic: str, header: Any) -> Any:
        """Down a tree whose root is the owner."""
        size, group = len(self.ranks), self._mesh.host_group
        assert group is not None
        node = (self.place - owner) % size
        hops = [(hypercube.parent(node), False)] if node else []
        for other, sends in hops + [(child, True) for child in hypercube.children(node, size)]:
            peer = self.ranks[(other + owner) % size]
            self._watch.note(topic, peer)
            received = host_messages.swap(header, hypercube.Hop(peer, sends, not sends), group)
            header = header if sends else received
        return header

    def _receive(self, owner: int, specs: list[_Spec]) -> list[Tensor]:
        device = self._mesh.device
        tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in specs]
        parts = [as_bytes(each) for each in tensors if each.numel()]
        sizes = [len(each) for each in parts]
        if len(parts) == 1:
            dist.broadcast(parts[0], self.ranks[owner], group=self._group)
        elif parts:
            flat = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
            dist.broadcast(flat, self.ranks[owner], group=self._group)
            torch.split_with_sizes_copy(flat, sizes, out=parts)
        return tensors


class _Writer(pickle.Pickler):
    def __init__(
        self,
        owner: int,
        device: torch.device,
        known: Sequence[Any],
        stays: Callable[[Tensor], bool],
        names: dict[int, Any],
    ) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._owner, self._device, self._stays = owner, device, stays
        self._names: dict[int, Any] = names | {id(each): ("known", at) for at, each in enumerate(known)}
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor) and (isinstance(value, Hollow) or self._stays(value)):
            owner = value.owner if isinstance(value, Hollow) else self._owner
            return "hollow", owner, tuple(value.shape), value.dtype
        if isinstance(value, Tensor) and id(value) not in self._names:
            tensor = fetched(value)
            if tensor.device.type == self._device.type:
                self._names[id(value)] = "tensor", len(self.tensors)
                self.tensors.append(tensor)
        elif type(value) is torch.device and value.type == self._device.type:
            return ("device",)
        return self._names.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(
        self, content: bytes, device: torch.device, known: Sequence[Any], tensors: list[Tensor], find: Any
    ) -> None:
        super().__init__(io.BytesIO(content))
        self._device, self._known, self._tensors = device, known, tensors
        self._find = find
        self._built: dict[int, tuple[Any, Any]] = {}

    def persistent_load(self, name: Any) -> Any:
        match name:
            case "known", number:
                return self._known[number]
            case "tensor", number:
                return self._tensors[number]
            case "hollow", owner, shape, dtype:
                return Hollow.kept_by(owner, shape, dtype, self._device)
            case "at", address:
                return self._find(address)
            case "built", kind, keys, items, attributes:
                if id(name) not in self._built:
                    self._built[id(name)] = name, (built := assemble(Branch(kind, keys, ()), list(items)))
                    for attribute in attributes:
                        set_attribute(built, *attribute)
                return self._built[id(name)][1]
        return self._device
