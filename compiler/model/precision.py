"""Where values change to bf16: as they enter a layer with bf16 weights, and no sooner.

The batch, buffers and the glue keep their dtypes, so float targets and time steps are not rounded.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from stagecut.compiler.graph.nodes import Override
from stagecut.compiler.private.modules import parameters_of
from stagecut.compiler.structure import unflatten

#: Autocast leaves these alone on some devices.
VECTOR_PRODUCTS = frozenset({"mv", "addmv", "dot", "vdot"})
#: Their operands must have one dtype.
PRODUCTS = VECTOR_PRODUCTS | {
    "linear", "bilinear", "matmul", "mm", "bmm", "addmm", "baddbmm", "addbmm", "einsum", "tensordot",
    "scaled_dot_product_attention", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)),
}  # fmt: skip


def is_mixed(name: Any, dtypes: Sequence[torch.dtype]) -> bool:
    """Whether it is a product of bf16 and fp32. Attention's mask may be either."""
    operands = dtypes[:3] if name == "scaled_dot_product_attention" else dtypes
    return name in PRODUCTS and {torch.bfloat16, torch.float32} <= set(operands)


def with_one_dtype(name: str, inputs: list[torch.Tensor], layout: Any) -> Any:
    """The arguments with which lowering gets past a mixed product, to find them all. None for other calls."""
    name = name.removeprefix("__r").strip("_")
    if name not in PRODUCTS or not is_mixed(name, [each.dtype for each in inputs]):
        return None
    dtype = torch.float32 if name in VECTOR_PRODUCTS else torch.bfloat16
    return unflatten(layout, [each.to(dtype) if each.is_floating_point() else each for each in inputs])


def autocast_if(is_on: bool, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, torch.bfloat16) if is_on else contextlib.nullcontext()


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


def _with_autocast(module: nn.Module, forward: Callable[..., Any], environment: Any) -> Callable[..., Any]:
    return functools.partial(_forward_with_autocast, environment.device, forward)


def _forward_with_autocast(
    device: torch.device, inner: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with autocast_if(True, device):
        return inner(*args, **kwargs)


#: These make a module do what lowering recorded.
BF16_AUTOCAST = Override("autocast to bf16", "precision", _with_autocast, holds_in_graph=True)
BF16_INPUTS = Override("inputs cast to bf16", "precision", _cast_on_entry, holds_in_graph=True)
