"""Turns a value from the state that it is in into another, by slices and collectives."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from stagecut.compiler import all_gather, all_reduce, all_to_all, reduce_scatter, replicate, scatter
from stagecut.passes.division.indices import count, joined, places
from stagecut.passes.division.states import PARTIAL, SHARED, WHOLE, Split, State, aligned
from stagecut.passes.division.steps import Editor
from stagecut.passes.division.taking import take


def is_local(have: State, want: State, trains: bool) -> bool:
    """Whether the conversion needs no collective, forward or backward."""
    if have == want:
        return True
    if isinstance(have, Split):
        return isinstance(want, Split) and have.includes(want)
    return have is not PARTIAL and (not trains or (have is SHARED and want is not WHOLE))


@dataclass(frozen=True)
class Converter:
    """Adds its nodes before the editor's. `trains` says whether a gradient flows back through them."""

    editor: Editor
    trains: bool

    def convert(self, value: fx.Node, have: State, want: State) -> fx.Node:
        if have == want:
            return value
        assert want is not PARTIAL, "only a step makes terms"
        if isinstance(have, Split):
            return self._from_split(value, have, want)
        if isinstance(want, Split):
            if is_local(have, want, self.trains):
                return self._by_period(value, want, want.period, self._slice)
            if have is PARTIAL or not want.overlaps:
                return self._deal(reduce_scatter if have is PARTIAL else scatter, value, want)
            return self.convert(self.convert(value, WHOLE, SHARED), SHARED, want)
        if have is PARTIAL:
            return self.convert(self._call(all_reduce, value), WHOLE, want)
        if not self.trains:
            return value
        if want is SHARED:
            return self._call(replicate, value)
        # The ranks would each add the whole gradient, so only the first one's copy may count.
        return self._call(all_reduce, self.editor.on_first_rank(value))

    def _call(self, collective: Any, value: fx.Node, *args: Any, **kwargs: Any) -> fx.Node:
        return self.editor.call(collective, value, self.editor.axis, *args, **kwargs)

    def _take(
        self, value: fx.Node, dim: int, ranges: Iterable[Iterable[range]], sizes: Iterable[int]
    ) -> fx.Node:
        own = [joined(each) for each in ranges]
        if all(each == joined([range(size)]) for each, size in zip(own, sizes, strict=False)):
            return value
        return self.editor.call(take, value, dim, self.editor.each(own))

    def _slice(self, value: fx.Node, want: Split) -> fx.Node:
        return self._take(value, want.dim, want.parts, itertools.repeat(want.size))

    def _by_period(
        self, value: fx.Node, split: Split, held: Any, action: Callable[[fx.Node, Split], fx.Node]
    ) -> fx.Node:
        """Runs `action` on a dimension that is one period long, of which a rank has `held` indices."""
        if split.repeats == 1:
            return action(value, split)
        periods = self.editor.call("unflatten", value, split.dim, (split.repeats, held))
        done = action(periods, replace(split, dim=split.dim + 1, size=split.period))
        return self.editor.call("flatten", done, split.dim, split.dim + 1)

    def _in_rank_order(self, value: fx.Node, want: Split) -> fx.Node:
        return self._take(value, want.dim, [itertools.chain(*want.parts)], [want.size])

    def _in_index_order(self, value: fx.Node, have: Split) -> fx.Node:
        """From the ranks' parts one after the other. Of an index that several have, the first copy counts."""
        found = []
        starts = itertools.accumulate(have.sizes, initial=0)
        for start, part, own in zip(starts, have.parts, have.owned().parts, strict=False):
            for each, at in zip(own, places(own, part), strict=True):
                found.append((each.start, range(start + at.start, start + at.stop)))
        found.sort(key=lambda pair: pair[0])
        return self._take(value, have.dim, [[at for _, at in found]], [sum(have.sizes)])

    def _deal(self, collective: Any, value: fx.Node, want: Split) -> fx.Node:
        def deal(value: fx.Node, want: Split) -> fx.Node:
            return self._call(collective, self._in_rank_order(value, want), want.dim, want.sizes)

        return self._by_period(value, want, want.period, deal)

    def _from_split(self, value: fx.Node, have: Split, want: State) -> fx.Node:
        if isinstance(want, Split) and have.includes(want):
            have, want = aligned(have, want)
            held, inside = list(map(count, have.parts)), list(map(places, want.parts, have.parts))
            if have == want:
                return value
            return self._by_period(
                value, have, self.editor.each(held), lambda x, at: self._take(x, at.dim, inside, held)
            )
        assert have == have.complete(), "only a value that the ranks have all of can be exchanged"
        if isinstance(want, Split) and want.dim != have.dim:
            have, want = have.spread(), want.spread()
            dealt = self._in_rank_order(value, want)
            exchanged = self._call(all_to_all, dealt, want.dim, have.dim, want.sizes, have.sizes)
            return self._in_index_order(exchanged, have)
        if isinstance(want, Split):
            return self.convert(self.convert(value, have, SHARED), SHARED, want)

        def gather(value: fx.Node, have: Split) -> fx.Node:
            gathered = self._call(all_gather, value, have.dim, have.sizes, partial_gradient=want is SHARED)
            return self._in_index_order(gathered, have)

        return self._by_period(value, have, self.editor.each(map(count, have.parts)), gather)
