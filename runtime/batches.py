"""Splits a step's batch into microbatches."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.objective import count_rows, plain_batch
from stagecut.compiler.model.packing import bounds_in, has_bounds
from stagecut.compiler.structure import Branch, flatten, layout_key, tensors_in, unflatten
from stagecut.compiler.target import MAX_MICROBATCHES


class Microbatches:
    """Ready-made microbatches, of any shapes, to pass in place of a batch."""

    def __init__(self, microbatches: Iterable[Any]) -> None:
        self._items = [plain_batch(each, "microbatch") for each in microbatches]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)


class Microbatch:
    """A microbatch, taken apart once for all who need its tensors or its signature."""

    def __init__(self, value: Any, weight: float | None, item_count: torch.Tensor | None = None) -> None:
        """`weight` is None if only its program can count its targets."""
        self.value, self.weight, self.is_weighed = value, weight or 0.0, weight is not None
        #: Its `num_items_in_batch`, which is one of `tensors`.
        self.item_count = item_count
        self.tensors, layout = flatten(value)
        shapes: list[Any] = [(each.shape, each.dtype) for each in self.tensors]
        for place in bounds_in(value):
            shapes[place] = self.tensors[place].ndim, self.tensors[place].dtype
        self.exact_signature = layout_key(layout), tuple(shapes)
        #: It leaves out the Python values, which a rehearsal checks.
        self.signature = _without_values(layout), tuple(shapes)

    @property
    def is_filler(self) -> bool:
        return self.is_weighed and not self.weight

    def __str__(self) -> str:
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in _named_tensors(self.value))


def _without_values(layout: Any) -> Any:
    if isinstance(layout, Branch):
        attributes = tuple((name, _without_values(item)) for name, item in layout.attributes)
        return layout.kind, layout.keys, tuple(map(_without_values, layout.items)), attributes
    return layout if isinstance(layout, bool) else type(layout)


def split_batch(batch: Any, count: int, by_row: Mapping[str, list[int]] | None = None) -> list[Any]:
    """At most `count` microbatches, none of them empty.

    `by_row` has the inputs whose dimension 0 is not the rows, with the length of each row's part.
    """
    if isinstance(batch, Microbatches):
        if len(batch) > MAX_MICROBATCHES:
            raise StagecutError(
                f"{len(batch)} microbatches are over the limit. Pass at most {MAX_MICROBATCHES}."
            )
        return [_checked(each) for each in batch if count_rows(each)]
    batch = _checked(plain_batch(batch))
    if by_row:
        return _split_unevenly(batch, count, by_row)
    rows = count_rows(batch)
    count = min(count, rows)
    if count > 1 and has_bounds(batch):
        raise StagecutError(
            f"cu_seq_lens_q and cu_seq_lens_k describe all {rows} rows together, so the batch cannot be "
            "split. Pack each microbatch by itself, and pass stagecut.Microbatches([...])."
        )
    for name, tensor in _named_tensors(batch) if count != 1 else ():
        if tensor.ndim and tensor.shape[0] not in (1, rows):
            raise StagecutError(
                f"{name} has {tensor.shape[0]} rows, but the batch has {rows}, so it cannot be split. "
                f"Give it {rows} rows, or one row to repeat it, or pass stagecut.Microbatches([...])."
            )
    tensors, layout = flatten(batch)
    parts = [
        each.tensor_split(count) if each.ndim and len(each) == rows and count > 1 else [each] * count
        for each in tensors
    ]
    return [unflatten(layout, [part[index] for part in parts]) for index in range(count)]


def _split_unevenly(batch: dict[str, Any], count: int, by_row: Mapping[str, list[int]]) -> list[Any]:
    """A microbatch whose rows have no part of an input does not get that input."""
    parts = split_batch({key: value for key, value in batch.items() if key not in by_row}, count)
    for key, lengths in by_row.items():
        sizes = [int(each.sum()) for each in np.array_split(lengths, len(parts))]
        for part, tensor in zip(parts, batch[key].split(sizes), strict=True):
            if len(tensor):
                part[key] = tensor
    return [{key: part[key] for key in batch if key in part} for part in parts]


def _named_tensors(batch: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for key, value in batch.items() if isinstance(batch, dict) else enumerate(batch):
        for tensor in tensors_in(value):
            yield f"batch[{key!r}]", tensor


def _checked(batch: Any) -> Any:
    if not tensors_in(batch):
        raise StagecutError("The batch holds no tensor. Give a tokenizer return_tensors='pt', for example.")
    for name, tensor in _named_tensors(batch):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise StagecutError(
                f"{name} requires a gradient, but gradients do not flow back into a batch. Detach it, or "
                "move the code that makes it into the model."
            )
        if tensor.is_meta:
            raise StagecutError(f"{name} is on the meta device and has no values. Pass real tensors.")
    return batch


def digest(value: object) -> int:
    """A hash that is the same in every process, and small enough for a float64 to hold."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest())


def batch_digest(batch: Any) -> int:
    tensors, layout = flatten(list(batch) if isinstance(batch, Microbatches) else plain_batch(batch))
    return digest((_plain(layout), [(each.shape, each.dtype, checksum(each)) for each in tensors]))


def _plain(layout: Any) -> Any:
    if isinstance(layout, Branch):
        return layout.keys, [_plain(item) for item in layout.items]
    return layout if isinstance(layout, int | float | str | None) else type(layout).__name__


def checksum(tensor: torch.Tensor) -> int:
    dense = tensor.detach().to_dense().cpu()
    # A copy into a new tensor has unit strides even where a dimension has one element.
    return zlib.crc32(
        torch.empty(dense.numel(), dtype=dense.dtype, device="cpu")
        .copy_(dense.flatten())
        .view(torch.uint8)
        .numpy()
        .data
    )
