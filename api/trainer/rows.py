"""Takes one call of the model apart into microbatches, and puts their results together again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.objective import Objective, count_rows
from stagecut.compiler.model.packing import has_bounds
from stagecut.compiler.structure import flatten, map_tensors
from stagecut.runtime.batches import split_batch
from stagecut.runtime.programs.variants import Variant
from stagecut.runtime.step.call import Gradient

_COUNT = "num_items_in_batch"
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")
_ONE_MICROBATCH = "Pass microbatches=1 to the trainer."


class Rows:
    """A result with rows is the microbatches' in order. A scalar is their mean, weighted by targets."""

    def __init__(self, model: nn.Module, objective: Objective, batch: Any, count: int) -> None:
        self._model, self._objective = model, objective
        self.microbatches = self._split(map_tensors(torch.Tensor.cpu, batch), count)
        self._shares: list[float] = []
        #: For each result, how many of its rows each microbatch gave.
        self._lengths: list[list[int]] = []
        if isinstance(batch, dict) and batch.get(_COUNT) is not None:
            items = self.microbatches[0][_COUNT]
            # Each sum is divided by its share of the count, and then weighted by that share.
            for each, share in zip(self.microbatches, self._weigh(), strict=True):
                each[_COUNT] = torch.full(getattr(items, "shape", ()), float(items) * (share or 1.0))

    def _split(self, batch: Any, count: int) -> list[Any]:
        if has_bounds(batch) and count > 1:
            return _split_packed(batch, count)
        conventions = self._objective.conventions
        by_row = conventions.lengths_by_row(self._model, batch) if isinstance(batch, dict) else {}
        try:
            return split_batch(batch, count, by_row)
        except StagecutError as error:
            raise StagecutError(
                str(error).replace("stagecut.Microbatches([...])", "microbatches=1 to the trainer")
            ) from None

    def drop_unlabelled(self) -> None:
        """They add nothing to the model's own loss, unless it is the NaN of an empty mean."""
        self.microbatches = [
            each for each, share in zip(self.microbatches, self._weigh(), strict=True) if share
        ]

    def _weigh(self, variants: Sequence[Variant] = ()) -> list[float]:
        def weight(index: int, microbatch: Any) -> float:
            known = self._objective.known_weight(self._model, microbatch)
            if variants and known is None:
                known = variants[index].count_targets(flatten(microbatch)[0])
            return count_rows(microbatch) if known is None else known

        weights = [weight(index, each) for index, each in enumerate(self.microbatches)]
        return [each / sum(weights) if any(weights) else 1 / len(weights) for each in weights]

    def join(self, variants: list[Variant], results: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        if len(set(map(len, results))) > 1:
            raise StagecutError(f"The model's output has other fields for some rows. {_ONE_MICROBATCH}")
        self._shares = self._weigh(variants)
        columns = list(zip(*results, strict=True))
        self._lengths = [[len(each) for each in parts if each.ndim] for parts in columns]
        return [self._joined(parts) for parts in columns]

    def _joined(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        first = parts[0]
        if len(parts) == 1:
            return first.clone()
        if not first.ndim and first.is_floating_point():
            shared = zip(parts, self._shares, strict=True)
            wide = torch.promote_types(first.dtype, torch.float32)
            return torch.stack([each.to(wide) * share for each, share in shared if share]).sum(0).to(first)
        for part, microbatch in zip(parts, self.microbatches, strict=True):
            if not part.ndim or len(part) % count_rows(microbatch) or part.shape[1:] != first.shape[1:]:
                raise StagecutError(
                    f"For {count_rows(microbatch)} rows the model returns a {part.dtype} tensor of shape "
                    f"{list(part.shape)}, which cannot be joined to the other rows'. {_ONE_MICROBATCH}"
                )
        return torch.cat(list(parts))

    def gradients(self, joined: Sequence[Gradient], variants: list[Variant]) -> list[list[Gradient]]:
        """Each microbatch's part of the gradients of the joined results."""
        self._shares = self._weigh(variants)
        return [self._gradients_of(index, joined, variant) for index, variant in enumerate(variants)]

    def _gradients_of(self, index: int, joined: Sequence[Gradient], variant: Variant) -> list[Gradient]:
        own: list[Gradient] = []
        has_rows = [bool(spec.shape) for spec in variant.result_specs]
        for place, (gradient, is_rows) in enumerate(zip(joined, has_rows, strict=False)):
            if gradient is not None and not is_rows:
                gradient = gradient * self._shares[index] if self._shares[index] else None
            elif isinstance(gradient, torch.Tensor):
                gradient = gradient.split(self._lengths[place])[index]
            own.append(gradient)
        if all(each is None for each in own):
            # Other replicas may be waiting in the collectives of its backward pass.
            return [0.0 if is_rows or len(has_rows) == 1 else None for is_rows in has_rows]
        return own


def _split_packed(batch: dict[str, Any], count: int) -> list[Any]:
    """The bounds number the tokens of all rows in turn. Only a cut between two sequences is possible."""
    rest = {key: value for key, value in batch.items() if key not in _BOUNDS}
    rows, bounds = count_rows(rest), batch[_BOUNDS[0]]
    length = int(bounds[-1]) // rows
    edges = torch.arange(rows + 1, device="cpu") * length
    if int(bounds[-1]) % rows or not bounds.equal(batch[_BOUNDS[1]]) or not torch.isin(edges, bounds).all():
        return split_batch(batch, 1)
    parts, start = split_batch(rest, count), 0
    for part in parts:
        end = start + count_rows(part) * length
        part |= dict.fromkeys(_BOUNDS, (bounds[(bounds >= start) & (bounds <= end)] - start).unique())
        start = end
    return parts
