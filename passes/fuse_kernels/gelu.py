"""The tanh approximation of GELU."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from stagecut.passes.fuse_kernels.swap import Apply, Swap


def _fit(module: nn.Module) -> Apply | None:
    return _fuse_gelu if _is_unconfigured(module) and _is_tanh_gelu(module) else None


GELU = Swap("fused tanh GELU", "tanh", frozenset({"add", "mul", "pow", "tanh"}), _fit)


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
    except Exception:  # It may expect other shapes or dtypes.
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
