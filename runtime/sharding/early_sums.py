"""Levels 0 and 1: starts the step's one sum of each gradient while the last microbatch still computes.

A start that turns out too early costs only time: what arrives after it is summed at the end of the step,
and that parameter waits for the end from then on.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from stagecut.compiler.model.placement import Placement
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.sharding.bucket import Bucket
from stagecut.runtime.sharding.collectives import batched
from stagecut.runtime.sharding.held import Held
from stagecut.runtime.sharding.sums import ShardSum, WholeSum
from stagecut.runtime.sharding.sweep import AddProducts, call_with_backward_hook

#: For each piece that reads some parameters, the position of its first unit that does.
_Readers = dict[int, int]


class EarlySums:
    def __init__(
        self, held: Mapping[str, Held], buckets: Sequence[Bucket], placement: Placement, mesh: Mesh
    ) -> None:
        self._groups, self._buckets = mesh.groups, buckets
        #: The piece of each unit, and its position in the forward order.
        self._units: dict[str, tuple[int, int]] = {}
        self._readers: dict[Held, _Readers] = {}
        for position, unit in enumerate(placement.units):
            self._units.setdefault(unit.name, (unit.piece, position))
            for name in unit.parameters:
                if name in held and (held[name].layout.split or len(placement.holders[name]) == 1):
                    self._readers.setdefault(held[name], {}).setdefault(unit.piece, position)
        self._queue: deque[tuple[_Readers, ShardSum | WholeSum]] = deque()
        self._running: list[ShardSum | WholeSum] = []
        #: For each piece, the position from which its gradients are complete.
        self._complete: dict[int, float] = {}
        self._in_last_backward = False
        #: Whether the running forward is the one whose backward completes its piece's gradients.
        self.in_last_forward = True

    def begin(self, train: bool) -> None:
        """Fixes the order of the step's sums, which is the same on all ranks whatever their batches."""
        sums: list[ShardSum | WholeSum] = [
            bucket.sum
            for bucket in self._buckets
            if bucket.sum.members and all(held in self._readers for held in bucket.sum.members)
        ]
        alike = defaultdict(list)
        for held, readers in reversed(self._readers.items()):
            if train and held.public.requires_grad and held.layout.split is None:
                alike[held.layout.copies, tuple(readers)].append(held)
        for (group, _), members in alike.items():
            if group is not None:
                batches = batched([held.local for held in members])
                sums += [WholeSum([members[index] for index in indices], group) for indices in batches]
        queue = [(self._readers[each.members[-1]], each) for each in sums]
        self._queue = deque(sorted(queue, key=self._order))
        self._running, self._complete = [], defaultdict(lambda: math.inf)

    def _order(self, entry: tuple[_Readers, ShardSum | WholeSum]) -> tuple[int, int]:
        readers, each = entry
        return -min(readers.values()), self._groups.index(each.group)

    def call(
        self, unit: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not (self._queue and self.in_last_forward) or unit not in self._units:
            return function(*args, **kwargs)
        return call_with_backward_hook(function, args, kwargs, partial(self._reach, *self._units[unit]))

    @contextmanager
    def backward(self, piece: int, last: bool, split: bool) -> Iterator[None]:
        self._in_last_backward = last
        try:
            yield
        finally:
            self._in_last_backward = False
        if last:
            self._start_from(piece, 0)

    def weight_gradients(self, piece: int, last: bool, add_products: AddProducts) -> None:
        if last:
            self._start_from(piece, 0, add_products)

    def _reach(self, piece: int, position: int) -> None:
        if self._in_last_backward:
            self._start_from(piece, position + 1)

    def _start_from(self, piece: int, position: int, add_products: AddProducts | None = None) -> None:
        self._complete[piece] = min(position, self._complete[piece])
        while self._queue and all(self._complete[each] <= at for each, at in self._queue[0][0].items()):
            _, ready = self._queue.popleft()
            if add_products:
                add_products(held.working for held in ready.members)
            ready.start()
            self._running.append(ready)

    def finish(self) -> None:
        while self._queue:
            self._running.append(self._queue.popleft()[1])
            self._running[-1].start()
        while self._running:
            self._running.pop().wait()

    def wait_in_future(self, late: Sequence[Held]) -> None:
        for held in late:
            self._readers.pop(held, None)
