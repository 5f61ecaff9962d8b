"""The collectives that a pass inserts with `graph.call_function`. The interpreter supplies the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor, fx

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.axes import Axis

Sizes = Sequence[int] | None


def all_reduce(x: Tensor, axis: Axis) -> Tensor:
    """The sum of every rank's `x`. Each rank gets the whole gradient."""
    _only_as_node("all_reduce")


def replicate(x: Tensor, axis: Axis) -> Tensor:
    """`x` itself, for ranks that each do their own work with it. Their gradients are summed."""
    _only_as_node("replicate")


def all_gather(
    x: Tensor, axis: Axis, dim: int, sizes: Sizes = None, partial_gradient: bool = False
) -> Tensor:
    """Every rank's `x`, concatenated. With `partial_gradient` it includes a `replicate` of the result."""
    _only_as_node("all_gather")


def scatter(x: Tensor, axis: Axis, dim: int, sizes: Sizes = None) -> Tensor:
    """This rank's slice of a value that all ranks have."""
    _only_as_node("scatter")


def reduce_scatter(x: Tensor, axis: Axis, dim: int, sizes: Sizes = None) -> Tensor:
    """This rank's slice of the sum of every rank's `x`."""
    _only_as_node("reduce_scatter")


def all_to_all(
    x: Tensor,
    axis: Axis,
    split_dim: int,
    concat_dim: int,
    split_sizes: Sizes = None,
    concat_sizes: Sizes = None,
) -> Tensor:
    """Turns a value that is divided along `concat_dim` into one that is divided along `split_dim`."""
    _only_as_node("all_to_all")


COLLECTIVES = (all_reduce, replicate, all_gather, scatter, reduce_scatter, all_to_all)


def _only_as_node(name: str) -> NoReturn:
    raise StagecutError(
        f"{name} runs only as a node of the IR. Insert it with ir.graph.call_function({name}, (x, axis))."
    )


@dataclass(frozen=True)
class PerRank:
    """A constant among a node's arguments, which is `values[i]` at index `i` of the axis."""

    axis: Axis
    values: Sequence[Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", tuple(self.values))
        if not isinstance(self.axis, Axis) or len(self.values) != self.axis.size:
            raise StagecutError(
                f"PerRank({self.axis}, ...) has {len(self.values)} value(s). Give it an axis from "
                "ir.add_axis, and one value for each of that axis's ranks."
            )

    def __repr__(self) -> str:
        return f"{' | '.join(map(repr, self.values))} by {self.axis}"


def at_indices(arguments: Any, indices: Mapping[str, int]) -> Any:
    """The arguments with a value in place of each `PerRank`. An axis that is not given counts as index 0."""

    def resolve(each: Any) -> Any:
        if not isinstance(each, PerRank):
            return each
        return at_indices(each.values[indices.get(each.axis.name, 0)], indices)

    return fx.node.map_aggregate(arguments, resolve) if per_rank_axes(arguments) else arguments


def per_rank_axes(arguments: Any) -> set[Axis]:
    """The axes of the `PerRank` constants among the arguments."""
    leaves: list[Any] = []
    fx.node.map_aggregate(arguments, leaves.append)
    constants = [each for each in leaves if isinstance(each, PerRank)]
    return {axis for each in constants for axis in (each.axis, *per_rank_axes(each.values))}
