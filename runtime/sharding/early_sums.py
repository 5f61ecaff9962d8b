"""Starts summing replicated gradients during the last backward, while earlier units still compute.

A start that turns out too early costs only time: what arrives after it is summed at the end of the step,
and that parameter waits for the end from then on.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from stagecut.compiler.placement import Placement
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.sharding.collectives import buckets, joined, parts_of
from stagecut.runtime.sharding.held import Held
from stagecut.runtime.sharding.sweep import call_with_backward_hook


class EarlySums:
    def __init__(self, held: Mapping[str, Held], placement: Placement, mesh: Mesh) -> None:
        self._groups = mesh.groups
        #: Positions in the forward order: of each unit, of each piece's first unit and of a first reader.
        self._units: dict[str, int] = {}
        self._pieces: dict[int, int] = {}
        self._readers: dict[Held, int] = {}
        for position, unit in enumerate(placement.units):
            self._units.setdefault(unit.name, position)
            self._pieces.setdefault(unit.piece, position)
            for name in unit.parameters:
                if name in held and len(placement.holders[name]) == 1:
                    self._readers.setdefault(held[name], position)
        self._queue: deque[tuple[int, dist.ProcessGroup, list[Held]]] = deque()
        self._running: list[dist.Work] = []
        self._in_last_backward = False

    def begin(self, train: bool) -> None:
        """Fixes the order of the step's sums, which is the same on all ranks whatever their batches."""
        trained = [held for held in reversed(self._readers) if train and held.public.requires_grad]
        queue = []
        for group in self._groups:
            members = [held for held in trained if held.layout.copies is group]
            for indices in buckets([held.local for held in members]):
                bucket = [members[index] for index in indices]
                queue.append((self._readers[bucket[-1]], group, bucket))
        self._queue, self._running = deque(sorted(queue, key=lambda entry: -entry[0])), []

    def call(
        self, unit: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not self._queue or unit not in self._units:
            return function(*args, **kwargs)
        return call_with_backward_hook(function, args, kwargs, partial(self._reach, self._units[unit]))

    @contextmanager
    def backward(self, piece: int, last: bool) -> Iterator[None]:
        self._in_last_backward = last
        try:
            yield
        finally:
            self._in_last_backward = False
        if last and piece in self._pieces:
            self._start_from(self._pieces[piece])

    def _reach(self, position: int) -> None:
        if self._in_last_backward:
            self._start_from(position + 1)

    @torch.no_grad()
    def _start_from(self, position: int) -> None:
        while self._queue and self._queue[0][0] >= position:
            _, group, bucket = self._queue.popleft()
            gradients = [held.take_gradient() for held in bucket]
            flat = joined(gradients)
            self._running.append(group.allreduce([flat]))
            for held, total in zip(bucket, parts_of(flat, gradients), strict=True):
                held.total = total

    def finish(self) -> None:
        self._start_from(0)
        while self._running:
            self._running.pop().wait()

    def wait_in_future(self, late: Sequence[Held]) -> None:
        for held in late:
            self._readers.pop(held, None)
