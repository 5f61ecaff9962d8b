"""Keeps the whole weights of ZeRO levels 1 and 2 equal to the shards that the optimizer updates."""

import itertools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from stagecut.compiler.placement import Placement
from stagecut.runtime.agreement import any_rank
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.sharding.bucket import Bucket
from stagecut.runtime.sharding.held import Held

#: The memory that gathers may take while they run ahead of the forward.
_STAGING_BYTES = 256 << 20
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class _State(NamedTuple):
    version: int
    #: The sum of the bits sees the smallest change; the sum of the values sees those that wrap it around.
    sums: tuple[torch.Tensor, torch.Tensor]


def _state_of(held: Held) -> _State:
    local = held.local
    bits = local.view(-1).view(_SAME_WIDTH.get(local.itemsize, torch.int64))
    return _State(held.public._version, (bits.sum(dtype=bits.dtype), local.sum()))


class WholeWeights:
    """Gathers the buckets that changed, in forward order and ahead of the step's first forward."""

    def __init__(self, buckets: Sequence[Bucket], placement: Placement, mesh: Mesh) -> None:
        self._names, self._mesh = list(placement.parameters), mesh
        self._positions = {unit.name: position for position, unit in enumerate(placement.units)}
        self._needed_at = {
            bucket: min((self._positions[unit] for unit in bucket.units), default=0) for bucket in buckets
        }
        self._buckets = sorted(buckets, key=self._needed_at.__getitem__)
        #: The state of each shard when its bucket was last gathered, and when this step began.
        self._gathered: dict[Held, _State] = {}
        self._now: dict[Held, _State] = {}
        self._waiting: deque[Bucket] = deque()
        self._arriving: deque[Bucket] = deque()

    def forget(self) -> None:
        self._gathered = {}

    def begin(self) -> None:
        while self._arriving:  # A failed step left them.
            self._arriving.popleft().gather()
        changed = {name for bucket in self._changed_here() for name in bucket.specs}
        flags = any_rank([name in changed for name in self._names], self._mesh.host_group)
        stale = set(itertools.compress(self._names, flags))
        self._waiting = deque(bucket for bucket in self._buckets if not stale.isdisjoint(bucket.specs))
        self._request()

    def _changed_here(self) -> list[Bucket]:
        before, self._gathered = self._gathered, {}
        self._now = now = {held: _state_of(held) for bucket in self._buckets for held in bucket.members}

        def seems_changed(held: Held) -> bool:
            # After zero_grad an optimizer has most likely run, and gathering beats waiting for the GPU.
            is_cleared = held.published and held.public.grad is None
            return is_cleared or held not in before or before[held].version != now[held].version

        changed = [bucket for bucket in self._buckets if any(map(seems_changed, bucket.members))]
        # Fused optimizers and writes through `.data` leave the version alone, so values decide the rest.
        known = set(changed)
        if unsure := [(each, held) for each in self._buckets if each not in known for held in each.members]:
            pairs = (zip(before[held].sums, now[held].sums, strict=True) for _, held in unsure)
            differs = torch.stack([a != b for pair in pairs for a, b in pair]).view(-1, 2).any(1).tolist()
            changed += [bucket for bucket, _ in itertools.compress(unsure, differs)]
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
