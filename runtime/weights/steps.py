"""The pieces of a model's own code that give its tensors their first values."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from stagecut.runtime.weights.meta_model import MetaModel, TensorSite, inside_out

# A constructor builds all that its module contains: allow one block, or this many elements.
_SMALL_MODULE = 1 << 24
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class InitStep:
    """Code that writes tensors in one of a `MetaModel`'s modules, or below it."""

    #: Unique, and seeds the step's random numbers.
    label: str
    module: nn.Module
    run: Callable[[], object]


def method_step(path: str, module: nn.Module, names: Sequence[str]) -> Iterator[InitStep]:
    """The first of these methods that the module's class has and that needs no arguments."""
    for name in names:
        if hasattr(type(module), name) and accepts(getattr(module, name)):
            yield InitStep(f"{path}.{name}()".lstrip("."), module, getattr(module, name))
            return


def reset_steps(root: nn.Module) -> Iterator[InitStep]:
    """What torch's own layers call from their constructors."""
    for path, module in inside_out(root):
        yield from method_step(path, module, ("reset_parameters", "_reset_parameters"))


def accepts(function: Any, *args: object) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except (TypeError, ValueError):
        return False
    return True


def constructor_steps(meta_model: MetaModel, sites: Sequence[TensorSite]) -> list[InitStep]:
    """For each site, runs the nearest constructor above it whose arguments can all be found again."""

    def size(module: nn.Module) -> int:
        return sum(tensor.numel() for tensor in [*module.parameters(), *module.buffers()])

    lists = [each for each in meta_model.root.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    limit = max([_SMALL_MODULE, *(size(block) for blocks in lists for block in blocks.children())])
    taken: dict[str, dict[str, TensorSite]] = {}
    arguments: dict[str, dict[str, Any] | None] = {}
    for site in sites:
        parts = site.name.split(".")
        for depth in reversed(range(len(parts))):
            path = ".".join(parts[:depth])
            if path not in arguments:
                module = meta_model.root.get_submodule(path)
                is_leaf = next(module.children(), None) is None
                arguments[path] = _arguments(module) if is_leaf or size(module) <= limit else None
            if arguments[path] is not None:
                taken.setdefault(path, {})[".".join(parts[depth:])] = site
                break
    steps = []
    for path, wanted in taken.items():
        module = meta_model.root.get_submodule(path)
        rebuild = partial(_rebuild, module, arguments[path] or {}, wanted)
        steps.append(InitStep(f"{path}.__init__()".lstrip("."), module, rebuild))
    return steps


def _arguments(module: nn.Module) -> dict[str, Any] | None:
    """Each argument must be kept under its own name: a default may not be what the user passed."""
    if type(module).__module__.startswith("torch.nn."):
        return None
    found = {}
    for name, parameter in inspect.signature(type(module)).parameters.items():
        if name in ("device", "dtype") and parameter.default is None:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        if name not in vars(module) or parameter.kind in (
            parameter.VAR_POSITIONAL,
            parameter.POSITIONAL_ONLY,
        ):
            return None
        found[name] = vars(module)[name]
    return found


def _rebuild(module: nn.Module, arguments: dict[str, Any], wanted: dict[str, TensorSite]) -> None:
    rebuilt = type(module)(**copy.deepcopy(arguments))
    for name, kept in arguments.items():
        if isinstance(kept, _PLAIN) and vars(rebuilt).get(name) != kept:
            raise ValueError(f"its attribute {name} is not the argument of that name")
    tensors = dict(rebuilt.named_parameters(remove_duplicate=False))
    values = {**tensors, **dict(rebuilt.named_buffers(remove_duplicate=False))}
    for name, site in wanted.items():
        target = site.get()
        if target is not None and name in values and values[name].shape == site.shape:
            target.copy_(values[name])
