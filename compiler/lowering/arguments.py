"""How lowering and rehearsals both see the arguments of a call, and which of them may vary between runs."""

import decimal
import functools
import math
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Callable, MappingView, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.primitives import add_hook, deep_copy, is_pending, set_item
from stagecut.compiler.python_state.holders import cell_value
from stagecut.compiler.structure import Branch, Given, Slot, flatten, slot_names

_REWRITTEN: dict[str, Callable[..., Any]] = {
    "__getitem__": operator.getitem,
    "__setitem__": set_item,
    "register_hook": add_hook,
}
#: No number among their arguments decides a shape.
_ARITHMETIC = {
    "add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "floordiv", "floor_divide", "true_divide", "mod",
    "remainder", "pow", "clamp", "clamp_min", "clamp_max", "clip", "where", "masked_fill", "fill",
    "lt", "le", "gt", "ge", "eq", "ne", "lerp", "roll", "tensor", "as_tensor", "new_tensor", "scalar_tensor",
    "full_like", "getitem", "set_item",
}  # fmt: skip
_FROM_MEMORY = ("frombuffer", "asarray")
_PLAIN_BOUNDS = (int, type(None), torch.Tensor, float)
_PLAIN_SEQUENCES = (list, tuple, range, str, bytes)
_SHAPED_BY_FLOATS = ("arange", "range", "interpolate", "upsample", "fractional")
_FIXED = (bool, type(None), torch.dtype, torch.device, torch.Size, type, nn.Module, type(...))
_WRAPPERS = (deque, types.MappingProxyType, MappingView)
_MAX_DEPTH = 6
#: A fake tensor answers the first by itself, and no graph depends on the second.
UNSCRIPTED = ("device", "__repr__")


def as_recorded(func: Any, args: Any, kwargs: Any) -> tuple[Any, str, Any, Any]:
    """A torch call as a function that the graph can hold, its name and its arguments."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = func.__self__.__name__
        return getattr, name, (args[0], name), {}
    if name == "__set__":
        if func.__self__.__name__ == "requires_grad":
            return torch.Tensor.requires_grad_, "requires_grad_", args, {}
        return setattr, "setattr", (args[0], func.__self__.__name__, args[1]), {}
    if name == "__deepcopy__":
        return deep_copy, "deep_copy", args[:1], {}
    if name in _REWRITTEN:
        func = _REWRITTEN[name]
        name = func.__name__
    if name not in _FROM_MEMORY:
        args = _as_it_is_now(tuple(args))
        kwargs = kwargs and {key: _as_it_is_now(each) for key, each in kwargs.items()}
    if name == "getitem" and any(map(is_mask, index := args[1] if type(args[1]) is tuple else args[1:])):
        args = args[0], tuple(each.copy() if is_mask(each) else each for each in index)
    if kwargs and not args and "input" in kwargs:
        kwargs = {"input": kwargs["input"], **kwargs}  # A call's first tensor is the one that it works on.
    return func, name, args, kwargs or {}


def _as_it_is_now(value: Any) -> Any:
    """A graph would hold a deque, or a slice's bound that is an object, and see its later values."""
    if type(value) is slice:
        ends = value.start, value.stop, value.step
        return slice(*(each if isinstance(each, _PLAIN_BOUNDS) else operator.index(each) for each in ends))
    if type(value) is tuple:
        return tuple(map(_as_it_is_now, value))
    return list(value) if isinstance(value, Sequence) and not isinstance(value, _PLAIN_SEQUENCES) else value


