"""Batches that say where their packed sequences lie, under flash attention's names.

How many sequences there are, and how long, changes with each microbatch and must not need a new program.
"""

from typing import Any

import torch

from stagecut.compiler.structure import tensors_in

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")
_LONGEST = ("max_length_q", "max_length_k")


def has_bounds(batch: Any) -> bool:
    return isinstance(batch, dict) and all(isinstance(batch.get(key), torch.Tensor) for key in _BOUNDS)


def with_lengths_as_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    """A Python number would be built into the program. Kernels take a scalar on the host in its place."""
    keys = [key for key in _LONGEST if type(batch.get(key)) is int] if has_bounds(batch) else []
    return batch | {key: torch.tensor(batch[key], device="cpu") for key in keys}


def bounds_in(batch: Any) -> list[int]:
    """The places, among the batch's tensors, of those with an entry for each sequence and not each row."""
    return _places(batch, _BOUNDS)


def lengths_in(batch: Any) -> list[int]:
    """The places of the longest lengths, which stay on the host."""
    return _places(batch, _LONGEST)


def _places(batch: Any, keys: tuple[str, ...]) -> list[int]:
    names = [key for key, value in batch.items() for _ in tensors_in(value)] if has_bounds(batch) else []
    return [place for place, name in enumerate(names) if name in keys]
