"""The parameters' layouts while passes edit them."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import fx

from stagecut.compiler.errors import StagecutError, near_matches
from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import info, move_path, specs
from stagecut.compiler.lowering.lower import Setting
from stagecut.compiler.model.axes import CONTEXT, EXPERT, Axis
from stagecut.compiler.model.layouts import ParameterLayout, Ranges, Sharding, even_ranges, joined
from stagecut.compiler.model.placement import ExpertLayer, expert_layouts

#: A parameter, and the shape that a node was inferred with. None if a module's own forward reads it.
_Read = tuple[str, tuple[int, ...] | None]


class Layouts(Mapping[str, ParameterLayout]):
    """By the parameter's first name."""

    def __init__(self, setting: Setting, experts: Mapping[str, ExpertLayer]) -> None:
        self._skeleton, self._experts = setting.skeleton, experts
        self._records = {
            name: ParameterLayout(spec.shape, spec.dtype, setting.dtypes.get(name))
            for name, spec in self._skeleton.parameters.items()
        }
        self._first_names = {alias: name for name, all_ in self._skeleton.aliases.items() for alias in all_}
        #: The shape that the graph reads, for each parameter that a pass sharded.
        self.graph_shapes: dict[str, tuple[int, ...]] = {}
        #: Alike blocks are sharded alike, so they share what was worked out about the ranges.
        self._shardings: dict[tuple[Sharding, int], Sharding] = {}
        self._bodies: weakref.WeakKeyDictionary[fx.Graph, set[_Read]] = weakref.WeakKeyDictionary()

    def __getitem__(self, name: str) -> ParameterLayout:
        return self._records[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def first_name(self, parameter: str) -> str:
        if not isinstance(parameter, str) or parameter not in self._first_names:
            hint = near_matches(str(parameter), self._first_names)
            raise StagecutError(f"{parameter!r} is not the name of a parameter. {hint}")
        return self._first_names[parameter]

    def shard(self, parameter: str, axis: Axis, dim: int, ranges: Sequence[Iterable[range]] | None) -> None:
        name = self.first_name(parameter)
        layout, shape = self[name], self[name].shape
        if axis.name in (CONTEXT, EXPERT):
            raise StagecutError(
                f"{name} cannot be sharded on {axis}, which has its own meaning. Add an axis."
            )
        if isinstance(dim, bool) or not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
            raise StagecutError(f"{name} has shape {shape}, and so no dimension {dim!r}.")
        shares = even_ranges(shape[dim], axis.size) if ranges is None else _as_ranges(name, axis, ranges)
        new = Sharding(axis, dim % len(shape), shares)
        if (new, shape[dim]) not in self._shardings:
            _require_cover(name, new, shape[dim])
        new = self._shardings.setdefault((new, shape[dim]), new)
        if axis.size > 1 and new not in layout.shardings:
            self._set(name, replace(layout, shardings=(*layout.shardings, new)))
            self.graph_shapes[name] = self[name].slice_shape({})

    def sum_gradient(self, parameter: str, axis: Axis) -> None:
        name = self.first_name(parameter)
        if axis.size > 1 and axis.name not in (CONTEXT, EXPERT) and axis not in self[name].summed:
            self._set(name, replace(self[name], summed=(*self[name].summed, axis)))

    def divide_experts(self, layer: ExpertLayer) -> None:
        for name, layout in expert_layouts(layer, self, self._skeleton.aliases).items():
            self._set(name, layout)

    def _set(self, name: str, layout: ParameterLayout) -> None:
        axes = [*(each.axis for each in layout.shardings), *layout.summed]
        if twice := [axis for axis in axes if axes.count(axis) > 1]:
            raise StagecutError(
                f"{name} has another layout on {twice[0]} already. All who read a weight must agree on it."
            )
        if len({each.dim for each in layout.shardings}) < len(layout.shardings):
            raise StagecutError(f"two axes divide the same dimension of {name}. Give each its own.")
        self._records[name] = layout

    def is_outdated(self, node: fx.Node) -> bool:
        """Whether the node reads a sharded weight as if it were whole."""
        call, shapes = info(node).call, self.graph_shapes
        if not shapes or (call and shapes.keys().isdisjoint(call.parameters)):
            return False
        return any(name in shapes and shape != shapes[name] for name, shape in self._reads(node))

    def _reads(self, node: fx.Node) -> Iterable[_Read]:
        call = info(node).call
        if is_weight(node):
            return [(str(node.target), specs(node)[0].shape)]
        # A pass's function, and the code that runs an MoE layer's experts, take the weights as they come.
        if call is None or info(node).is_replaced or (call.path in self._experts and not call.as_graph):
            return ()
        if call.opaque or not call.as_graph:
            return ((name, None) for name in call.parameters)
        if call.body not in self._bodies:
            self._bodies[call.body] = {read for inner in call.body.nodes for read in self._reads(inner)}
        return (
            (move_path(name, call.body_path, call.path), shape) for name, shape in self._bodies[call.body]
        )


def _as_ranges(name: str, axis: Axis, given: Sequence[Iterable[range]]) -> tuple[Ranges, ...]:
    shares = [[own] if isinstance(own, range) else list(own) for own in given]
    is_plain = all(isinstance(each, range) and each.step == 1 for own in shares for each in own)
    if len(shares) != axis.size or not is_plain:
        raise StagecutError(
            f"ranges={given!r} is not valid for {name}. Give a tuple of ranges, with step 1, for each of the "
            f"{axis.size} indices of {axis}."
        )
    return tuple(map(joined, shares))


def _require_cover(name: str, sharding: Sharding, length: int) -> None:
    held = [each for indices, rows in sharding.by_holders.items() if indices for each in rows]
    if joined(sorted(held, key=lambda each: each.start)) != joined([range(length)]):
        raise StagecutError(
            f"the ranges of {name} must hold each of the {length} rows of dimension {sharding.dim}, and no "
            "other. A row that no rank holds would be lost."
        )
    if any(len(set(indices)) < len(indices) for indices in sharding.by_holders):
        raise StagecutError(
            f"one index of {sharding.axis} has a row of {name} twice. Repeat it in the graph."
        )
