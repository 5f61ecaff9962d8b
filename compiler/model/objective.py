"""How a microbatch becomes a forward call, a loss and a weight."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import LoweringError, StagecutError, near_matches
from stagecut.compiler.model.conventions import Conventions
from stagecut.compiler.model.packing import bounds_in, with_lengths_as_inputs
from stagecut.compiler.structure import tensors_in

#: What lowering and messages call the user's loss function. `metrics=` is recorded in the same way.
LOSS = "loss="


def plain_batch(batch: Any, what: str = "batch") -> dict[str, Any] | tuple[Any, ...]:
    if isinstance(batch, Mapping):
        return with_lengths_as_inputs(dict(batch))
    if isinstance(batch, tuple | list):
        return tuple(batch)
    if isinstance(batch, torch.Tensor):
        return (batch,)
    raise StagecutError(
        f"The {what} is a {type(batch).__name__}. Pass a mapping of forward's keyword arguments, "
        "or a tuple or list of its positional ones."
    )


def count_rows(batch: Any) -> int:
    bounds = bounds_in(batch)
    lengths = [len(each) for place, each in enumerate(tensors_in(batch)) if each.ndim and place not in bounds]
    return next((length for length in lengths if length != 1), 1)


def own_loss(output: Any) -> torch.Tensor | None:
    """The loss that a model returns: `.loss`, the key "loss", or a scalar, alone or in a tuple."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif hasattr(output, "loss"):
        loss = output.loss
    else:
        items = output if isinstance(output, tuple | list) else [output]
        places = _scalars_in(items)
        loss = items[places[0]] if len(places) == 1 or 0 in places else None
    is_scalar = isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point()
    return loss if is_scalar else None


def why_no_loss(output: Any) -> str:
    if isinstance(output, tuple | list) and len(places := _scalars_in(output)) > 1:
        return (
            f"The model returns scalars at positions {places}, and any of them may be its loss. "
            f"Say which, as in loss=lambda output, microbatch: output[{places[0]}]."
        )
    return (
        "The model returns no loss for this batch. Add the input that it computes one from, such as "
        "`labels`, or compile with loss=lambda output, microbatch: ... and loss_keys=."
    )


def _scalars_in(items: Sequence[Any]) -> list[int]:
    return [
        place
        for place, each in enumerate(items)
        if isinstance(each, torch.Tensor) and not each.ndim and each.is_floating_point()
    ]


def loss_and_metrics(returned: Any) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """What `loss=` returned: a loss, or a loss and its metrics."""
    has_metrics = isinstance(returned, tuple | list) and len(returned) == 2
    loss, metrics = returned if has_metrics else (returned, {})
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise LoweringError(f"loss= returned {got}. It must return one number as a tensor: take the mean.")
    return loss, checked_metrics(metrics, "loss= returned, beside its loss,")


def checked_metrics(metrics: Any, source: str = "metrics= returned") -> dict[str, torch.Tensor]:
    if not isinstance(metrics, Mapping):
        raise LoweringError(f"{source} a {type(metrics).__name__}. Return a dict of tensors by name.")
    for name, value in metrics.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor) or value.is_complex():
            raise LoweringError(
                f"{source} a {type(value).__name__} for {name!r}. Give each metric a string as its name, and "
                "leave it a real tensor: reading its value would wait for the GPU."
            )
    return dict(metrics)


@dataclass(frozen=True)
class Objective:
    conventions: Conventions
    loss: Callable[[Any, Any], Any] | None = None
    loss_keys: tuple[str | int, ...] = ()
    targets: Callable[[Any], Any] | None = None
    metrics: Callable[[Any, Any], Mapping[str, torch.Tensor]] | None = None

    def __post_init__(self) -> None:
        for option in ("loss", "targets", "metrics"):
            if getattr(self, option) is not None and not callable(getattr(self, option)):
                raise StagecutError(f"{option}={getattr(self, option)!r} is not callable. Pass a function.")
        if self.loss_keys and self.loss is None:
            raise StagecutError(
                "loss_keys= withholds inputs for a loss function. Pass loss= too, or drop it."
            )

    def forward_arguments(self, model: nn.Module, microbatch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        extra = self.conventions.training_arguments(model, microbatch)
        withheld = self.withheld(microbatch)
        if isinstance(microbatch, dict):
            return (), {key: value for key, value in microbatch.items() if key not in withheld} | extra
        return tuple(value for position, value in enumerate(microbatch) if position not in withheld), extra

    def by_name(self, model: nn.Module, microbatch: Any) -> Any:
        """A positional microbatch under the names that forward gives its arguments, where it gives any."""
        if isinstance(microbatch, dict) or self.loss_keys:
            return microbatch
        parameters = inspect.signature(model.forward).parameters.values()
        names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        return dict(zip(names, microbatch, strict=False)) if len(names) >= len(microbatch) else microbatch

    def withheld(self, microbatch: Any) -> set[str | int]:
        return {key + len(microbatch) if isinstance(key, int) and key < 0 else key for key in self.loss_keys}

    def missing_loss_keys(self, microbatch: Any) -> str | None:
        keys: Any = microbatch if isinstance(microbatch, dict) else range(-len(microbatch), len(microbatch))
        for key in self.loss_keys:
            if key not in keys:
                hint = near_matches(str(key), map(str, keys))
                return f"loss_keys names {key!r}, which the batch lacks. {hint}"
        return None

    def known_weight(self, model: nn.Module, microbatch: Any) -> float | None:
        """A microbatch's weight in the step's mean, where that does not depend on what lowering sees."""
        if self.targets is None:
            return self._labels_counted(model, microbatch) if self.loss is None else None
        weight = float(self.targets(microbatch))
        if weight < 0 or not math.isfinite(weight):
            raise StagecutError(
                f"targets= returned {weight}. It must return a count: finite and not negative."
            )
        return weight

    def default_weight(self, model: nn.Module, microbatch: Any) -> float:
        """For a loss in which lowering has seen no mean cross-entropy."""
        counted = self._labels_counted(model, microbatch)
        return float(count_rows(microbatch)) if counted is None else counted

    def _labels_counted(self, model: nn.Module, microbatch: Any) -> float | None:
        return self.conventions.count_targets(model, self.by_name(model, microbatch))
