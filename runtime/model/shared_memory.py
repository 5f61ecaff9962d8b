"""Finds tensors that share a weight's memory without being that weight, as after `a.data = b.data`."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from stagecut.compiler.graph.nodes import join_path
from stagecut.compiler.private.modules import buffers_of, forward_pre_hooks, parameters_of
from stagecut.compiler.private.tensors import storage_id
from stagecut.runtime.job.agreement import AgreedError, any_rank, combine
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.shard import local_part

Pair = tuple[str, str]


class _Extent(NamedTuple):
    """From a tensor's first byte to past its last."""

    start: int
    end: int
    name: str
    tensor: torch.Tensor


class SharedMemory:
    """An update of one of such a pair changes the other, until the take-over puts them apart.

    Make it before the take-over, and call `find_parted` after.
    """

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self._before = set(_overlapping(model))
        self._parted: list[Pair] = []

    def find_parted(self) -> None:
        """Collective."""
        parted = self._before - set(_overlapping(self._model, absent=False)) if self._before else set()
        tensors = _tensors(self._model) if parted else {}
        held = {pair for pair in parted if not all(tensors[name].is_meta for name in pair)}
        self._parted = sorted(combine(held, operator.or_, self._mesh.host_group))
        self.refuse_if_trained()

    def refuse_if_trained(self) -> None:
        """Collective. Frozen copies stay equal."""
        if not self._parted:
            return
        weights = self._model.named_parameters(remove_duplicate=False)
        here = {name for name, weight in weights if weight.requires_grad and not weight.is_meta}
        trained = [not here.isdisjoint(pair) for pair in self._parted]
        for (one, other), flag in zip(self._parted, any_rank(trained, self._mesh.host_group), strict=True):
            if flag:
                raise AgreedError(
                    f"{one} and {other} are two tensors on the same memory, which this layout, device or "
                    "precision cannot keep, so they would drift apart. To tie them, make them one parameter: "
                    "`a.weight = b.weight`, without `.data`. To part them, `.clone()` one."
                )


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Under every name. A hook may set a plain attribute before each call, as the old spectral_norm does."""
    return {
        join_path(path, name): value
        for path, module in model.named_modules()
        for table in (
            parameters_of(module),
            buffers_of(module),
            {} if forward_pre_hooks(module) else vars(module),
        )
        for name, value in table.items()
        if isinstance(value, torch.Tensor)
    }


def _overlapping(model: nn.Module, absent: bool = True) -> Iterator[Pair]:
    """The pairs with a parameter in them. `absent` includes those on the meta device."""
    tensors = _tensors(model)
    extents: dict[object, list[_Extent]] = defaultdict(list)
    for name, tensor in tensors.items():
        # One with a `grad_fn` is a result that forward has left, and will make again.
        if tensor.layout != torch.strided or tensor.grad_fn or (tensor.is_meta and not absent):
            continue
        local = local_part(tensor)
        if type(local) is torch.Tensor and local.numel():
            storage, size = local.untyped_storage(), local.element_size()
            start = (0 if local.is_meta else storage.data_ptr()) + int(local.storage_offset()) * size
            last = sum((length - 1) * step for length, step in zip(local.shape, local.stride(), strict=True))
            space = storage_id(local) if local.is_meta else local.device
            extents[space].append(_Extent(start, start + (last + 1) * size, name, local))
    for members in extents.values():
        open_ones: list[_Extent] = []
        for extent in sorted(members, key=lambda each: each.start):
            open_ones = [each for each in open_ones if each.end > extent.start]
            for other in open_ones:
                pair = tensors[other.name], tensors[extent.name]
                has_weight = any(isinstance(each, nn.Parameter) for each in pair)
                if pair[0] is not pair[1] and has_weight and _share_an_element(other, extent):
                    yield min(other.name, extent.name), max(other.name, extent.name)
            open_ones.append(extent)


def _share_an_element(first: _Extent, second: _Extent) -> bool:
    """The columns of one matrix lie among each other, and share none."""
    size = first.tensor.element_size()
    if first.start == second.start or size != second.tensor.element_size():
        return True
    marks = torch.zeros((max(first.end, second.end) - first.start) // size, dtype=torch.bool, device="cpu")
    marks.as_strided(first.tensor.shape, first.tensor.stride()).fill_(True)
    offset = (second.start - first.start) // size
    return bool(marks.as_strided(second.tensor.shape, second.tensor.stride(), offset).any())