def show_conversion(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """In place of `Module._apply`, so that the script has what `module.to(...)` asks for."""
    convert(torch.empty(0))
    return module


def removable(hook: Callable[..., Any]) -> tuple[Callable[..., Any], RemovableHandle]:
    """A hook that the graph will register later, and a handle that switches it off."""
    hooks: OrderedDict[int, Any] = OrderedDict()
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook

    def run(gradient: torch.Tensor) -> Any:
        try:
            return hook(gradient) if hooks else None
        except RuntimeError as error:
            if not any(map(is_pending, captured_by(hook))):
                raise
            code = getattr(hook, "__code__", None)
            where = f" ({code.co_filename}:{code.co_firstlineno})" if code else ""
            raise StagecutError(
                f"A tensor's hook{where} reads a value that a later stage computes. If it means the value at "
                "the time that it is set, bind that: `lambda gradient, value=value: ...`."
            ) from error

    return run, handle


def may_vary(operation: str | None, value: Any) -> bool:
    """Whether a graph can take this argument as an input. Without `operation`, it is a module's."""
    if isinstance(value, _FIXED):
        return False
    if operation is None or operation == "add_hook":
        return True
    if isinstance(value, np.ndarray | torch.Generator):
        return not (operation == "getitem" and is_mask(value))
    name = operation.strip("_")
    if name in _ARITHMETIC or (operation.startswith(("__r", "__i")) and name[1:] in _ARITHMETIC):
        return isinstance(value, int | float | np.number)
    # A rate of zero switches an operation off, which changes what is known of it.
    return isinstance(value, float | np.floating) and value != 0 and not name.startswith(_SHAPED_BY_FLOATS)


def is_mask(value: Any) -> bool:
    """Whether it is an array whose values, as an index, decide a shape."""
    return isinstance(value, np.ndarray) and value.dtype in (np.bool_, np.uint8)


def with_givens(layout: Any, wanted: Callable[[Any], bool]) -> Any:
    """The layout with a `Given` for each wanted value, or the same object if there is none."""
    if not isinstance(layout, Branch):
        return Given(layout) if not isinstance(layout, Slot) and wanted(layout) else layout
    if layout.kind is slice:
        return layout
    items = tuple(with_givens(item, wanted) for item in layout.items)
    attributes = tuple((name, with_givens(item, wanted)) for name, item in layout.attributes)
    old, new = (*layout.items, *dict(layout.attributes).values()), (*items, *dict(attributes).values())
    return layout if all(map(operator.is_, old, new)) else replace(layout, items=items, attributes=attributes)


def is_array(value: Any) -> bool:
    """Whether it is a numpy array, or a tensor that may share the memory of one."""
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout == torch.strided and not value.untyped_storage().resizable()
    return isinstance(value, np.ndarray)


def leaves(layout: Any) -> list[Any]:
    if not isinstance(layout, Branch):
        return [layout]
    return [each for item in (*layout.items, *dict(layout.attributes).values()) for each in leaves(item)]


def examples(layout: Any) -> list[Any]:
    """Its leaves, with the value that lowering saw in place of each `Given`."""
    return [each.example if isinstance(each, Given) else each for each in leaves(layout)]


def captured_by(hook: Any) -> list[torch.Tensor]:
    """The tensors that a function holds."""
    parts = [hook, getattr(hook, "__defaults__", None), getattr(hook, "__kwdefaults__", None)]
    if isinstance(hook, functools.partial):
        parts += [hook.func, hook.args, hook.keywords]
    elif isinstance(hook, types.MethodType):
        parts.append(hook.__self__)
    return list({id(each): each for each in flatten(parts, closures=True)[0]}.values())


def same_value(old: Any, new: Any, depth: int = 0) -> bool:
    """Whether a callee cannot tell two Python values apart. Many are made anew for each call."""
    if old is new:
        return True
    if type(old) is not type(new) or depth > _MAX_DEPTH:
        return False
    if isinstance(old, torch.Tensor | np.ndarray | nn.Module | type):
        return False
    if isinstance(old, float | np.floating):
        return bool(
            (old == new and math.copysign(1, old) == math.copysign(1, new)) or (old != old and new != new)
        )
    if isinstance(old, decimal.Decimal):
        return str(old) == str(new)
    if isinstance(old, types.FunctionType | functools.partial):
        return same_value(_function_parts(old), _function_parts(new), depth)
    if isinstance(old, dict):
        return list(old) == list(new) and same_value(list(old.values()), list(new.values()), depth)
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(same_value, old, new, [depth + 1] * len(old)))
    if isinstance(old, _WRAPPERS):  # Their `==` would compare tensors.
        return same_value(_contents(old), _contents(new), depth)
    # Any other class may keep more than attributes, as a random generator does.
    if type(old).__new__ in (object.__new__, types.SimpleNamespace.__new__) and hasattr(old, "__dict__"):
        return bool(vars(old)) and not slot_names(type(old)) and same_value(vars(old), vars(new), depth + 1)
    if type(old).__new__ is object.__new__ and (slots := slot_names(type(old))):
        fields = ([getattr(each, name, None) for name in slots] for each in (old, new))
        return (old == new) is True and same_value(next(fields), next(fields), depth + 1)
    return (old == new) is True or (isinstance(old, np.generic) and bool(old == new))


def _contents(wrapper: Any) -> list[Any]:
    items = wrapper.items() if isinstance(wrapper, types.MappingProxyType) else wrapper
    return [getattr(wrapper, "maxlen", None), *items]


def _function_parts(function: Any) -> list[Any]:
    if isinstance(function, functools.partial):
        return [function.func, function.args, function.keywords]
    cells = map(cell_value, function.__closure__ or ())
    return [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), *cells]
