"""A checksum of a weight that is the same however the ranks divide it, computed on its device.

It sums each element's bits times an odd, random-looking factor for each of its indices, modulo 2**64.
So the ranks' sums add up to the whole weight's. Checkpoints store it: it must never change.
"""

from collections.abc import Iterable, Mapping

import torch

from stagecut.runtime.sharding.shard import Shard

_MOST_ELEMENTS = 1 << 23
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def own_fingerprints(
    names: Iterable[str], shards: Mapping[str, Shard], rounded: bool = False
) -> dict[str, int]:
    """This rank's terms. `rounded` takes the values as a run under bf16 would hold them."""
    sums = {}
    for name in names:
        views = shards[name].owned_views(shards[name].parameter) if name in shards else []
        if views:
            sums[name] = torch.stack([_sum(view, box.offsets, rounded) for box, view in views]).sum()
    return _on_host(sums)


def own_glances(names: Iterable[str], shards: Mapping[str, Shard]) -> dict[str, int]:
    """Checksums of the sums of rows and of columns. Many times cheaper, but tied to this layout and dtype."""
    sums = {}
    for name in names:
        if views := shards[name].owned_views(shards[name].parameter):
            words = [_words(view) for _, view in views]
            edges = torch.cat([each.sum(dim) for each in words for dim in (0, 1)])
            sums[name] = _sum(edges.view(torch.int32), (0,), rounded=False)
    return _on_host(sums)


def _words(data: torch.Tensor) -> torch.Tensor:
    """The bits as a matrix of integers, which add up with no copy."""
    rows = torch.atleast_2d(data).flatten(0, -2).contiguous().view(torch.uint8)
    if rows.size(1) % 8 or rows.stride(0) % 8 or rows.storage_offset() % 8:
        return rows.long()
    return rows.view(torch.int64)


def _on_host(sums: dict[str, torch.Tensor]) -> dict[str, int]:
    return dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True)) if sums else {}


def total(terms: Iterable[int]) -> int:
    return sum(terms) % 2**64


def _sum(data: torch.Tensor, offsets: tuple[int, ...], rounded: bool) -> torch.Tensor:
    if data.numel() > _MOST_ELEMENTS:
        dim = max(range(data.dim()), key=data.size)
        first, second = data.tensor_split(2, dim)
        later = (*offsets[:dim], offsets[dim] + first.size(dim), *offsets[dim + 1 :])
        return _sum(first, offsets, rounded) + _sum(second, later, rounded)
    if data.is_floating_point():
        data = (data.bfloat16() if rounded else data).float().view(torch.int32)
    for dim in reversed(range(data.dim())):
        data = (data * _factors(dim, offsets[dim], data.size(dim), data.device)).sum(dim)
    return data.long()


def _factors(dim: int, start: int, length: int, device: torch.device) -> torch.Tensor:
    first = (dim << 48) + start + 1
    values = torch.arange(first, first + length, device=device)
    for mixer in _MIXERS:
        values *= mixer
        values ^= values >> 29
    return values | 1
