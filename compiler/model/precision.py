"""Where values change to bf16: as they enter a layer with bf16 weights, and no sooner.

The batch, buffers and the glue keep their dtypes, so float targets and time steps are not rounded.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stagecut.compiler.graph.nodes import Override
from stagecut.compiler.private.modules import parameters_of


def cast_arguments(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """torch's layers need every input cast. Of others' inputs, those after the first may be fp32 scores."""
    if not any(each is not None and each.dtype == torch.bfloat16 for each in parameters_of(module).values()):
        return args, kwargs
    values = [*args, *kwargs.values()]
    floats = [at for at, each in enumerate(values) if torch.is_tensor(each) and each.is_floating_point()]
    for at in floats if type(module).forward.__module__.startswith("torch.") else floats[:1]:
        if values[at].dtype != torch.bfloat16:
            values[at] = values[at].bfloat16()
    return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def _cast_on_entry(module: nn.Module, forward: Callable[..., Any], environment: Any) -> Callable[..., Any]:
    return functools.partial(_forward, module, forward)


def _forward(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Nearly every call has one input that is bf16 already, and the host must stay ahead of the GPU.
    if kwargs or len(args) != 1 or getattr(args[0], "dtype", None) is not torch.bfloat16:
        args, kwargs = cast_arguments(module, args, kwargs)
    return inner(*args, **kwargs)


#: Makes a layer do what lowering recorded.
BF16_INPUTS = Override("inputs cast to bf16", "precision", _cast_on_entry, holds_in_graph=True)
