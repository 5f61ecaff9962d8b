"""What a collective does to a value, and to its gradient: shapes, bytes and time."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from stagecut.compiler.collectives import functions
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.axes import Axis

_SIGNATURES = {each: inspect.signature(each) for each in functions.COLLECTIVES}


class Slices(NamedTuple):
    """A dimension, and how much of it each rank has. No sizes stand for the default."""

    dim: int
    sizes: tuple[int, ...] = ()


class Move(NamedTuple):
    """Each rank splits its value and keeps a part of everyone's. The parts are summed or concatenated."""

    sums: bool = False
    split: Slices | None = None
    concat: Slices | None = None

    @property
    def transfer(self) -> str | None:
        """The name of the backend's collective, if it needs one."""
        if self.sums:
            return "reduce-scatter" if self.split else "all-reduce"
        if self.concat:
            return "all-to-all" if self.split else "all-gather"
        return None

    def shape(self, given: Sequence[int], index: int) -> tuple[int, ...]:
        shape = list(given)
        if self.split:
            shape[self.split.dim] = self.split.sizes[index]
        if self.concat:
            shape[self.concat.dim] = sum(self.concat.sizes)
        return tuple(shape)

    def elements_sent(self, given: Sequence[int], ranks: int) -> float:
        """By one rank, in a ring."""
        factor = {None: 0, "all-reduce": 2, "all-gather": ranks}.get(self.transfer, 1)
        return factor * math.prod(given) * (1 - 1 / ranks)


class Collective(NamedTuple):
    axis: Axis
    forward: Move
    sums_gradient: bool

    def moves(self, shape: Sequence[int], index: int) -> tuple[Move, Move]:
        """Forward and backward, for a rank whose input has this shape."""
        sums, split, concat = self.forward
        ranks, shape = self.axis.size, list(shape)
        if split:
            dim = _dimension(split.dim, shape)
            share, rest = divmod(shape[dim], ranks)
            split = Slices(dim, split.sizes or tuple([share + (at < rest) for at in range(ranks)]))
            if sum(split.sizes) != shape[dim]:
                raise StagecutError(f"sizes {split.sizes} do not add up to dimension {dim} of {shape}.")
            shape[dim] = split.sizes[index]
        if concat:
            dim = _dimension(concat.dim, shape)
            concat = Slices(dim, concat.sizes or (shape[dim],) * ranks)
            if concat.sizes[index] != shape[dim]:
                raise StagecutError(f"sizes {concat.sizes} do not fit dimension {dim} of {shape}.")
            if split and split.dim == dim and split.sizes != concat.sizes:
                raise StagecutError("one dimension can be split and concatenated only in equal parts.")
        return Move(sums, split, concat), Move(self.sums_gradient, concat, split)


def _dimension(dim: int, shape: Sequence[int]) -> int:
    if not -len(shape) <= dim < len(shape):
        raise StagecutError(f"a tensor of shape {list(shape)} has no dimension {dim}.")
    return dim % len(shape)


def is_collective(node: fx.Node) -> bool:
    return node.op == "call_function" and node.target in functions.COLLECTIVES


def collective_of(node: fx.Node, indices: Mapping[str, int]) -> Collective:
    """The node's arguments, as the rank at these indices reads them."""
    args, kwargs = functions.at_indices((node.args, node.kwargs), indices)
    try:
        given = _SIGNATURES[node.target].bind(*args, **kwargs).arguments  # type: ignore[index]
    except TypeError as error:
        raise StagecutError(f"{error}.") from error
    axis = given["axis"]
    if not isinstance(axis, Axis):
        raise StagecutError(f"{axis!r} is no axis. Pass what ir.add_axis returns.")
    if not isinstance(given["x"], fx.Node) or len(node.all_input_nodes) != 1:
        raise StagecutError("its first argument must be a node, and the others constants.")

    def slices(prefix: str = "") -> Slices:
        dim, sizes = given[f"{prefix}dim"], given.get(f"{prefix}sizes")
        if not isinstance(dim, int) or not (sizes is None or _are_sizes(sizes, axis.size)):
            raise StagecutError(
                f"it needs a dimension, and a size for each of the {axis.size} ranks or None."
            )
        return Slices(dim, tuple(sizes or ()))

    match node.target:
        case functions.all_reduce:
            return Collective(axis, Move(sums=True), False)
        case functions.replicate:
            return Collective(axis, Move(), True)
        case functions.all_gather:
            return Collective(axis, Move(concat=slices()), bool(given.get("partial_gradient")))
        case functions.all_to_all:
            return Collective(axis, Move(split=slices("split_"), concat=slices("concat_")), False)
    return Collective(axis, Move(sums=node.target is functions.reduce_scatter, split=slices()), False)


def common_move(node: fx.Node, indices: Mapping[str, int], shapes: Sequence[Sequence[int]]) -> Move:
    """The forward move of the ranks that differ from `indices` on the node's axis, and have those shapes."""
    axis = collective_of(node, indices).axis
    moves = [
        collective_of(node, {**indices, axis.name: at}).moves(shape, at)[0] for at, shape in enumerate(shapes)
    ]
    if len(set(moves)) > 1 or len({moves[0].shape(shape, 0) for shape in shapes}) > 1:
        raise StagecutError(
            f"the ranks of {axis} give {node.name} shapes {[list(shape) for shape in shapes]}. Parts that "
            "are summed must be alike, and uneven ones that are joined need their sizes."
        )
    return moves[0]


def _are_sizes(sizes: Any, ranks: int) -> bool:
    counts = isinstance(sizes, Sequence) and all(isinstance(each, int) and each >= 0 for each in sizes)
    return counts and len(sizes) == ranks
