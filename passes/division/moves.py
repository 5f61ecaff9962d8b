"""Steps for the operations that move indices about, or that name sizes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from stagecut.compiler import specs
from stagecut.passes.division.indices import coarsened, merged, repeated, scaled, shifted, within, wrapped
from stagecut.passes.division.states import SHARED, Split, State, join
from stagecut.passes.division.steps import Editor, Step, argument, shape
from stagecut.passes.division.subscripts import index_entries, indexed_dims

RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"})
CUTS = frozenset({"split", "chunk", "tensor_split", "split_with_sizes"})


def _projected(split: Split, old: Sequence[int], new: Sequence[int], dim: int) -> Split | None:
    """The indices of `dim` in the new shape that hold each rank's elements."""
    old_stride, stride = math.prod(old[split.dim + 1 :]), math.prod(new[dim + 1 :])
    cycle = split.period * old_stride
    if stride >= cycle:
        return None
    span = math.lcm(cycle, stride)
    period = math.gcd(span // stride, new[dim])
    flat = (repeated(scaled(part, old_stride), cycle, span // cycle) for part in split.parts)
    found = Split(dim, new[dim], period, tuple(wrapped(coarsened(part, stride), period) for part in flat))
    return None if found.plain() is SHARED else found


def _same_share(left: Split, right: Split) -> bool:
    return all(a * right.size == b * left.size for a, b in zip(left.sizes, right.sizes, strict=True))


def reshaped(split: Split, old: Sequence[int], new: Sequence[int]) -> tuple[Split, Split] | None:
    """A split of the old shape that includes this one, and the same elements as a split of the new shape."""
    if 0 in old:
        return None
    widened = []
    for found in filter(None, (_projected(split, old, new, dim) for dim in range(len(new)))):
        if _same_share(found, split):
            return split, found
        if (back := _projected(found, new, old, split.dim)) and _same_share(back, found):
            widened.append((back, found))
    # The outermost keeps heads together, where an inner one would cut through each of them.
    return widened[0] if widened else None


def _reshape(node: fx.Node, need: Split) -> Step | None:
    source: Any = node.args[0]
    if specs(source)[0].dtype != specs(node)[0].dtype:
        return None
    if (found := reshaped(need, shape(node), shape(source))) is None:
        return None
    made, wanted = found
    return Step(made, {source: wanted}, lambda e: e.become("reshape", e.node.args[0], e.shape(made)))


def _copies(node: fx.Node, need: Split) -> Step | None:
    """`expand` and `repeat`."""
    source: Any = node.args[0]
    added = len(shape(node)) - len(shape(source))
    old = (*[1] * added, *shape(source))
    if old[need.dim] not in (1, need.size):
        return None
    wanted: State = need.along(need.dim - added) if old[need.dim] == need.size else SHARED

    def edit(editor: Editor) -> None:
        if node.target != "repeat":
            editor.become("expand", node.args[0], editor.shape(need))
        elif wanted is SHARED:
            times = [[new // size for new, size in zip(own, old, strict=True)] for own in need.shapes(full)]
            editor.become("repeat", node.args[0], editor.each(map(tuple, times)))

    full = shape(node)
    return Step(need, {source: wanted}, edit) if 0 not in old else None


def _repeat_interleave(node: fx.Node, need: Split) -> Step | None:
    source: Any = node.args[0]
    times, dim = argument(node, 1, "repeats"), argument(node, 2, "dim")
    if type(times) is not int or dim is None:
        return None
    if dim % len(shape(node)) != need.dim:
        return Step(need, {source: need})
    if need.size == times:
        return Step(need, {source: SHARED}, lambda e: e.become("expand", e.node.args[0], e.shape(need)))
    wanted = Split.of(need.dim, need.size // times, (coarsened(part, times) for part in need.spread().parts))
    made = Split.of(need.dim, need.size, (scaled(part, times) for part in wanted.parts))
    return Step(
        made.plain(),
        {source: wanted.plain()},
        lambda editor: editor.become(torch.repeat_interleave, node.args[0], times, dim),
    )


def _cat(node: fx.Node, need: Split) -> Step | None:
    sources: Any = node.args[0]
    if any(len(shape(source)) != len(shape(node)) for source in sources):
        return None
    if argument(node, 1, "dim", 0) % len(shape(node)) != need.dim:
        return Step(need, dict.fromkeys(sources, need))
    wants: dict[fx.Node, State] = {}
    for source, window in zip(sources, _windows([shape(each)[need.dim] for each in sources]), strict=True):
        wanted = _in_window(need, window)
        if wants.setdefault(source, wanted) != wanted:
            return None
    return Step(need, wants)


def _windows(sizes: Sequence[int]) -> list[range]:
    return [range(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _in_window(split: Split, window: range) -> State:
    return Split.of(split.dim, len(window), (within(part, window) for part in split.spread().parts)).plain()


def _source_of_slice(need: Split, dim: int, size: int, taken: range) -> State:
    if len(taken) == size:
        return need.along(dim)
    parts = need.spread().parts
    if taken.step == 1:
        return Split.of(dim, size, (shifted(part, taken.start) for part in parts))
    return Split.of(
        dim, size, ([range(taken[at], taken[at] + 1) for at in itertools.chain(*p)] for p in parts)
    )


def _slice(node: fx.Node, need: Split) -> Step | None:
    """Only for the dimension that a slice cuts. The others keep their labels."""
    source: Any = node.args[0]
    entries = index_entries(node.args[1], len(shape(source)))
    if entries is None or len(node.all_input_nodes) > 1:
        return None
    at = next(at for at, (_, dims) in enumerate(indexed_dims(entries)) if need.dim in dims)
    if not isinstance(entries[at], slice) or entries[at] == slice(None):
        return None
    dim = sum(each is not None for each in entries[:at])
    size = shape(source)[dim]
    wanted = _source_of_slice(need, dim, size, range(size)[entries[at]])
    index = (*entries[:at], slice(None), *entries[at + 1 :])
    return Step(need, {source: wanted}, lambda editor: node.update_arg(1, index))


def _narrow(node: fx.Node, need: Split) -> Step | None:
    source: Any = node.args[0]
    dim, start = argument(node, 1, "dim") % len(shape(node)), argument(node, 2, "start")
    if type(start) is not int:
        return None
    if dim != need.dim:
        return Step(need, {source: need})
    size = shape(source)[dim]
    wanted = _source_of_slice(need, dim, size, range(start % size, start % size + need.size))
    return Step(need, {source: wanted}, lambda editor: editor.become("view_as", node.args[0], node.args[0]))


def _factory(node: fx.Node, need: Split) -> Step | None:
    if node.all_input_nodes or not node.args:
        return None
    rest = node.args[1:] if node.target is torch.full else ()
    return Step(need, {}, lambda e: e.become(node.target, e.shape(need), *rest, **node.kwargs))


def cut(node: fx.Node, needs: Sequence[State | None]) -> Step | None:
    """For `split` and its kin, whose results may each be needed in another state, or not at all."""
    source: Any = node.args[0]
    dims = {need.dim for need in needs if isinstance(need, Split)}
    if len(dims) != 1 or len(node.all_input_nodes) > 1:
        return None
    dim = argument(node, 2, "dim", 0) % len(shape(source))
    first = next(need for need in needs if isinstance(need, Split))
    if dims != {dim}:
        common = join(each for each in needs if each is not None)
        return Step(common, {source: common})
    windows = _windows([spec.shape[dim] for spec in specs(node)])
    if windows[-1].stop != shape(source)[dim]:
        return None
    made = []
    for need, window in zip(needs, windows, strict=True):
        everything = merged([range(len(window))] if need else [])
        alike = replace(
            first, size=len(window), period=len(window) or 1, parts=(everything,) * len(first.parts)
        )
        made.append(need.spread() if isinstance(need, Split) else alike)
    pieces = [[shifted(part, at.start) for part in own.parts] for own, at in zip(made, windows, strict=True)]
    wanted = Split.of(dim, windows[-1].stop, (itertools.chain(*own) for own in zip(*pieces, strict=True)))
    sizes = list(zip(*(each.sizes for each in made), strict=True))
    return Step(
        tuple(each.plain() for each in made),
        {source: wanted.plain()},
        lambda editor: editor.become("split", node.args[0], editor.each(sizes), dim),
    )


MOVES: dict[str, Callable[[fx.Node, Split], Step | None]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("expand", "broadcast_to", "repeat"), _copies),
    **dict.fromkeys(("cat", "concatenate"), _cat),
    **dict.fromkeys(("zeros", "ones", "empty", "full"), _factory),
    "repeat_interleave": _repeat_interleave,
    "getitem": _slice,
    "narrow": _narrow,
}
