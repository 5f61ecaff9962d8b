"""Runs torch's one kernel for an activation that a model spells out in many operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from stagecut.compiler.nodes import info
from stagecut.compiler.overrides import ForwardOverride

_ARITHMETIC = {"add", "mul", "pow", "tanh", "__rmul__", "__radd__", "__pow__"}


def fuse_activations(model: nn.Module, graph: fx.Graph) -> None:
    """The tanh form of GELU takes eight passes over a block's widest activation, and keeps four."""
    kinds = _arithmetic_classes(graph, set())
    settings = vars(nn.Module()).keys()
    for module in model.modules():
        unconfigured = all(name in settings or name.startswith("_") for name in vars(module))
        if type(module) in kinds and unconfigured and _is_tanh_gelu(module):
            ForwardOverride(module, _gelu)


def _arithmetic_classes(graph: fx.Graph, seen: set[fx.Graph]) -> set[type]:
    """Classes whose forward is element-wise arithmetic with a tanh, on one tensor."""
    kinds: set[type] = set()
    for node in graph.find_nodes(op="call_module"):
        call = info(node).call
        if call and call.body not in seen:
            seen.add(call.body)
            inner = list(call.body.nodes)[1:-1]
            names = {getattr(each.target, "__name__", each.target) for each in inner}
            if "tanh" in names and names <= _ARITHMETIC and not call.opaque and not call.flat:
                kinds.add(info(node).origin.module_class)
            kinds |= _arithmetic_classes(call.body, seen)
    return kinds


def _is_tanh_gelu(module: nn.Module) -> bool:
    probe = torch.linspace(-8, 8, 257, dtype=torch.float64, device="cpu")
    try:
        actual = module.forward(probe.clone())
    except TypeError:
        return False
    return torch.allclose(actual, _gelu(module.forward, probe), rtol=0, atol=1e-9)


def _gelu(spelled_out: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs:
        return spelled_out(*args, **kwargs)
    return nn.functional.gelu(args[0], approximate="tanh")
