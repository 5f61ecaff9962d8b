"""Levels 2 and 3: decides when buckets are gathered, freed and reduced, in one order on all replicas.

All replicas follow one route, a list of calls of units. Calls that this replica's forward or backward
skips are visited all the same: another replica may need them. Autograd runs nodes in the reverse order
of their making, so reaching a call's output means that the later calls are done.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from stagecut.compiler.model.placement import Unit
from stagecut.compiler.private.tensors import base_of, gradient_hooks, next_node_number, node_number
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
    # A tensor's own hooks run before those of its node.
    for tensor in filter(gradient_hooks, tensors_in(result)):
        if tensor.grad_fn is not None and node_number(tensor.grad_fn) >= first_node:
            hooks = gradient_hooks(tensor)
            own = list(hooks.items())
            hooks.clear()
            tensor.register_hook(lambda _: hook())
            hooks.update(own)
    return result


def _is_light(buckets: Iterable[Bucket]) -> bool:
    """They have no matrix, as a norm. Such a unit is too quick to hide a transfer, and takes no memory."""
    return not any(bucket.has_matrix for bucket in buckets)


@dataclass(eq=False)
class _Visit:
    """One call of a unit on the route of a piece."""

    unit: str
    place: int
    gathered: list[GatheredBucket]
    #: The buckets whose gradients are complete, within the piece, after its backward.
    completed: list[Bucket]
    is_light: bool
    following: list["_Visit"] = field(default_factory=list)


class Sweep:
    def __init__(self, route: Sequence[Unit], buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self._storages = {bucket.storage for bucket in buckets if isinstance(bucket, GatheredBucket)}
        self._resident: list[GatheredBucket] = []
        self._summing: list[Bucket] = []
        self._latest: list[Bucket] = []
        #: The first visits of the next action.
        self._expected: list[_Visit] = []
        #: During a forward: the visits that it has yet to make, the next one last.
        self._due: list[_Visit] = []
        #: During a backward: the visits that it has yet to reach, in forward order, and the one it is in.
        self._ahead: list[_Visit] | None = None
        self._current: _Visit | None = None
        self._split = False
        self._route: Sequence[Unit] | None = None
        self.follow(route)

    def follow(self, route: Sequence[Unit]) -> None:
        if route is self._route:
            return
        self._route = route
        self._pieces: dict[int, list[_Visit]] = defaultdict(list)
        self._first: dict[str, _Visit] = {}
        numbers = {name: number for number, bucket in enumerate(self._buckets) for name in bucket.specs}
        seen: dict[int, set[Bucket]] = defaultdict(set)
        for unit in (each for each in route if each.parameters):
            read = [self._buckets[at] for at in sorted({numbers[n] for n in unit.parameters if n in numbers})]
            visits = self._pieces[unit.piece]
            visit = _Visit(
                unit.name,
                len(visits),
                [bucket for bucket in read if isinstance(bucket, GatheredBucket)],
                [bucket for bucket in read if bucket not in seen[unit.piece]],
                _is_light(read),
            )
            for earlier in visits[-2:]:
                earlier.following.append(visit)
            visits.append(visit)
            seen[unit.piece].update(read)
            self._first.setdefault(unit.name, visit)

    def expect(self, action: Action | None) -> None:
        visits = self._pieces[action.piece] if action else []
        self._expected = visits[:3] if action and action.kind is Kind.FORWARD else visits[:-4:-1]

    def is_freed_later(self, tensor: torch.Tensor) -> bool:
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._storages

    @contextmanager
    def forward(self, piece: int) -> Iterator[None]:
        self._due = self._pieces[piece][::-1]
        try:
            yield
            self._skip_to(None)
        finally:
            self._due = []

    def _skip_to(self, unit: str | None) -> None:
        while self._due and self._due[-1].unit != unit:
            visit = self._due.pop()
            self._hold(visit, visit.following)

    def call(
        self, unit: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if unit not in self._first:
            return function(*args, **kwargs)
        self._skip_to(unit)
        visit = self._due.pop() if self._due else self._first[unit]
        if self._ahead is None:
            self._hold(visit, visit.following)
        else:
            self._hold(visit, [self._current, *self._ahead[-1:]] if self._current else [])
        result = call_with_backward_hook(function, args, kwargs, partial(self._reach, visit))
        if self._storages and any(map(self.is_freed_later, tensors_in(result))):
            return map_tensors(lambda each: each.clone() if self.is_freed_later(each) else each, result)
        return result

    def _hold(self, visit: _Visit | None, upcoming: Sequence[_Visit]) -> None:
        """Gathers a unit, and requests the next one, and also the one after it if that is light."""
        if not self._storages:
            return
        upcoming = [*upcoming, *(each for each in self._expected if each is not visit)]
        reach = 2 if upcoming and upcoming[0].is_light else 1
        needed = visit.gathered if visit else []
        coming = [bucket for each in upcoming[:reach] for bucket in each.gathered]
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
        for visit in reversed(self._pieces[piece]):
            buckets = [bucket for bucket in visit.completed if bucket.deferred]
            add_products(held.working for bucket in buckets for held in bucket.sum.members)
            self._start_sums(buckets)

    def _reach(self, visit: _Visit) -> None:
        if self._ahead is None:
            self._hold(visit, visit.following)
            return
        while len(self._ahead) > visit.place:
            self._enter(self._ahead[-1])
        if visit is not self._current:  # A call that the route does not list.
            self._enter(visit)

    def _enter(self, visit: _Visit) -> None:
        assert self._ahead is not None
        if len(self._ahead) > visit.place:
            self._ahead.pop()
        # A group runs its collectives in turn, and the next weights are needed sooner than the sum.
        self._hold(visit, self._ahead[:-3:-1])
        self._leave()
        self._current = visit

    def _leave(self) -> None:
        completed = self._current.completed if self._current else []
        self._start_sums([bucket for bucket in completed if not (self._split and bucket.deferred)])

    def _start_sums(self, buckets: list[Bucket]) -> None:
        """One unit's sums run at a time, which bounds the memory of whole gradients."""
        if buckets := [bucket for bucket in buckets if bucket.sum.members]:
            # After a light unit, the sums before it have had no compute to run beside yet.
            if _is_light(self._latest) or not _is_light(buckets):
                while self._summing:
                    self._summing.pop().sum.wait()
            self._summing += buckets
            self._latest = buckets
            for bucket in buckets:
                bucket.sum.start()

    def release(self) -> None:
        self._expected = []
        self._hold(None, [])
