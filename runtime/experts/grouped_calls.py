"""Reads a call to experts whose rows come grouped by expert, and writes the same call for other rows."""

from typing import Any, Protocol

import torch
from torch import Tensor

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.moe import is_row_counts
from stagecut.compiler.model.placement import ExpertLayer


class GroupedCall(Protocol):
    #: The first expert's rows, then the second's and so on, and how many each expert has.
    rows: Tensor
    counts: Tensor

    def arguments(self, rows: Tensor, counts: list[int]) -> list[Any]:
        """This call's arguments for a module that has `len(counts)` experts."""

    def shaped_like(self, results: Tensor, sample: Tensor) -> Tensor:
        """What the call returns, given a result for each row and what the module made of other rows."""


def read_call(layer: ExpertLayer, values: list[Any]) -> GroupedCall:
    given = values[0] if values else None
    if isinstance(given, Tensor):
        if layer.kind == "embedded" and len(values) == 1:
            return _Lookup(layer, given)
        if len(values) == 1 and given.ndim > 1 and len(given) % layer.count == 0:
            return _EqualShares(layer, given)
        if len(values) == 2 and given.ndim == 2 and is_row_counts(layer, values[1]):
            return _Counted(given, values[1])
    found = [tuple(each.shape) if isinstance(each, Tensor) else type(each).__name__ for each in values]
    raise StagecutError(
        f"The experts at {layer.path!r} were called with {found}. To be partitioned they need the rows of "
        f"each of the {layer.count} experts in turn: equally many, or with a list of their counts. "
        "Call them so, or use an expert degree of 1."
    )


class _EqualShares:
    def __init__(self, layer: ExpertLayer, given: Tensor) -> None:
        self._is_flat, self._count, self.rows = given.ndim == 2, layer.count, given.flatten(0, -2)
        self.counts = torch.full((layer.count,), len(self.rows) // layer.count, device=given.device)

    def arguments(self, rows: Tensor, counts: list[int]) -> list[Any]:
        return [rows if self._is_flat else rows.unflatten(0, (len(counts), -1))]

    def shaped_like(self, results: Tensor, sample: Tensor) -> Tensor:
        return (
            results if sample.ndim == 2 else results.unflatten(0, (self._count, len(results) // self._count))
        )


class _Counted:
    def __init__(self, rows: Tensor, counts: Any) -> None:
        self.rows, self._given = rows, counts
        on_its_device = counts if isinstance(counts, Tensor) else torch.tensor(counts, device="cpu")
        self.counts = on_its_device.to(rows.device, torch.long, non_blocking=True)

    def arguments(self, rows: Tensor, counts: list[int]) -> list[Any]:
        if isinstance(self._given, Tensor):
            on_host = torch.tensor(counts, dtype=self._given.dtype, device="cpu")
            return [rows, on_host if rows.is_cpu else on_host.to(self._given.device, non_blocking=True)]
        return [rows, type(self._given)(counts)]

    def shaped_like(self, results: Tensor, sample: Tensor) -> Tensor:
        return results


class _Lookup:
    """Each row is an index into the table of the rank that holds its expert."""

    def __init__(self, layer: ExpertLayer, indices: Tensor) -> None:
        self._shape = indices.shape
        ascending, self._order = indices.flatten().long().sort(stable=True)
        self.rows = ascending % (layer.count // layer.degree)
        self.counts = torch.searchsorted(
            ascending, torch.arange(layer.count + 1, device=indices.device)
        ).diff()

    def arguments(self, rows: Tensor, counts: list[int]) -> list[Any]:
        return [rows]

    def shaped_like(self, results: Tensor, sample: Tensor) -> Tensor:
        return results.index_select(0, self._order.argsort()).view(*self._shape, results.shape[-1])
