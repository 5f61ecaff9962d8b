"""Divides the hidden units of routed experts, which run their own code and have no graph to analyse.

So each way to divide their weights is tried on a narrow copy. The right one makes the ranks' results add up.
"""

import contextlib
import copy
import functools
import itertools
import math
import operator
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from stagecut.compiler import IR, info, specs
from stagecut.passes.division.indices import scaled, shifted
from stagecut.passes.division.states import PARTIAL, SHARED, Split, State
from stagecut.passes.division.steps import Editor, Step, is_tensor, shape
from stagecut.passes.division.taking import take
from stagecut.passes.tensor_parallel.products import parts_of

#: The copy's hidden units. Grouped kernels need widths that are multiples of 16 bytes.
_NARROW = 16
#: The copy also runs with weights so many times as large, so that a clamp on its result shows.
_LARGE = 1e3
#: A copy that is given more tokens than this is narrow in its inputs too.
_TOKENS = 256


class _Form(NamedTuple):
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


def expert_weights(ir: IR, node: fx.Node, ranks: int) -> dict[str, State] | None:
    """The state of each of the layer's weights, or None if they cannot be divided."""
    layer, call = ir.experts[str(node.target)], info(node).call
    module = ir.modules[layer.path]
    weights = dict(module.named_parameters(layer.path))
    if (
        call is None
        or weights.keys() != set(call.parameters)
        or not is_tensor(node)
        or specs(node)[0].dynamic
    ):
        return None
    with _probing():
        for form in _forms(weights, layer.members, shape(node)[-1]):
            if form.units >= ranks and _adds_up(module, weights, form, node, layer):
                return {name: form.state(name, parts_of(0, form.units, ranks)) for name in weights}
    return None


