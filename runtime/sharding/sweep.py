"""Levels 2 and 3: decides when buckets are gathered, freed and reduced, in one order on all replicas.

Autograd runs nodes in the reverse order of their making, so reaching a unit's output means that the
later units are done. Units that this replica's backward skips are visited all the same: another
replica may need them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from stagecut.compiler.model.placement import Unit
from stagecut.compiler.private.tensors import base_of, next_node_number, node_number
from stagecut.compiler.schedules import Action, Kind
from stagecut.compiler.structure import map_tensors, tensors_in
from stagecut.runtime.sharding.bucket import Bucket, GatheredBucket

#: Computes the gradients that a backward put off for those weights.
AddProducts = Callable[[Iterable[torch.Tensor]], None]


def call_with_backward_hook(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], hook: Callable[[], None]
) -> Any:
    """Calls `function`. `hook` runs before the backward of that call starts, and perhaps again in it."""
    first_node = next_node_number()
    result = function(*args, **kwargs)
    # Arguments may have been written to, and a view's gradient skips its node once the view is.
    tensors = tensors_in((result, args, kwargs))
    nodes = {each.grad_fn for tensor in tensors for each in (tensor, base_of(tensor)) if each is not None}
    for node in nodes:
        if node is not None and node_number(node) >= first_node:
            node.register_prehook(lambda _: hook())
    return result


class Sweep:
    def __init__(self, units: Sequence[Unit], buckets: Sequence[Bucket]) -> None:
        self._pieces: dict[int, list[str]] = defaultdict(list)
        #: The place of each unit among those of its piece.
        self._places: dict[str, int] = {}
        piece_of = {unit.name: unit.piece for unit in units if unit.parameters}
        for name, piece in piece_of.items():
            self._places[name] = len(self._pieces[piece])
            self._pieces[piece].append(name)
        self._following = {
            name: self._pieces[piece_of[name]][place + 1 : place + 3] for name, place in self._places.items()
        }
        #: Units with no matrix, such as a norm. They are too quick to hide a transfer, and take no memory.
        self._light = piece_of.keys() - {name for each in buckets if each.has_matrix for name in each.units}
        self._gathered: dict[str | None, list[GatheredBucket]] = defaultdict(list)
        #: The buckets whose gradients are complete, within a piece, after each unit's backward.
        self._completed: dict[str | None, list[Bucket]] = defaultdict(list)
        for bucket in buckets:
            readers = sorted(bucket.units, key=self._places.__getitem__, reverse=True)
            for name in {piece_of[name]: name for name in readers}.values():
                self._completed[name].append(bucket)
            if isinstance(bucket, GatheredBucket):
                for name in readers:
                    self._gathered[name].append(bucket)
        self._storages = {bucket.storage for each in self._gathered.values() for bucket in each}
        self._resident: list[GatheredBucket] = []
        self._summing: list[Bucket] = []
        self._latest: list[Bucket] = []
        #: The first units of the next action.
        self._expected: list[str] = []
        #: During a backward: the units that it has yet to reach, in forward order, and the one it is in.
        self._ahead: list[str] | None = None
        self._current: str | None = None
        self._split = False

    def expect(self, action: Action | None) -> None:
        units = self._pieces[action.piece] if action else []
        self._expected = units[:3] if action and action.kind is Kind.FORWARD else units[:-4:-1]

    def is_freed_later(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._storages

    def call(
        self, unit: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if unit not in self._places:
            return function(*args, **kwargs)
        if self._ahead is None:
            self._hold(unit, self._following[unit])
        else:
            self._hold(unit, [self._current, *self._ahead[-1:]] if self._current else [])
        result = call_with_backward_hook(function, args, kwargs, partial(self._reach, unit))
        if self._storages and any(map(self.is_freed_later, tensors_in(result))):
            return map_tensors(lambda each: each.clone() if self.is_freed_later(each) else each, result)
        return result

    def _hold(self, unit: str | None, upcoming: Sequence[str]) -> None:
        """Gathers a unit, and requests the next one, and also the one after it if that is light."""
        if not self._storages:
            return
        upcoming = [*upcoming, *(each for each in self._expected if each != unit)]
        reach = 2 if upcoming and upcoming[0] in self._light else 1
        needed = self._gathered[unit]
        coming = [bucket for each in upcoming[:reach] for bucket in self._gathered[each]]
        wanted = needed + coming
        for bucket in self._resident:
            if bucket not in wanted:
                bucket.release()
        self._resident = wanted
        for bucket in needed:
            bucket.request()
        for bucket in needed:
            bucket.gather()
        for bucket in coming:
            bucket.request()

    @contextmanager
    def backward(self, piece: int, last: bool, split: bool) -> Iterator[None]:
        self._ahead = ahead = list(self._pieces[piece])
        self._split = split
        try:
            yield
            while ahead:
                self._enter(ahead[-1])
            self._leave()
        finally:
            self._ahead = self._current = None

    def weight_gradients(self, piece: int, last: bool, add_products: AddProducts) -> None:
        """It needs no weights, so nothing is gathered."""
        for unit in reversed(self._pieces[piece]):
            buckets = [bucket for bucket in self._completed[unit] if bucket.deferred]
            add_products(held.working for bucket in buckets for held in bucket.sum.members)
            self._start_sums(buckets)

    def _reach(self, unit: str) -> None:
        if self._ahead is None:
            self._hold(unit, self._following[unit])
            return
        while len(self._ahead) > self._places[unit]:
            self._enter(self._ahead[-1])
        if unit != self._current:  # An earlier call of a unit that runs several times.
            self._enter(unit)

    def _enter(self, unit: str) -> None:
        assert self._ahead is not None
        if len(self._ahead) > self._places[unit]:
            self._ahead.pop()
        # A group runs its collectives in turn, and the next weights are needed sooner than the sum.
        self._hold(unit, self._ahead[:-3:-1])
        self._leave()
        self._current = unit

    def _leave(self) -> None:
        completed = self._completed[self._current]
        self._start_sums([bucket for bucket in completed if not (self._split and bucket.deferred)])

    def _start_sums(self, buckets: list[Bucket]) -> None:
        """One unit's sums run at a time, which bounds the memory of whole gradients."""
        if buckets := [bucket for bucket in buckets if bucket.sum.members]:
            # After a light unit, the sums before it have had no compute to run beside yet.
            if any(each.has_matrix for each in buckets) or not any(each.has_matrix for each in self._latest):
                while self._summing:
                    self._summing.pop().sum.wait()
            self._summing += buckets
            self._latest = buckets
            for bucket in buckets:
                bucket.sum.start()

    def release(self) -> None:
        self._expected = []
        self._hold(None, [])
