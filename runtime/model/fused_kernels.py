"""Chooses faster kernels for what a model computes. Their results differ by rounding alone."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from stagecut.compiler.graph.nodes import info
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.overrides import ForwardOverride
from stagecut.runtime.backward.weight_gradients import WeightGradients

_ARITHMETIC = {"add", "mul", "pow", "tanh", "__rmul__", "__radd__", "__pow__"}


def speed_up(model: nn.Module, ir: IR) -> WeightGradients:
    """Gives the modules of `model` their faster forwards."""
    _fuse_activations(model, ir.lowered.graph)
    return WeightGradients(model, ir.setting.objective.conventions.transposed_linears())


def _fuse_activations(model: nn.Module, graph: fx.Graph) -> None:
    activations = set()
    for node in _distinct_calls(graph, set()):
        details = info(node)
        assert details.call is not None
        names = {
            getattr(each.target, "__name__", each.target) for each in list(details.call.body.nodes)[1:-1]
        }
        if "tanh" in names and names <= _ARITHMETIC and not details.call.opaque and not details.call.flat:
            activations.add(details.origin.module_class)
    for module in model.modules():
        if type(module) in activations and _is_unconfigured(module) and _is_tanh_gelu(module):
            ForwardOverride(module, _gelu, optional=True)


def _distinct_calls(graph: fx.Graph, seen: set[fx.Graph]) -> Iterator[fx.Node]:
    for node in graph.find_nodes(op="call_module"):
        call = info(node).call
        if call and call.body not in seen:
            seen.add(call.body)
            yield node
            yield from _distinct_calls(call.body, seen)


def _is_unconfigured(module: nn.Module) -> bool:
    settings = vars(nn.Module()).keys()
    return all(name in settings or name.startswith("_") for name in vars(module))


def _is_tanh_gelu(module: nn.Module) -> bool:
    probe = torch.linspace(-8, 8, 257, dtype=torch.float64, device="cpu")
    try:
        actual = module.forward(probe.clone())
    except TypeError:
        return False
    return torch.allclose(actual, _gelu(module.forward, probe), rtol=0, atol=1e-9)


def _gelu(spelled_out: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Spelled out, it takes eight passes over a block's widest activation, and keeps four."""
    if len(args) != 1 or kwargs:
        return spelled_out(*args, **kwargs)
    return functional.gelu(args[0], approximate="tanh")
