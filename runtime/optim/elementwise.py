"""Finds out whether an optimizer updates a slice of a weight as it would that part of the whole."""

import inspect
from typing import Any

import torch
from torch import optim

_KNOWN = (
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
)
_STEPS, _SIDE = 3, 8


def is_elementwise(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """An optimizer can say so with an attribute `elementwise`. Any other is tried on a small matrix."""
    if type(optimizer) in _KNOWN or hasattr(optimizer, "elementwise"):
        return bool(getattr(optimizer, "elementwise", True))
    accepted = inspect.signature(type(optimizer)).parameters
    options = {name: value for name, value in group.items() if name in accepted and name != "params"}
    # A warm-up starts at zero, where every optimizer is elementwise.
    options |= {"lr": 0.1} if isinstance(options.get("lr"), int | float) else {}
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(1 + _STEPS, _SIDE, _SIDE, generator=generator, dtype=torch.float32, device="cpu")
    values[:, : _SIDE // 2, : _SIDE // 2] *= 10
    values = values.to(group["params"][0].device)
    corner = (slice(_SIDE // 2, None),) * 2
    try:
        whole, part = (_moves(type(optimizer), options, each) for each in (values, values[:, *corner]))
    except Exception:
        return False
    return bool(whole.any()) and torch.allclose(whole[corner], part, rtol=1e-4, atol=1e-7)


def _moves(kind: type[optim.Optimizer], options: dict[str, Any], values: torch.Tensor) -> torch.Tensor:
    """How far a new optimizer moves `values[0]`, given the other values as gradients."""
    weight = torch.nn.Parameter(values[0].clone(memory_format=torch.contiguous_format))
    optimizer = kind([weight], **options)
    for gradient in values[1:]:
        weight.grad = gradient.clone(memory_format=torch.contiguous_format)
        optimizer.step()
    return weight.detach() - values[0]
