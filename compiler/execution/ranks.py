"""Gives a node what depends on the rank that runs it: groups, `PerRank` constants and random streams."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import fx

from stagecut.compiler.collectives.experts import Experts, dispatch, end_of_expert_calls
from stagecut.compiler.collectives.functions import at_indices
from stagecut.compiler.collectives.moves import Collective, collective_of, is_collective
from stagecut.compiler.execution.collectives import run_collective
from stagecut.compiler.graph.nodes import info, is_graph_call
from stagecut.compiler.model.axes import Axis
from stagecut.compiler.rng import forked_torch_rng

Function = Callable[..., Any]


class Ranks:
    """For timing and analysis: index 0 of every axis, where a collective gives only the right shape."""

    #: None where one process holds all the experts.
    experts: Experts | None = None

    def __init__(self) -> None:
        self._indices: Mapping[str, int] = defaultdict(int)

    def bind(self, node: fx.Node, function: Function, arguments: Any, nested: bool) -> tuple[Function, Any]:
        """What to call for the node, and its args and kwargs, in place of those given.

        A `nested` node is in the body of a call.
        """
        if is_collective(node):
            return self._collective(node, nested), ((node.all_input_nodes[0],), {})
        if self.experts and node.target in (dispatch, end_of_expert_calls):
            function = self.experts.operation(function, info(node).origin.path)
        return self._drawing(node, function), at_indices(arguments, self._indices)

    def _collective(self, node: fx.Node, nested: bool) -> Function:
        return functools.partial(_among_equals, collective_of(node, {}))

    def _drawing(self, node: fx.Node, function: Function) -> Function:
        return function


class Mesh(Protocol):
    device: torch.device

    def index(self, axis: str) -> int: ...

    def group(self, axis: str) -> dist.ProcessGroup | None: ...


class OwnRank(Ranks):
    """One rank of a job."""

    def __init__(self, axes: Iterable[Axis], mesh: Mesh, experts: Experts) -> None:
        self._indices = {axis.name: mesh.index(axis.name) for axis in axes}
        self._mesh, self.experts = mesh, experts

    def _collective(self, node: fx.Node, nested: bool) -> Function:
        collective = collective_of(node, self._indices)
        name = collective.axis.name
        if (group := self._mesh.group(name)) is None:
            return super()._collective(node, nested)
        # ZeRO takes a call's gradients for complete when its backward ends, so none may be put off past that.
        overlaps = nested and all(user.op != "output" for user in node.users)
        return functools.partial(run_collective, collective, group, self._indices[name], overlaps)

    def _drawing(self, node: fx.Node, function: Function) -> Function:
        return own_stream(node, function, self._indices, self._mesh.device)


def _among_equals(collective: Collective, x: torch.Tensor) -> torch.Tensor:
    _, split, concat = collective.moves(x.shape, 0)[0]
    part = x.narrow(split.dim, 0, split.sizes[0]) if split else x
    if concat:
        return (
            torch.cat([part] * collective.axis.size, concat.dim)
            .narrow(concat.dim, 0, sum(concat.sizes))
            .contiguous()
        )
    return part.clone(memory_format=torch.contiguous_format) if any(collective.forward) else part


def own_stream(
    node: fx.Node, function: Function, indices: Mapping[str, int], device: torch.device
) -> Function:
    """A random node that differs between ranks draws from a stream for these indices."""
    details = info(node)
    if not ((details.effects.random or details.divided) and details.varies) or is_graph_call(node):
        return function
    return functools.partial(_drawing_apart, [indices[name] for name in details.varies], device, function)


def _drawing_apart(
    indices: list[int], device: torch.device, function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """The stream that the ranks share moves on by one number, however much each of them draws."""
    seed = hash((int(torch.randint(2**62, (), device="cpu")), *indices))
    with forked_torch_rng(device, seed):
        return function(*args, **kwargs)
