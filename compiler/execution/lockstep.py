"""Runs all the ranks of each axis in one process, on whole weights.

A node whose value varies runs once for each index, and the others run once. Autograd then sums the gradients
that the collectives would: the verifier has shown that they sum the same ones.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from stagecut.compiler.collectives.functions import PerRank, at_indices
from stagecut.compiler.collectives.moves import collective_of, common_move, is_collective
from stagecut.compiler.execution.ranks import Function, Ranks, own_stream
from stagecut.compiler.graph.dataflow import is_weight
from stagecut.compiler.graph.nodes import info, is_graph_call
from stagecut.compiler.model.axes import Axis
from stagecut.compiler.model.layouts import ParameterLayout
from stagecut.compiler.private.modules import parameters_of

Indices = Mapping[str, int]


@dataclass
class Lockstep:
    """A value for each combination of indices on these axes."""

    axes: tuple[str, ...]
    values: dict[tuple[int, ...], Any]

    def at(self, indices: Indices) -> Any:
        return self.values[tuple(indices[name] for name in self.axes)]

    def map(self, function: Function) -> "Lockstep":
        return Lockstep(self.axes, {place: function(value) for place, value in self.values.items()})

    # What is done to a tensor that crosses between two pieces.

    def clone(self) -> "Lockstep":
        return self.map(Tensor.clone)

    def detach(self) -> "Lockstep":
        return self.map(Tensor.detach)

    def requires_grad_(self) -> "Lockstep":
        return self.map(Tensor.requires_grad_)

    @property
    def grad(self) -> "Lockstep":
        return self.map(operator.attrgetter("grad"))


def each_rank(value: Any) -> list[Any]:
    """The values of a `Lockstep`, index 0 first, or else the value alone."""
    return list(value.values.values()) if isinstance(value, Lockstep) else [value]


class AllRanks(Ranks):
    def __init__(
        self,
        axes: Sequence[Axis],
        layouts: Mapping[str, ParameterLayout],
        model: nn.Module,
        device: torch.device,
    ) -> None:
        super().__init__()
        self._sizes = {axis.name: axis.size for axis in axes}
        self._layouts, self._model, self._device = layouts, model, device

    def bind(self, node: fx.Node, function: Function, arguments: Any, nested: bool) -> tuple[Function, Any]:
        if is_collective(node):
            function, arguments = functools.partial(self._joining, node), ((node.all_input_nodes[0],), {})
        elif info(node).varies and not is_graph_call(node):
            function = functools.partial(self._for_each_rank, node, function)
        else:
            return function, at_indices(arguments, {})
        return torch.compiler.disable(function), arguments

    def _each(self, node: fx.Node, compute: Function) -> Any:
        axes = info(node).varies
        places = itertools.product(*(range(self._sizes[name]) for name in axes))
        values = {place: compute(dict(zip(axes, place, strict=True))) for place in places}
        return Lockstep(axes, values) if axes else values[()]

    def _for_each_rank(self, node: fx.Node, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if function is operator.getitem and type(args[0]) is tuple:
            return function(*args)
        if is_weight(node):
            return self._each(node, functools.partial(self._local, str(node.target), function(*args)))

        def run(indices: Indices) -> Any:
            own_args, own_kwargs = _picked((args, kwargs), indices)
            with self._holding_slices(node, indices):
                return own_stream(node, function, indices, self._device)(*own_args, **own_kwargs)

        return self._each(node, run)

    def _local(self, name: str, whole: Tensor, indices: Indices) -> Tensor:
        layout = self._layouts[name]
        return layout.local(whole, {each.axis.name: indices[each.axis.name] for each in layout.sliced})

    @contextlib.contextmanager
    def _holding_slices(self, node: fx.Node, indices: Indices) -> Iterator[None]:
        """For a function that is handed a module, and reads its weights there."""
        call = info(node).call
        with contextlib.ExitStack() as stack:
            for name in call.parameters if call else ():
                if self._layouts[name].sliced:
                    whole = self._model.get_parameter(name)
                    local = self._local(name, whole, indices)
                    for held in (parameters_of(module) for module in self._model.modules()):
                        for key in [key for key, each in held.items() if each is whole]:
                            stack.callback(held.__setitem__, key, whole)
                            held[key] = local  # type: ignore[assignment]
            yield

    def _joining(self, node: fx.Node, x: Any) -> Any:
        def result(indices: Indices) -> Tensor:
            collective = collective_of(node, indices)
            name, own = collective.axis.name, indices.get(collective.axis.name, 0)
            given = [_picked(x, {**indices, name: at}) for at in range(collective.axis.size)]
            sums, split, concat = common_move(node, indices, [part.shape for part in given])
            given = given if sums or concat else [given[own]]
            parts = [part.split(split.sizes, split.dim)[own] for part in given] if split else given
            if sums or concat:
                return (
                    torch.cat(parts, concat.dim)
                    if concat
                    else torch.stack(parts).sum(0, dtype=parts[0].dtype)
                )
            return parts[0].clone(memory_format=torch.contiguous_format) if split else parts[0]

        return self._each(node, result)


def _picked(value: Any, indices: Indices) -> Any:
    if isinstance(value, Lockstep):
        return value.at(indices)
    if isinstance(value, PerRank):
        return at_indices(value, indices)
    if type(value) is dict:
        return {key: _picked(item, indices) for key, item in value.items()}
    if type(value) is slice:
        return slice(*_picked((value.start, value.stop, value.step), indices))
    if type(value) in (tuple, list):
        return type(value)(_picked(item, indices) for item in value)
    return value
