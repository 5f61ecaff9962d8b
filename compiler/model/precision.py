"""Where values change to bf16: as they enter a layer with bf16 weights, and no sooner.

The batch, buffers and the glue keep their dtypes, so float targets and time steps are not rounded.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stagecut.compiler.model.overrides import ForwardOverride, overrides_of


def cast_arguments(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """torch's layers need every input cast. Of others' inputs, those after the first may be fp32 scores."""
    if not any(each is not None and each.dtype == torch.bfloat16 for each in module._parameters.values()):
        return args, kwargs
    values = [*args, *kwargs.values()]
    floats = [at for at, each in enumerate(values) if torch.is_tensor(each) and each.is_floating_point()]
    for at in floats if type(module).forward.__module__.startswith("torch.") else floats[:1]:
        if values[at].dtype != torch.bfloat16:
            values[at] = values[at].bfloat16()
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def cast_on_entry(model: nn.Module) -> None:
    """Makes the model's layers do what lowering recorded. The model itself takes the batch as it is."""
    for module in model.modules():
        if module is not model and module._parameters:
            ForwardOverride(module, functools.partial(_forward, module))


def casting_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The class's forward behind this module's cast, if it has one, in a form that alike modules share."""
    casts = any(getattr(each.replacement, "func", None) is _forward for each in overrides_of(module))
    return types.MethodType(_class_forward, module) if casts else None


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = cast_arguments(module, args, kwargs)
    return type(module).forward(module, *args, **kwargs)


def _forward(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Nearly every call has one input that is bf16 already, and the host must stay ahead of the GPU.
    if kwargs or len(args) != 1 or getattr(args[0], "dtype", None) is not torch.bfloat16:
        args, kwargs = cast_arguments(module, args, kwargs)
    return inner(*args, **kwargs)
