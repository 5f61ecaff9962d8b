"""Divides the hidden units of routed experts.

Each way to divide their weights is tried on a narrow copy. The right one makes the ranks' results add up.
"""

import contextlib
import functools
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler import IR, info, specs
from stagecut.passes.division.narrow_experts import NARROW, Form, NarrowExperts, forms, probing
from stagecut.passes.division.states import PARTIAL, SHARED, Split, State
from stagecut.passes.division.steps import Editor, Step, is_tensor, shape
from stagecut.passes.division.taking import take
from stagecut.passes.tensor_parallel.products import parts_of

#: The copy also runs with weights so many times as large, so that a clamp on its result shows.
_LARGE = 1e3


def expert_weights(ir: IR, node: fx.Node, ranks: int) -> dict[str, State] | None:
    """The state of each of the layer's weights, or None if they cannot be divided."""
    path, call = str(node.target), info(node).call
    weights = dict(ir.modules[path].named_parameters(path))
    if call is None or weights.keys() != set(call.parameters):
        return None
    if not is_tensor(node) or specs(node)[0].dynamic:
        return None
    with probing():
        for form in forms(ir, node):
            if form.units >= ranks and _is_right(ir, node, form):
                return {name: form.state(name, parts_of(0, form.units, ranks)) for name in weights}
    return None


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


def _is_right(ir: IR, node: fx.Node, form: Form) -> bool:
    # The model's code raises whatever it likes for weights of the wrong shapes.
    with contextlib.suppress(Exception):
        narrow = NarrowExperts(ir, node, form, thin=False)
        if not (_adds_up(narrow, node) and _adds_up(narrow, node, scale=_LARGE)):
            return False
        # Each expert gets a gradient of its own, which is large unless the copy is thin.
        with contextlib.suppress(Exception):
            return _adds_up(NarrowExperts(ir, node, form, thin=True), node, trains_weights=True)
        return _adds_up(narrow, node, trains_weights=True)
    return False


def _adds_up(narrow: NarrowExperts, node: fx.Node, scale: float = 1, trains_weights: bool = False) -> bool:
    """Whether two ranks' results do, and their gradients: a backward of the user's own may not."""
    layer, halves = narrow.layer, Split.even(0, NARROW, 2)
    choices = min(shape(each)[-1] for each in node.all_input_nodes if shape(each))
    rows = layer.count if layer.kind == "grouped" else max(2, -(-layer.count // choices))
    inputs = narrow.inputs(rows, layer.count)
    trained = [each for each in inputs.values() if each.is_floating_point()]
    trained += dict.fromkeys(narrow.weights.values() if trains_weights else ())
    for each in trained:
        each.requires_grad_()

    def run(rank: int | None) -> list[torch.Tensor]:
        values = {}
        for name, value in narrow.weights.items():
            if rank is not None:
                state = narrow.form.state(name, halves)
                value = take(value, state.dim, state.parts[rank]) if isinstance(state, Split) else value / 2
            values[name] = scale * value
        result = narrow.call(narrow.module(values), inputs)
        if scale == _LARGE:  # Saturated activations leave gradients that are mostly rounding.
            return [result]
        gradient = torch.linspace(1, 2, result.numel(), dtype=result.dtype).view(result.shape)
        return [result, *torch.autograd.grad(result, trained, gradient, materialize_grads=True)]

    runs = [run(rank) for rank in (None, 0, 1)]
    errors = ((first + second - whole, whole) for whole, first, second in zip(*runs, strict=True))
    return bool(runs[0][0].any()) and all(error.norm() <= 1e-4 * whole.norm() for error, whole in errors)
