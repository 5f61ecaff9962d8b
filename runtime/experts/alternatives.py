"""Keeps ranks in step in a module that calls only those of its alike MoE layers that its batch needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.structure import flatten, tensors_in, unflatten
from stagecut.runtime.experts.collectives import attached, with_gradient
from stagecut.runtime.experts.rounds import Rounds


class Alternatives:
    """That module's forward. A rank calls, with no tokens, each layer that only other ranks call."""

    def __init__(self, rounds: Rounds) -> None:
        self._rounds, self._device = rounds, rounds.device
        self._layers: list[Any] = []
        #: The arguments of this rank's last call, without their rows.
        self._no_tokens: Any = None
        #: The empty results of the running forward, if there is one.
        self._served: list[Tensor] | None = None

    def add(self) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Returns a function from the next layer's forward to one that first serves the earlier layers."""
        index = len(self._layers)
        self._layers.append(None)

        def in_turn(forward: Callable[..., Any]) -> Callable[..., Any]:
            self._layers[index] = forward
            return partial(self._call, index, forward)

        return in_turn

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        served = self._served = []
        try:
            output = forward(*args, **kwargs)
            self._serve_until(len(self._layers), served)
        finally:
            self._served = None
        link = torch.cat([torch.empty(0, device=self._device), *(each.flatten() for each in served)])
        # Also with nothing served, so that under recomputation every rank comes as far as this.
        trained = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(output))
        return attached(output, with_gradient(link, trained))

    def _call(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._served is not None:
            tensors, layout = flatten((args, kwargs))
            self._no_tokens = unflatten(layout, [each.new_empty(0, *each.shape[1:]) for each in tensors])
            self._serve_until(index, self._served)
        return forward(*args, **kwargs)

    def _serve_until(self, index: int, served: list[Tensor]) -> None:
        """The ranks take the first layer that any of them wants, until that is this rank's."""
        self._rounds.settle()
        while True:
            wanted = torch.full((1,), index, device=self._device)
            dist.all_reduce(wanted, dist.ReduceOp.MIN, group=self._rounds.group)
            if (first := int(wanted)) == index:
                return
            if self._no_tokens is None:
                raise StagecutError(
                    "Another replica called partitioned experts in a module where this one has called none "
                    "so far. Call one of its MoE layers on every replica, or use an expert degree of 1."
                )
            args, kwargs = self._no_tokens
            served.append(self._layers[first](*args, **kwargs))