def mixes_tokens(ir: IR, node: fx.Node) -> bool:
    """False only if a narrow copy shows that each token's result is its own, with no capacity limit."""
    layer = ir.experts[str(node.target)]
    module, rows, width = ir.modules[layer.path], math.prod(shape(node)[:-1]), shape(node)[-1]
    weights = dict(module.named_parameters(layer.path))
    narrowed = {width: _NARROW} if rows > _TOKENS else {}
    with _probing():
        # As many tokens as the real call has all choose the same experts, so that those fill up.
        inputs = {
            each: _made_up(each, rows, min(layer.count, shape(each)[-1]), narrowed)
            for each in node.all_input_nodes
        }
        last = {each: value[..., rows // 2 :, :] for each, value in inputs.items()}
        for form in _forms(weights, layer.members, width):
            with contextlib.suppress(Exception):  # The wrong shapes, as in `_adds_up`.
                narrow = _copy_with(module, _narrow_weights(weights, form, layer, narrowed), layer)
                for own in map(vars, narrow.modules()):
                    own |= {name: narrowed.get(each, each) for name, each in own.items() if type(each) is int}
                whole = _call(narrow, node, inputs)
                if not torch.allclose(whole, _call(narrow, node, inputs)):
                    whole = _call(narrow.eval(), node, inputs)  # It has dropout.
                whole = whole[..., rows // 2 :, :]
                return bool((_call(narrow, node, last) - whole).abs().max() > 1e-4 * whole.abs().max())
    return True


@contextlib.contextmanager
def _probing() -> Iterator[None]:
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def expert_step(ir: IR, node: fx.Node, weights: Mapping[str, State]) -> Step:
    path = str(node.target)
    biases = [name.removeprefix(f"{path}.") for name, state in weights.items() if state is SHARED]
    share = next(state.sizes[0] / state.size for state in weights.values() if isinstance(state, Split))

    def edit(editor: Editor) -> None:
        cost = info(node).cost * share
        ir.set_cost(node, **vars(replace(cost, saved_bytes=info(node).cost.saved_bytes)))
        if biases:
            run = functools.partial(_with_part_of_biases, biases, editor.axis.size, tuple(node.kwargs))
            ir.replace_node(node, path, run, *node.args, *node.kwargs.values())

    return Step(PARTIAL, dict.fromkeys(node.all_input_nodes, SHARED), edit, weights)


def _with_part_of_biases(
    names: list[str], ranks: int, keywords: tuple[str, ...], module: nn.Module, *args: Any
) -> Any:
    """Every rank adds the bias, and their results are summed."""
    positional = len(args) - len(keywords)
    parts = {name: operator.attrgetter(name)(module) / ranks for name in names}
    return torch.func.functional_call(
        module, parts, args[:positional], dict(zip(keywords, args[positional:], strict=True))
    )


def _forms(weights: Mapping[str, torch.Tensor], members: tuple[str, ...], width: int) -> Iterator[_Form]:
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
            yield from (_Form(dims_of, factors, units, interleaved) for interleaved in (False, True))


def _narrow_weights(
    weights: Mapping[str, torch.Tensor], form: _Form, layer: Any, narrowed: Mapping[int, int]
) -> dict[str, torch.Tensor]:
    """All experts of the copy are one and the same, so it is small however many there are."""
    narrow, drawn = {}, {}
    for name, weight in weights.items():
        sizes = [
            form.factors[name] * _NARROW if at == form.dims[name] else narrowed.get(n, n)
            for at, n in enumerate(weight.shape)
        ]
        sizes = sizes if layer.members else [1, *sizes[1:]]
        key = (
            name.rpartition(".")[0].rpartition(".")[2] * bool(layer.members),
            name.rpartition(".")[2],
            *sizes,
        )
        if key not in drawn:
            drawn[key] = torch.randn(sizes, dtype=torch.float32) / math.sqrt(max(sizes))
        narrow[name] = drawn[key]
    return narrow


def _copy_with(module: nn.Module, values: Mapping[str, torch.Tensor], layer: Any) -> nn.Module:
    memo: dict[int, Any] = {}
    for name, weight in module.named_parameters(layer.path):
        value = values[name].contiguous()
        value = value if layer.members else value.expand(layer.count, *value.shape[1:])
        memo[id(weight)] = nn.Parameter(value, requires_grad=False)
    return copy.deepcopy(module, memo).train()


def _call(module: nn.Module, node: fx.Node, inputs: Mapping[fx.Node, torch.Tensor]) -> Any:
    given: Any = fx.map_arg((node.args, node.kwargs), lambda each: inputs[each].clone())
    return module.forward(*given[0], **given[1])


def _adds_up(
    module: nn.Module, weights: Mapping[str, torch.Tensor], form: _Form, node: fx.Node, layer: Any
) -> bool:
    narrow = _narrow_weights(weights, form, layer, {})
    halves = Split.even(0, _NARROW, 2)
    choices = min(shape(each)[-1] for each in node.all_input_nodes if shape(each))
    rows = layer.count if layer.kind == "grouped" else max(2, -(-layer.count // choices))
    inputs = {each: _made_up(each, rows, layer.count, {}) for each in node.all_input_nodes}
    trained = [each.requires_grad_() for each in inputs.values() if each.is_floating_point()]

    def run(rank: int | None, scale: float) -> list[torch.Tensor]:
        """The result, and the gradients of the inputs: a backward of the user's own may not add up."""
        values = {}
        for name, value in narrow.items():
            if rank is not None:
                state = form.state(name, halves)
                value = take(value, state.dim, state.parts[rank]) if isinstance(state, Split) else value / 2
            values[name] = scale * value
        result = _call(_copy_with(module, values, layer), node, inputs)
        if scale == _LARGE:  # Saturated activations leave gradients that are mostly rounding.
            return [result]
        gradient = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
        return [result, *torch.autograd.grad(result, trained, gradient, materialize_grads=True)]

    def adds_up(scale: float) -> bool:
        runs = [run(rank, scale) for rank in (None, 0, 1)]
        errors = ((first + second - whole, whole) for whole, first, second in zip(*runs, strict=True))
        return bool(runs[0][0].any()) and all(error.norm() <= 1e-4 * whole.norm() for error, whole in errors)

    try:
        return adds_up(1) and adds_up(_LARGE)
    except Exception:  # The model's code raises whatever it likes for weights of the wrong shapes.
        return False


def _made_up(source: fx.Node, rows: int, experts: int, narrowed: Mapping[int, int]) -> torch.Tensor:
    """An argument for a few tokens, which between them choose every expert."""
    spec = specs(source)[0]
    sizes = (*[1] * (len(spec.shape) - 2), rows, narrowed.get(spec.shape[-1], spec.shape[-1]))
    if spec.dtype.is_floating_point:
        return torch.rand(sizes, dtype=torch.float32) + 0.5
    return (torch.arange(math.prod(sizes), dtype=spec.dtype) % experts).view(sizes)
