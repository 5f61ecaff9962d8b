"""Adds up what a step's microbatches report, on the device, and makes it the whole job's at the end."""

import math
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from stagecut.runtime.job.agreement import AgreedError, gather_objects
from stagecut.runtime.job.mesh import Mesh


@dataclass(frozen=True)
class _Entry:
    """What the hosts know of one metric."""

    shapes: frozenset[tuple[int, ...]]
    #: The shares of the step that reported it, or None for a sum.
    weight: float | None
    dtype: torch.dtype

    def merged(self, other: "_Entry") -> "_Entry":
        weight = None if self.weight is None else self.weight + (other.weight or 0.0)
        return replace(self, shapes=self.shapes | other.shapes, weight=weight)


class StepMetrics:
    def __init__(self, mesh: Mesh, dtype: torch.dtype) -> None:
        self._mesh, self._dtype = mesh, dtype
        self._entries: dict[str, _Entry] = {}
        self._totals: dict[str, torch.Tensor] = {}

    def add(self, share: float, name: str, value: torch.Tensor, summed: bool) -> None:
        if self._mesh.rank % self._mesh.width:
            return  # The ranks of the added axes report the same.
        dtype = torch.int64 if summed and not value.is_floating_point() else self._dtype
        entry = _Entry(frozenset([tuple(value.shape)]), None if summed else share, dtype)
        self._entries[name] = entry = self._entries[name].merged(entry) if name in self._entries else entry
        if name not in self._totals:
            # Doubles count tokens exactly.
            self._totals[name] = torch.zeros(value.shape, dtype=torch.float64, device=self._mesh.device)
        if len(entry.shapes) == 1:
            self._totals[name].add_(
                value.to(self._mesh.device, non_blocking=True), alpha=1 if summed else share
            )

    def of_the_job(self) -> dict[str, torch.Tensor]:
        """Collective: one exchange between hosts, and one sum on the devices."""
        entries: dict[str, _Entry] = {}
        for own in gather_objects(self._entries, self._mesh.host_group):
            entries |= {
                name: entries[name].merged(each) if name in entries else each for name, each in own.items()
            }
        for name, entry in entries.items():
            if len(entry.shapes) > 1:
                raise AgreedError(
                    f"The metric {name!r} has the shapes {' and '.join(map(str, sorted(entry.shapes)))} in "
                    "one step, so it has no mean. Reduce it over the microbatch's rows and tokens."
                )
        if not entries:
            return {}
        shapes = {name: min(entry.shapes) for name, entry in entries.items()}
        sizes = list(map(math.prod, shapes.values()))
        flat = torch.zeros(sum(sizes), dtype=torch.float64, device=self._mesh.device)
        parts = {name: part.view(shapes[name]) for name, part in zip(shapes, flat.split(sizes), strict=True)}
        for name, total in self._totals.items():
            parts[name].copy_(total)
        if self._mesh.world_group is not None:
            dist.all_reduce(flat, group=self._mesh.world_group)
        return {name: (parts[name] / (each.weight or 1.0)).to(each.dtype) for name, each in entries.items()}
