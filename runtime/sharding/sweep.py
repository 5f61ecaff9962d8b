"""Decides when bundles are gathered, freed and reduced, in one order on all replicas.

Autograd runs nodes in the reverse order of their making, so reaching a unit's output means that the
later units are done. Units that this replica's backward skips are visited all the same: another
replica may need them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from stagecut.compiler.placement import Unit
from stagecut.compiler.structure import map_tensors, tensors_in
from stagecut.runtime.sharding.bundle import Bundle


def call_with_backward_hook(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], hook: Callable[[], None]
) -> Any:
    """Calls `function`. `hook` runs before the backward of that call starts, and perhaps again in it."""
    first_node = torch.autograd._get_sequence_nr()
    result = function(*args, **kwargs)
    # Arguments may have been written to, and a view's gradient skips its node once the view is.
    tensors = tensors_in((result, args, kwargs))
    nodes = {each.grad_fn for tensor in tensors for each in (tensor, tensor._base) if each is not None}
    for node in nodes:
        if node is not None and node._sequence_nr() >= first_node:
            node.register_prehook(lambda _: hook())
    return result


class Sweep:
    def __init__(self, units: Sequence[Unit], bundles: Sequence[Bundle]) -> None:
        self._bundles: dict[str | None, list[Bundle]] = defaultdict(list)
        for bundle in bundles:
            for name in bundle.units:
                self._bundles[name].append(bundle)
        self._pieces: dict[int, list[str]] = defaultdict(list)
        for unit in units:
            if unit.parameters and unit.name not in self._pieces[unit.piece]:
                self._pieces[unit.piece].append(unit.name)
        self._names = {name for names in self._pieces.values() for name in names}
        self._following = {a: b for names in self._pieces.values() for a, b in pairwise(names)}
        self._resident: list[Bundle] = []
        self._reducing: list[Bundle] = []
        #: During a backward: the units that it has yet to reach, in forward order, and the one it is in.
        self._ahead: list[str] | None = None
        self._current: str | None = None

    def call(
        self, unit: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if unit not in self._names:
            return function(*args, **kwargs)
        if self._ahead is None:
            self._hold(unit, self._following.get(unit))
        else:
            self._hold(unit, self._current)
        result = call_with_backward_hook(function, args, kwargs, partial(self._reach, unit))
        return self._unshared(unit, result)

    def _unshared(self, unit: str, result: Any) -> Any:
        """Copies outputs that are views of a weight, whose memory is about to be freed."""
        weights = {
            held.working.untyped_storage().data_ptr() for each in self._bundles[unit] for held in each.members
        }

        def is_weight(tensor: torch.Tensor) -> bool:
            return tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() in weights

        if not any(map(is_weight, tensors_in(result))):
            return result
        return map_tensors(lambda tensor: tensor.clone() if is_weight(tensor) else tensor, result)

    def _hold(self, unit: str | None, prefetched: str | None) -> None:
        wanted = list(dict.fromkeys(self._bundles[unit] + self._bundles[prefetched]))
        for bundle in self._resident:
            if bundle not in wanted:
                bundle.release()
        self._resident = wanted
        for bundle in self._bundles[unit]:
            bundle.request()
        for bundle in self._bundles[unit]:
            bundle.gather()
        for bundle in self._bundles[prefetched]:
            bundle.request()

    @contextmanager
    def backward(self, piece: int, last: bool) -> Iterator[None]:
        self._ahead = ahead = list(self._pieces[piece])
        try:
            yield
            while ahead:
                self._enter(ahead[-1])
            self._leave(None)
            self._settle()
        finally:
            self._ahead = self._current = None

    def _reach(self, unit: str) -> None:
        if self._ahead is None:
            self._hold(unit, None)
            return
        while unit in self._ahead:
            self._enter(self._ahead[-1])
        if unit != self._current:  # An earlier call of a unit that runs several times.
            self._enter(unit)

    def _enter(self, unit: str) -> None:
        assert self._ahead is not None
        self._leave(unit)
        if unit in self._ahead:
            self._ahead.pop()
        self._current = unit
        self._hold(unit, self._ahead[-1] if self._ahead else None)

    def _leave(self, entered: str | None) -> None:
        """Reduces the gradients of the current unit that no unit still to come will add to."""
        self._settle()
        coming = {entered, *(self._ahead or ())}
        self._reducing = [each for each in self._bundles[self._current] if each.units.isdisjoint(coming)]
        for bundle in self._reducing:
            bundle.reduce()

    def _settle(self, keep: bool = True) -> None:
        while self._reducing:
            self._reducing.pop().settle(keep)

    def release(self) -> None:
        self._hold(None, None)

    def reset(self) -> None:
        """Clears what a failed step left. The failure itself could not wait for other ranks."""
        self._settle(keep=False)
        self.release()
