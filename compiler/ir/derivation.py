"""Learns what a module that a pass makes takes from the model, so that ranks can compare that.

Replicas hold the same weights, and start from the first one's. That is right if they differ only by a
random draw, and wrong if each has taken its own part of a weight.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from stagecut.compiler.private.dispatch import TorchDispatchMode
from stagecut.compiler.private.tensors import tree_leaves

Sources = frozenset[str]


def storages_of(model: nn.Module) -> dict[StorageWeakRef, str]:
    return {_storage(tensor): name for name, tensor in _named_tensors(model) if _is_plain(tensor)}


class Derivation(TorchDispatchMode):
    """Follows the model's tensors and random draws through torch calls, without reading their values.

    It notes *sources*: a tensor of the model, a part that was read, or a constant that was mixed in.
    """

    def __init__(self, model_storages: Mapping[StorageWeakRef, str]) -> None:
        super().__init__()
        self._names = model_storages
        #: Only for memory whose values may rightly differ between ranks. A pure draw has no sources.
        self._sources: dict[StorageWeakRef, Sources] = {}

    def of(self, module: nn.Module) -> dict[str, list[str]]:
        return {name: sorted(self._read(each)) for name, each in _named_tensors(module) if _is_plain(each)}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        name, leaves = func.overloadpacket.__name__, tree_leaves((args, kwargs))
        inputs = list(filter(_is_plain, leaves))
        is_draw = torch.Tag.nondeterministic_seeded in func.tags or "empty" in name
        varies = is_draw or any(self._known(each) is not None for each in inputs)
        sources = frozenset().union(*map(self._read, inputs)) if varies else frozenset()
        if sources:
            sources |= {f"{name}{[each for each in leaves if isinstance(each, int)]}"}
        result = func(*args, **kwargs)
        for tensor in filter(_is_plain, tree_leaves(result)) if varies else ():
            self._sources[_storage(tensor)] = sources
        return result

    def _known(self, tensor: torch.Tensor) -> Sources | None:
        storage = _storage(tensor)
        if storage in self._sources:
            return self._sources[storage]
        return frozenset({self._names[storage]}) if storage in self._names else None

    def _read(self, tensor: torch.Tensor) -> Sources:
        sources = self._known(tensor)
        part = f"{tuple(tensor.shape)} {tensor.stride()} at {tensor.storage_offset()}"
        if sources is not None:
            return sources and sources | {part}
        if tensor.is_meta or not tensor.ndim:
            return frozenset()
        content = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        return frozenset({str(zlib.crc32(content.view(-1).view(torch.uint8).numpy().data))})


def _named_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _is_plain(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested)


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
