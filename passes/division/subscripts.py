"""Reads what stands between the brackets of `tensor[...]`."""

from typing import Any

import torch
from torch import fx

from stagecut.compiler import specs
from stagecut.passes.division.steps import shape


def index_entries(index: Any, ndim: int) -> list[Any] | None:
    """An index with one entry for each dimension, and its Nones. At most one entry is a tensor or a list."""
    entries = list(index) if isinstance(index, tuple) else [index]
    advanced = [each for each in entries if isinstance(each, fx.Node | list | tuple)]
    for each in entries:
        if isinstance(each, fx.Node):
            known = specs(each)[0].dtype in (torch.int64, torch.int32)
        elif isinstance(each, slice):
            known = all(type(bound) in (int, type(None)) for bound in (each.start, each.stop, each.step))
        elif isinstance(each, list | tuple):
            known = each is not index and all(type(item) is int for item in each)
        else:
            known = type(each) is int or each is None or each is Ellipsis
        if not known or len(advanced) > 1:
            return None
    at = next((at for at, each in enumerate(entries) if each is Ellipsis), len(entries))
    used = sum(each is not None and each is not Ellipsis for each in entries)
    return [*entries[:at], *[slice(None)] * (ndim - used), *entries[at + 1 :]]


def indexed_dims(entries: list[Any]) -> list[tuple[Any, list[int]]]:
    """Each entry with the dimensions of the result that it gives."""
    found, at = [], 0
    for each in entries:
        width = len(shape(each)) if isinstance(each, fx.Node) else int(type(each) is not int)
        found.append((each, list(range(at, at + width))))
        at += width
    return found
