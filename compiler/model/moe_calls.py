"""Reads the arguments of a call to an experts module, and writes the same call for other rows."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.overrides import own_forward
from stagecut.compiler.model.placement import ExpertLayer


def in_order(module: nn.Module, kwargs: dict[str, Any]) -> list[str]:
    """The keywords, in the order of the signature of its forward."""
    names = list(inspect.signature(own_forward(module) or module.forward).parameters) if kwargs else []
    return sorted(kwargs, key=lambda name: names.index(name) if name in names else len(names))


class ExpertCall:
    """One call, flattened to `tokens` [T, H], `choices` [T, K] and `weights` [T, K].

    A choice equal to the number of experts means that the router dropped it.
    """

    def __init__(
        self, layer: ExpertLayer, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._layer, self._positional = layer, len(args)
        by_signature = in_order(module, kwargs)
        self._values: dict[int | str, Any] = {**dict(enumerate(args)), **{n: kwargs[n] for n in by_signature}}
        keys = [key for key, value in self._values.items() if isinstance(value, Tensor)]
        if len(keys) != 3:
            raise self._refusal()
        first, second = self._values[keys[1]], self._values[keys[2]]
        if first.is_floating_point() and (not second.is_floating_point() or second.dim() > first.dim()):
            keys[1], keys[2] = keys[2], keys[1]
        self._keys = keys
        tokens, indices, weights = (self._values[key] for key in keys)
        self._one_hot = indices.shape == (*weights.shape, layer.count)
        if not self._one_hot and (indices.shape != weights.shape or indices.is_floating_point()):
            raise self._refusal()
        rows = tokens.shape[:-1].numel()
        self._has_slots = weights.shape != tokens.shape[:-1]
        if self._has_slots and (weights.dim() < 2 or weights.shape[:-1].numel() != rows):
            raise self._refusal()
        if self._one_hot:
            chosen, indices = indices.max(dim=-1)
            indices = indices.masked_fill(chosen == 0, layer.count)
        self.top_k = weights.shape[-1] if self._has_slots else 1
        self.tokens: Tensor = tokens.reshape(rows, tokens.shape[-1])
        self.choices: Tensor = indices.reshape(rows, self.top_k).long()
        self.weights: Tensor = weights.reshape(rows, self.top_k)

    @property
    def others(self) -> list[Any]:
        """Its arguments that are no tensors."""
        return [value for key, value in self._values.items() if key not in self._keys]

    def repeat(
        self, forward: Callable[..., Any], tokens: Tensor, choices: Tensor, weights: Tensor, count: int
    ) -> Tensor:
        """Calls `forward` in this call's form, on rows that each chose one of `count` experts, or several."""
        old_tokens, old_indices, old_weights = (self._values[key] for key in self._keys)
        rows = len(tokens)
        slot = (choices.shape[1] if choices.dim() == 2 else 1,) * self._has_slots
        shape = (*(1,) * (old_weights.dim() - len(slot) - 1), rows, *slot)
        indices = choices.reshape(shape)
        if self._one_hot:
            indices = indices.unsqueeze(-1) == torch.arange(count, device=indices.device)
        tokens = tokens.reshape(*(1,) * (old_tokens.dim() - 2), *tokens.shape)
        replaced = (tokens, indices.to(old_indices.dtype), weights.reshape(shape))
        values = self._values | dict(zip(self._keys, replaced, strict=True))
        output = forward(
            *(values[position] for position in range(self._positional)),
            **{name: value for name, value in values.items() if isinstance(name, str)},
        )
        if not isinstance(output, Tensor) or output.shape[:-1] not in (tokens.shape[:-1], (rows,)):
            found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
            raise StagecutError(
                f"The experts at {self._layer.path!r} returned {found} for {rows} tokens. To be "
                "partitioned they must return one tensor with a row per token. Use an expert degree of 1."
            )
        return output

    def shaped_like(self, rows: Tensor, sample: Tensor) -> Tensor:
        """The result, flat if the module's own `sample` is, and otherwise laid out like the tokens."""
        leading = self._values[self._keys[0]].shape[:-1]
        return rows if sample.dim() == 2 else rows.reshape(*leading, rows.shape[-1])

    def _refusal(self) -> StagecutError:
        shapes = [tuple(value.shape) for value in self._values.values() if isinstance(value, Tensor)]
        return StagecutError(
            f"The experts at {self._layer.path!r} were called with tensors of shapes {shapes}. To be "
            "partitioned they need tokens [..., H], weights [T, K], and indices [T, K] or one-hot "
            f"[T, K, {self._layer.count}]. Call them so, or use an expert degree of 1."
        )
