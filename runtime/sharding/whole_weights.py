"""Keeps the whole weights of ZeRO levels 1 and 2 equal to the shards that the optimizer updates."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from stagecut.compiler.model.placement import Placement
from stagecut.compiler.private.tensors import version_of
from stagecut.runtime.job.agreement import any_rank
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.bucket import Bucket
from stagecut.runtime.sharding.collectives import joined

#: The memory that gathers may take while they run ahead of the forward.
_STAGING_BYTES = 256 << 20
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
#: Odd, so that one change to all of a row's values cannot wrap its sum around to the same.
_CHECKSUM_COLUMNS = 1021


class _State(NamedTuple):
    versions: list[int]
    checksum: torch.Tensor


def _state_of(bucket: Bucket) -> _State:
    versions = [version_of(held.public) for held in bucket.members]
    return _State(versions, checksum(joined([held.on_device for held in bucket.members])))


def checksum(values: torch.Tensor) -> torch.Tensor:
    """The bits summed by row and by column of a grid, which also tells values that changed places."""
    bits = values.view(_SAME_WIDTH.get(values.itemsize, torch.int64))
    rows, left_over = divmod(len(bits), _CHECKSUM_COLUMNS)
    head, tail = bits.split_with_sizes([len(bits) - left_over, left_over])
    grid = head.view(rows, _CHECKSUM_COLUMNS)
    return torch.cat([grid.sum(0, dtype=bits.dtype), grid.sum(1, dtype=bits.dtype), tail])


class WholeWeights:
    """Gathers the buckets that changed, in forward order and ahead of the step's first forward."""

    def __init__(self, buckets: Sequence[Bucket], placement: Placement, mesh: Mesh) -> None:
        self._names, self._mesh = list(placement.parameters), mesh
        self._positions = {unit.name: position for position, unit in enumerate(placement.units)}
        self._needed_at = {
            bucket: min((self._positions[unit] for unit in bucket.units), default=0) for bucket in buckets
        }
        self._buckets = sorted(buckets, key=self._needed_at.__getitem__)
        #: The state of each bucket's shards when it was last gathered, and when this step began.
        self._gathered: dict[Bucket, _State] = {}
        self._now: dict[Bucket, _State] = {}
        self._waiting: deque[Bucket] = deque()
        self._arriving: deque[Bucket] = deque()

    def forget(self) -> None:
        self._gathered = {}

    def drain(self) -> None:
        """Ends the gathers that a failed step left, which would overwrite newer values."""
        while self._arriving:
            self._arriving.popleft().gather()

    def begin(self, as_planned: bool) -> None:
        changed = {name for bucket in self._changed_here() for name in bucket.specs}
        votes = [not as_planned, *(name in changed for name in self._names)]
        unplanned, *flags = any_rank(votes, self._mesh.host_group)
        stale = set(itertools.compress(self._names, flags))
        self._waiting = deque(bucket for bucket in self._buckets if not stale.isdisjoint(bucket.specs))
        self._request()
        # On all ranks, or one would wait for gathers that its replica starts only after an exchange with it.
        if unplanned:
            self.wait_for(None)

    def _changed_here(self) -> set[Bucket]:
        before, self._gathered = self._gathered, {}
        self._now = now = {bucket: _state_of(bucket) for bucket in self._buckets}

        def seems_changed(bucket: Bucket) -> bool:
            # After zero_grad an optimizer has most likely run, and gathering beats waiting for the GPU.
            is_cleared = any(held.published and held.public.grad is None for held in bucket.members)
            return is_cleared or bucket not in before or before[bucket].versions != now[bucket].versions

        changed = set(filter(seems_changed, self._buckets))
        # Fused optimizers and writes through `.data` leave the version alone, so values decide the rest.
        if unsure := [bucket for bucket in self._buckets if bucket not in changed]:
            differs = torch.stack([(before[each].checksum != now[each].checksum).any() for each in unsure])
            changed.update(itertools.compress(unsure, differs.tolist()))
        return changed

    def _request(self) -> None:
        staged = sum(bucket.staging_bytes for bucket in self._arriving)
        while self._waiting and (staged < _STAGING_BYTES or len(self._arriving) < 2):
            self._arriving.append(bucket := self._waiting.popleft())
            bucket.request()
            staged += bucket.staging_bytes

    def wait_for(self, unit: str | None) -> None:
        """Returns when that unit can compute. None stands for all of them."""
        position = math.inf if unit is None else self._positions.get(unit, math.inf)
        while self._arriving and self._needed_at[self._arriving[0]] <= position:
            self._arriving.popleft().gather()
            if self._waiting:
                self._request()

    def finish(self) -> None:
        self.wait_for(None)
        self._gathered = self._now
