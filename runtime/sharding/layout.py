"""Works out from a parameter's layout what this rank keeps of it, and which ranks sum its gradient."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import Placement as DTensorPlacement

from stagecut.compiler.model.axes import CONTEXT, EXPERT, REPLICA, STAGE
from stagecut.compiler.model.layouts import ParameterLayout, Zero
from stagecut.compiler.model.placement import Placement
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.regions import Selection
from stagecut.runtime.sharding.split import Split, chunk_lengths

_ZERO_AXES = (REPLICA, EXPERT, CONTEXT)


class SharedRows(NamedTuple):
    """Rows that other ranks of an added axis hold too. Each has a term of their gradient."""

    axis: str
    group: dist.ProcessGroup
    rows: Selection


@dataclass(frozen=True)
class LocalLayout:
    #: Of the public parameter: this rank's slice, with all experts and before ZeRO.
    shape: tuple[int, ...]
    #: What the optimizer updates, and the part of it that this rank answers for, if any.
    held: Selection
    owned: Selection | None
    split: Split | None
    #: The ranks that sum all of `held`: tied copies, and ZeRO's ranks unless it is split over them.
    copies: dist.ProcessGroup | None
    shared: tuple[SharedRows, ...]
    device_mesh: DeviceMesh | None
    placements: tuple[DTensorPlacement, ...]
    #: The same ranks, for a parameter that is on the host.
    host_mesh: DeviceMesh | None

    def distribute(self, local: torch.Tensor) -> torch.Tensor:
        """`local` as the user sees it, sharing its memory."""
        if self.device_mesh is None:
            return local
        stride = tuple(math.prod(max(n, 1) for n in self.shape[dim + 1 :]) for dim in range(len(self.shape)))
        mesh = self.host_mesh if local.is_cpu else self.device_mesh
        return DTensor.from_local(local, mesh, self.placements, shape=torch.Size(self.shape), stride=stride)


def device_mesh_of(
    axes: dict[str, dist.ProcessGroup], device: torch.device, ranks: torch.Tensor | None = None
) -> DeviceMesh:
    groups = list(axes.values())
    # DTensor's caches take meshes with equal ranks and names for one, even if their groups differ.
    names = tuple(f"{axis}_{group.group_name}" for axis, group in axes.items())
    return DeviceMesh.from_group(
        groups if len(groups) > 1 else groups[0], device.type, ranks, mesh_dim_names=names
    )


class LocalLayouts:
    """Makes the groups that sharding needs, so all ranks build it at the same point.

    All public parameters share one DeviceMesh, of ZeRO's axes, since foreach optimizers take neither mixed
    meshes nor DTensors mixed with plain tensors. No DTensor can describe a list of ranges, so on an added
    axis a rank's slice is its parameter.
    """

    def __init__(self, placement: Placement, mesh: Mesh, zero: Zero, offload: bool = False) -> None:
        self._mesh, self._zero = mesh, zero
        self._indices = {axis: mesh.index(axis) for axis in (EXPERT, *mesh.added_axes)}
        self._axes = {name: group for name in _ZERO_AXES if (group := mesh.group(name)) is not None}
        stacks = not mesh.alone and any(each.sharding(EXPERT) for each in placement.layouts.values())
        self._device_mesh = self._host_mesh = None
        if zero.optimizer or stacks:
            self._device_mesh = self._make_device_mesh(mesh.device)
            self._host_mesh = self._make_device_mesh(torch.device("cpu")) if offload else self._device_mesh
        #: Only the parameters that this rank holds.
        self.held: dict[str, LocalLayout] = {}
        for name, record in placement.layouts.items():
            # One process holds every weight whole.
            own = ParameterLayout(record.shape, record.dtype) if mesh.alone else record
            if (layout := self._lay_out(own, placement.holders[name])) is not None:
                self.held[name] = layout

    def _make_device_mesh(self, device: torch.device) -> DeviceMesh:
        own = next(ranks for ranks in self._mesh.partition(_ZERO_AXES) if self._mesh.rank in ranks)
        ranks = torch.tensor(own, dtype=torch.int, device="cpu")
        sizes = [group.size() for group in self._axes.values()]
        return device_mesh_of(self._axes, device, ranks.view(sizes))

    def _lay_out(self, record: ParameterLayout, stages: tuple[int, ...]) -> LocalLayout | None:
        mesh, indices, dim = self._mesh, self._indices, record.zero_dim
        group = mesh.spanning(record.zero_axes) if self._zero.optimizer and dim is not None else None
        copies = mesh.spanning((STAGE,) if group else (STAGE, *record.zero_axes), stages)
        shared = tuple(self._shared_rows(record))
        if not (mesh.alone or mesh.stage in stages) or (record.owner and record.owner[1] != mesh.expert_rank):
            return None

        placements: dict[str, DTensorPlacement] = {axis: Replicate() for axis in self._axes}
        held = Selection.whole(record.shape)
        for each in record.shardings:
            held = held.with_rows(each.dim, each.ranges[indices[each.axis.name]])
            if each.axis.name == EXPERT:
                placements[EXPERT] = Shard(each.dim)
        split = None
        if group is not None and dim is not None:
            axes = [axis for axis in record.zero_axes if axis in self._axes]
            placements.update({axis: Shard(dim) for axis in axes})
            lengths = chunk_lengths(held.sizes[dim], *map(mesh.size, axes))
            split = Split(group, held.sizes, dim, lengths)
            held = held.narrow(dim, sum(lengths[: group.rank()]), lengths[group.rank()])

        owned = held
        for each in record.shardings:
            if each.overlaps:
                owned = owned.with_rows(each.dim, each.first_held(indices[each.axis.name]))
        replicated = [axis for axis in mesh.added_axes if axis != CONTEXT and not record.sharding(axis)]
        is_first = (copies is None or copies.rank() == 0) and not any(indices[axis] for axis in replicated)
        return LocalLayout(
            record.slice_shape(indices),
            held,
            owned if is_first else None,
            split,
            copies,
            shared,
            self._device_mesh,
            tuple(placements.values()),
            self._host_mesh,
        )

    def _shared_rows(self, record: ParameterLayout) -> Iterator[SharedRows]:
        whole = Selection.whole(record.shape)
        found = [(axis, tuple(range(axis.size)), whole) for axis in record.summed]
        for each in record.shardings:
            found += [
                (each.axis, holders, whole.with_rows(each.dim, rows))
                for holders, rows in each.by_holders.items()
                if len(holders) > 1
            ]
        for axis, holders, selection in found:
            if (group := self._mesh.spanning((axis.name,), places=holders)) is not None:
                yield SharedRows(axis.name, group, selection)
