"""Tries an optimizer on small weights, to find out whether it updates a part of a model as in the whole."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import optim

from stagecut.compiler.private.dispatch import TorchDispatchMode
from stagecut.compiler.rng import forked_rng

_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.SparseAdam),
)
_SIDE = 8


def is_elementwise(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """An optimizer can say so with an attribute `elementwise`. Any other is tried on a small matrix."""
    if type(optimizer) in _ELEMENTWISE or hasattr(optimizer, "elementwise"):
        return bool(getattr(optimizer, "elementwise", True))
    values = _history(group, steps=3)
    values[:, : _SIDE // 2, : _SIDE // 2] *= 10
    corner = (slice(_SIDE // 2, None),) * 2
    try:
        whole, part = (_moves(optimizer, group, [each]) for each in (values, values[:, *corner]))
    except Exception:
        return False
    is_alike = bool(whole.any()) and torch.allclose(whole[corner], part, rtol=1e-4, atol=1e-7)
    return is_alike and not mixes_weights(optimizer, group)


def mixes_weights(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    """Whether one weight's update was seen to depend on another's gradient, as by a norm of them all."""
    if type(optimizer) in _ELEMENTWISE or getattr(optimizer, "elementwise", False):
        return False
    # One that estimates its own rate starts with tiny steps, and grows them while the gradients pull one way.
    own, other = _history(group, steps=12), _history(group, steps=12, seed=1)
    for each in (own, other):
        each[0] *= 1e-3
        each[2:] += 3 * each[1]
    louder = other * torch.logspace(0, 3, len(other), device=other.device)[:, None, None]
    try:
        first, again, changed = (_moves(optimizer, group, [own, each]) for each in (other, other, louder))
    except Exception:
        return False
    return torch.equal(first, again) and not torch.equal(first, changed)


def _history(group: dict[str, Any], steps: int, seed: int = 0) -> torch.Tensor:
    """A weight's first values, and then a gradient for each step."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(1 + steps, _SIDE, _SIDE, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(group["params"][0].device)


def _moves(like: optim.Optimizer, group: dict[str, Any], histories: Sequence[torch.Tensor]) -> torch.Tensor:
    """How far a new optimizer with that group's options moves the first weight."""
    accepted = inspect.signature(type(like)).parameters
    given = {**vars(like), **group}
    options = {name: given[name] for name in given.keys() & accepted.keys() - {"params", "defaults"}}
    # A warm-up starts at zero, where every optimizer is elementwise.
    options |= {"lr": max(0.1, options["lr"])} if isinstance(options.get("lr"), int | float) else {}
    weights = [torch.nn.Parameter(each[0].clone(memory_format=torch.contiguous_format)) for each in histories]
    with forked_rng(weights[0].device, seed=0), _Alone():
        optimizer = type(like)(weights, **options)
        for step in range(1, len(histories[0])):
            for weight, each in zip(weights, histories, strict=True):
                weight.grad = each[step].clone(memory_format=torch.contiguous_format)
            optimizer.step()
    return weights[0].detach() - histories[0][0]


class _Alone(TorchDispatchMode):
    """Ends the trial of an optimizer that talks to other ranks, which may not be in one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise ConnectionAbortedError
        return func(*args, **(kwargs or {}))
