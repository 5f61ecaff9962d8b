"""Decides which part of each parameter a rank keeps, and which ranks sum its gradient."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Placement as Spread
from torch.distributed.tensor import Shard as Along

from stagecut.compiler.model.axes import DATA, EXPERT, REPLICA, STAGE
from stagecut.compiler.model.placement import Placement
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.shard import Region
from stagecut.runtime.sharding.split import Split, chunk_lengths


@dataclass(frozen=True)
class LocalLayout:
    shape: tuple[int, ...]
    #: What the modules compute with: the whole parameter, or this rank's experts.
    working: Region
    #: What the optimizer updates.
    region: Region
    split: Split | None
    primary: bool
    #: The ranks that keep the same region: tied copies, and the replicas unless it is split over them.
    copies: dist.ProcessGroup | None
    device_mesh: DeviceMesh | None
    spreads: tuple[Spread, ...]

    def distribute(self, local: torch.Tensor) -> torch.Tensor:
        """`local` as the user sees it, sharing its memory."""
        if self.device_mesh is None:
            return local
        stride = tuple(math.prod(max(n, 1) for n in self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        return DTensor.from_local(
            local, self.device_mesh, self.spreads, shape=torch.Size(self.shape), stride=stride
        )


def device_mesh_of(
    axes: dict[str, dist.ProcessGroup], device: torch.device, ranks: torch.Tensor | None = None
) -> DeviceMesh:
    groups = list(axes.values())
    # DTensor's caches take meshes with equal ranks and names for one, even if their groups differ.
    names = tuple(f"{axis}_{group.group_name}" for axis, group in axes.items())
    return DeviceMesh.from_group(
        groups if len(groups) > 1 else groups[0], device.type, ranks, mesh_dim_names=names
    )


def _narrow(region: Region, dim: int, start: int, length: int) -> Region:
    offsets, sizes = list(region.offsets), list(region.sizes)
    offsets[dim], sizes[dim] = offsets[dim] + start, length
    return Region(tuple(offsets), tuple(sizes))


class LocalLayouts:
    """Makes the groups that sharding needs, so all ranks build it at the same point.

    All public parameters share one DeviceMesh, (expert replica, expert rank), since foreach optimizers
    take neither mixed meshes nor DTensors mixed with plain tensors.
    """

    def __init__(self, placement: Placement, mesh: Mesh, zero: int) -> None:
        self._placement, self._mesh = placement, mesh
        self._shards = zero > 0 and mesh.replicas > 1
        #: This rank's rows of each stacked weight, and who has each listed expert's weight.
        self._local_experts: dict[str, range] = {}
        self._owners: dict[str, set[int]] = {}
        self._find_experts()
        self._axes = self._device_axes()
        needed = self._shards or bool(self._local_experts)
        self._device_mesh = self._make_device_mesh() if needed else None
        #: Only the parameters that this rank holds.
        self.held: dict[str, LocalLayout] = {}
        for name in placement.parameters:
            if (layout := self._lay_out(name)) is not None:
                self.held[name] = layout

    def _find_experts(self) -> None:
        for layer in self._placement.experts:
            if layer.degree == 1 or self._mesh.alone:
                continue
            owner_of = {path: index * layer.degree // layer.count for index, path in enumerate(layer.members)}
            for name in layer.parameters:
                info = self._placement.parameters[name]
                if not layer.members:
                    share, place = info.shape[0] // layer.degree, self._mesh.expert_rank
                    self._local_experts[name] = range(place * share, (place + 1) * share)
                    continue
                paths = [alias.split(".") for alias in info.aliases]
                parents = [{".".join(path[:end]) for end in range(len(path))} for path in paths]
                owners = {owner_of[path] for each in parents for path in each & owner_of.keys()}
                # A weight that several ranks' experts share, or that is used outside them, is a dense one.
                if len(owners) == 1 and all(each & owner_of.keys() for each in parents):
                    self._owners[name] = owners

    def _device_axes(self) -> dict[str, dist.ProcessGroup]:
        axes = {name: self._mesh.group(name) for name in (REPLICA, EXPERT)}
        return {name: group for name, group in axes.items() if group is not None}

    def _make_device_mesh(self) -> DeviceMesh:
        own = next(ranks for ranks in self._mesh.partition([DATA]) if self._mesh.rank in ranks)
        ranks = torch.tensor(own, device="cpu").view([group.size() for group in self._axes.values()])
        return device_mesh_of(self._axes, self._mesh.device, ranks.to(torch.int))

    def _copies(self, stages: tuple[int, ...], is_expert: bool, is_split: bool) -> dist.ProcessGroup | None:
        return self._mesh.spanning([STAGE] if is_split else [STAGE, REPLICA if is_expert else DATA], stages)

    def _lay_out(self, name: str) -> LocalLayout | None:
        mesh, shape = self._mesh, self._placement.parameters[name].shape
        stages, experts = self._placement.holders[name], self._local_experts.get(name)
        is_expert = experts is not None or name in self._owners
        group = mesh.group(REPLICA) if is_expert else mesh.data_group
        # Stacked weights are split inside each expert, which stays even with fewer experts than ranks.
        dim = 0 if experts is None else 1
        is_split = self._shards and group is not None and dim < len(shape) and math.prod(shape) > 0
        copies = self._copies(stages, is_expert, is_split)
        on_stage = mesh.alone or mesh.stage in stages
        if not on_stage or (name in self._owners and mesh.expert_rank not in self._owners[name]):
            return None

        spreads: dict[str, Spread] = {axis: Replicate() for axis in self._axes}
        working = Region.whole(shape)
        if experts is not None:
            working, spreads["expert"] = _narrow(working, 0, experts.start, len(experts)), Along(0)
        region, split = working, None
        if is_split and group is not None:
            axes = ["replica"] if is_expert else list(self._axes)
            spreads.update({axis: Along(dim) for axis in axes})
            lengths = chunk_lengths(shape[dim], *(self._axes[axis].size() for axis in axes))
            split = Split(group, working.sizes, dim, lengths)
            region = _narrow(working, dim, sum(lengths[: group.rank()]), lengths[group.rank()])
        primary = copies is None or copies.rank() == 0
        return LocalLayout(
            shape, working, region, split, primary, copies, self._device_mesh, tuple(spreads.values())
        )
