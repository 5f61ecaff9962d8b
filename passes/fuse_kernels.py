import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

from stagecut.compiler import IR, Pass, operation_name

_ARITHMETIC = {"add", "mul", "pow", "tanh", "__rmul__", "__radd__", "__pow__"}
_GELU = "fused tanh GELU"


@dataclass(frozen=True)
class FuseKernels(Pass):
    """Swaps in torch's kernel where a module spells one out. The results differ by rounding alone."""

    def run(self, ir: IR) -> None:
        if ir.pinned:
            return
        calls = list(_calls(ir, ir.graph, set()))
        kinds = {ir.info(node).origin.module_class for node in calls if _has_tanh(ir, node)}
        inlined = {kind for node in calls for kind in _inlined_with_tanh(ir, node)} - kinds
        for path, module in ir.modules.items():
            if type(module) in kinds | inlined and _is_unconfigured(module) and _is_tanh_gelu(module):
                if type(module) in kinds:
                    ir.override(path, _GELU, _fuse_gelu, optional=True)
                else:
                    ir.note(
                        f"FuseKernels must come earlier to swap {type(module).__name__}: a pass opened it."
                    )


def _calls(ir: IR, graph: fx.Graph, seen: set[fx.Graph]) -> Iterator[fx.Node]:
    """One of each set of alike module calls, at any depth."""
    for node in graph.find_nodes(op="call_module"):
        call = ir.info(node).call
        if call and call.body not in seen:
            seen.add(call.body)
            yield node
            yield from _calls(ir, call.body, seen)


def _has_tanh(ir: IR, node: fx.Node) -> bool:
    """Whether the call is arithmetic around a tanh, and does nothing else."""
    details = ir.info(node)
    call = details.call
    if call is None or call.opaque or call.flat or details.effects.state or details.effects.writes:
        return False
    names = {getattr(each.target, "__name__", each.target) for each in list(call.body.nodes)[1:-1]}
    return "tanh" in names and names <= _ARITHMETIC


def _inlined_with_tanh(ir: IR, node: fx.Node) -> Iterator[type]:
    call = ir.info(node).call
    for each in call.body.nodes if call and call.as_graph else ():
        if operation_name(each.target) == "tanh":
            yield ir.info(each).origin.module_class


def _is_unconfigured(module: nn.Module) -> bool:
    """A setting could change after the swap. Libraries leave private marks, which forward does not name."""
    if [*module.children(), *module.parameters(), *module.buffers()]:
        return False
    own = vars(module).keys() - vars(nn.Module()).keys()
    named = getattr(getattr(module.forward, "__code__", None), "co_names", ())
    is_bare = all(name.startswith("_") for name in own) and vars(module).keys().isdisjoint(named)
    on_class = (getattr(type(module), name) for name in named if hasattr(type(module), name))
    return is_bare and all(map(_is_fixed, (type(module).forward, *on_class)))


def _is_fixed(value: Any, depth: int = 4) -> bool:
    """Whether it is code that leads only to modules, other such code, and constants in capitals."""
    if not inspect.isfunction(value):
        return inspect.ismodule(value) or inspect.isbuiltin(value)
    found = inspect.getclosurevars(value)
    reached = [
        each for name, each in {**found.globals, **found.nonlocals}.items() if not _is_constant(name, each)
    ]
    return depth > 0 and all(_is_fixed(each, depth - 1) for each in reached)


def _is_constant(name: str, value: Any) -> bool:
    return name.isupper() and isinstance(value, int | float)


def _is_tanh_gelu(module: nn.Module) -> bool:
    probe = torch.linspace(-8, 8, 257, dtype=torch.float64, device="cpu")
    try:
        actual = module.forward(probe.clone())
    except TypeError:
        return False
    return torch.allclose(actual, functional.gelu(probe, approximate="tanh"), rtol=0, atol=1e-9)


def _fuse_gelu(module: nn.Module, forward: Callable[..., Any], environment: Any) -> Callable[..., Any]:
    return functools.partial(_gelu, module, type(module).forward, forward)


def _gelu(
    module: nn.Module, checked: Any, spelled_out: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Spelled out, it takes eight passes over a block's widest activation, and keeps four."""
    if len(args) != 1 or kwargs or type(module).forward is not checked:
        return spelled_out(*args, **kwargs)
    return functional.gelu(args[0], approximate="tanh")
