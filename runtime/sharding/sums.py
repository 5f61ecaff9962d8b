"""Sums of gradients over ranks. A missing gradient counts as zeros."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.distributed as dist

from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.collectives import joined, parts_of, sum_in_place, sum_rows
from stagecut.runtime.sharding.held import Held
from stagecut.runtime.sharding.regions import Region


class ShardSum:
    """Reduce-scatters the whole gradients of a bucket, any number of times in a step."""

    def __init__(self, members: Sequence[Held]) -> None:
        self._all, self.group = members, members[0].split.group
        #: Those that this step trains.
        self.members: list[Held] = []
        self._running: Callable[[], torch.Tensor] | None = None
        #: This rank's row of all that has been summed.
        self._total: torch.Tensor | None = None

    def begin(self, train: bool) -> None:
        """Also clears what a failed step left. The failure itself could not wait for other ranks."""
        self.wait()
        self._total = None
        self.members = [held for held in self._all if train and held.public.requires_grad]

    @torch.no_grad()
    def start(self) -> None:
        self.wait()
        if parts := [held.split.to_rows(held.take_gradient()) for held in self.members]:
            rows = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            self._running = sum_rows(rows, self.group)

    def wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            summed = running()
            self._total = summed if self._total is None else self._total.add_(summed)

    def finish(self) -> None:
        """Hands each member its shard of the sum."""
        self.wait()
        total, self._total = self._total, None
        if total is not None:
            rows = total.split_with_sizes([held.split.width for held in self.members])
            for held, row in zip(self.members, rows, strict=True):
                held.add_to_total(held.split.piece_in(row))


class WholeSum:
    """All-reduces gradients that are not split, once."""

    def __init__(self, members: list[Held], group: dist.ProcessGroup) -> None:
        self.members, self.group = members, group

    @torch.no_grad()
    def start(self) -> None:
        gradients = [held.take_gradient() for held in self.members]
        flat = joined(gradients)
        self._work = dist.all_reduce(flat, group=self.group, async_op=True)
        for held, total in zip(self.members, parts_of(flat, gradients), strict=True):
            held.total = total

    def wait(self) -> None:
        self._work.wait()
        del self._work


def sum_shared_rows(members: Sequence[Held], mesh: Mesh) -> None:
    """Sums the step's gradient of each row that several ranks of an added axis hold, over those ranks."""
    views: dict[tuple[str, dist.ProcessGroup], list[torch.Tensor]] = defaultdict(list)
    for held in members:
        if held.layout.shared:
            total = held.total = held.zeros() if held.total is None else held.total.to_dense()
            for axis, group, rows in held.layout.shared:
                views[axis, group] += [view for _, view in _by_position(held.layout.held.views(total, rows))]
    # One axis after the other, or two holders of a row might round its sum differently.
    for axis, group in sorted(views, key=lambda key: (key[0], mesh.groups.index(key[1]))):
        sum_in_place(views[axis, group], group)


def _by_position(boxes: Iterable[tuple[Region, torch.Tensor]]) -> list[tuple[Region, torch.Tensor]]:
    """Holders may keep the same rows in different orders."""
    return sorted(boxes, key=lambda box: box[0].offsets)
