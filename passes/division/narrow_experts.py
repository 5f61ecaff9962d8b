"""Narrow copies of a layer's routed experts, which run their own code and have no graph to analyse."""

import contextlib
import copy
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from stagecut.compiler import IR, specs
from stagecut.passes.division.indices import scaled, shifted
from stagecut.passes.division.states import SHARED, Split, State
from stagecut.passes.division.steps import shape

#: A copy's hidden units. Grouped kernels need widths that are multiples of 16 bytes.
NARROW = 16


class Form(NamedTuple):
    """Where the hidden units are in each weight. One without any is a bias of the result."""

    dims: Mapping[str, int | None]
    #: The widths of the weights in hidden units: 2 for one that holds both the gate and the values.
    factors: Mapping[str, int]
    units: int
    interleaved: bool

    def state(self, name: str, units: Split) -> State:
        dim, factor = self.dims[name], self.factors[name]
        if dim is None:
            return SHARED
        if self.interleaved:
            return Split.of(dim, factor * units.size, (scaled(part, factor) for part in units.parts))
        copies = [[shifted(part, at * units.size) for at in range(factor)] for part in units.parts]
        return Split.of(dim, factor * units.size, (itertools.chain(*own) for own in copies))


class NarrowExperts:
    """A copy of the experts that a node calls, with few hidden units. A `thin` one takes narrow tokens too.

    All its experts are one and the same, so it is small however many there are.
    """

    def __init__(self, ir: IR, node: fx.Node, form: Form, thin: bool) -> None:
        self._node, self.form, self.layer = node, form, ir.experts[str(node.target)]
        self._module = ir.modules[self.layer.path]
        self._narrowed = {shape(node)[-1]: NARROW} if thin else {}
        self.weights: dict[str, Tensor] = {}
        drawn, members = {}, self.layer.members
        for name, weight in self._module.named_parameters(self.layer.path):
            sizes = [
                form.factors[name] * NARROW if at == form.dims[name] else self._narrowed.get(n, n)
                for at, n in enumerate(weight.shape)
            ]
            sizes = sizes if members else [1, *sizes[1:]]
            key = name.rpartition(".")[0].rpartition(".")[2] * bool(members), name.rpartition(".")[2], *sizes
            if key not in drawn:
                drawn[key] = torch.randn(sizes, dtype=torch.float32) / math.sqrt(max(sizes))
            self.weights[name] = drawn[key]

    def module(self, weights: Mapping[str, Tensor]) -> nn.Module:
        memo: dict[int, Any] = {}
        for name, weight in self._module.named_parameters(self.layer.path):
            value = weights[name].contiguous()
            memo[id(weight)] = (
                value if self.layer.members else value.expand(self.layer.count, *value.shape[1:])
            )
        module = copy.deepcopy(self._module, memo).train()
        for own in map(vars, module.modules()):
            own |= {name: self._narrowed.get(each, each) for name, each in own.items() if type(each) is int}
        return module

    def inputs(self, rows: int, experts: int) -> dict[fx.Node, Tensor]:
        """For so many tokens, which choose among so many experts in turn."""
        made = {}
        for source in self._node.all_input_nodes:
            *leading, width = shape(source)
            sizes, dtype = (*[1] * (len(leading) - 1), rows, width), specs(source)[0].dtype
            if dtype.is_floating_point:
                sizes = (*sizes[:-1], self._narrowed.get(width, width))
                made[source] = torch.rand(sizes, dtype=torch.float32) + 0.5
            else:
                made[source] = (torch.arange(math.prod(sizes), dtype=dtype) % experts).view(sizes)
        return made

    def call(self, module: nn.Module, inputs: Mapping[fx.Node, Tensor]) -> Any:
        given: Any = fx.map_arg((self._node.args, self._node.kwargs), lambda each: inputs[each].clone())
        return module.forward(*given[0], **given[1])


@contextlib.contextmanager
def probing() -> Iterator[None]:
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def forms(ir: IR, node: fx.Node) -> Iterator[Form]:
    """Those that the shapes of the experts' weights allow."""
    layer, width = ir.experts[str(node.target)], shape(node)[-1]
    weights, members = dict(ir.modules[layer.path].named_parameters(layer.path)), layer.members

    def role(name: str) -> str:
        return next((name.removeprefix(each) for each in members if name.startswith(f"{each}.")), name)

    first = 0 if members else 1
    options: dict[str, list[int | None]] = {}
    for name, weight in weights.items():
        dims = range(first, weight.ndim)
        others = {dim: [weight.shape[at] for at in dims if at != dim] for dim in dims}
        options[role(name)] = [dim for dim in dims if others[dim] in ([], [width])]
        options[role(name)] += [None] * (weight.shape[first:] == (width,))
    for choice in itertools.islice(itertools.product(*options.values()), 64):
        dims_of = {name: dict(zip(options, choice, strict=True))[role(name)] for name in weights}
        sizes = {name: weights[name].shape[dim] for name, dim in dims_of.items() if dim is not None}
        units = min(sizes.values(), default=0)
        if units and all(size in (units, 2 * units) for size in sizes.values()):
            factors = {name: sizes.get(name, units) // units for name in weights}
            yield from (Form(dims_of, factors, units, interleaved) for interleaved in (False, True))
