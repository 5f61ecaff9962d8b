"""The transfers behind sharding. Every rank of a group calls them with matching lists."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

#: Smaller tensors travel together in one copy; larger ones travel alone and in place.
_SMALL_BYTES = 1 << 20
_BUCKET_BYTES = 32 << 20
_SUM_TAG, _GATHER_TAG = 1, 2
# Newer torch renamed these two, and warns at the old names.
_all_gather: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. Backends move bytes of any dtype, but not every dtype."""
    return tensor.view(-1).view(torch.uint8)


def buckets(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """The indices of tensors that travel together: one large tensor, or small ones of one dtype."""
    waiting: dict[torch.dtype, list[int]] = defaultdict(list)
    filled: dict[torch.dtype, int] = defaultdict(int)
    for index, tensor in enumerate(tensors):
        if tensor.nbytes >= _SMALL_BYTES:
            yield [index]
        elif tensor.nbytes:
            waiting[tensor.dtype].append(index)
            filled[tensor.dtype] += tensor.nbytes
            if filled[tensor.dtype] >= _BUCKET_BYTES:
                del filled[tensor.dtype]
                yield waiting.pop(tensor.dtype)
    yield from waiting.values()


def joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0].reshape(-1) if len(tensors) == 1 else torch.cat([each.reshape(-1) for each in tensors])


def parts_of(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Undoes `joined`, as views."""
    parts = flat.split([each.numel() for each in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def sum_in_place(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    """Leaves the same bits on every rank."""
    for indices in buckets(tensors):
        bucket = [tensors[index] for index in indices]
        flat = joined(bucket)
        # On two Gloo ranks 154 MB took 110 ms; exchanging and adding took 122 to 184 ms.
        dist.all_reduce(flat, group=group)
        for tensor, summed in zip(bucket, parts_of(flat, bucket), strict=True):
            if tensor.data_ptr() != summed.data_ptr():
                tensor.copy_(summed)


class _Transfers(dist.Work):
    """Several point-to-point transfers behind the one handle that FSDP2 waits on."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        while self._works:
            self._works.pop().wait()
        return True


def gather_rows(rows: torch.Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Starts filling each row from the rank of that number. This rank's row is already there."""
    own = rows[group.rank()]
    if not rows.is_cpu:
        return _all_gather(as_bytes(rows), as_bytes(own), group=group, async_op=True)
    # Gloo's own all-gather and reduce-scatter took 37 and 54 ms for 32 MB, against 14 and 23 ms.
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    receives = [group.recv([as_bytes(rows[peer])], peer, _GATHER_TAG) for peer in peers]
    return _Transfers(receives + [group.send([as_bytes(own)], peer, _GATHER_TAG) for peer in peers])


def sum_rows(rows: torch.Tensor, out: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Writes the sum over all ranks of the row with this rank's number into `out`."""
    if not rows.is_cpu:
        _reduce_scatter(out, rows.view(-1), group=group)
        return
    rank, size = group.rank(), group.size()
    inbox = torch.empty_like(out) if size > 2 else out
    for distance in range(1, size):
        received, target = out if distance == 1 else inbox, (rank + distance) % size
        receive = group.recv([received], (rank - distance) % size, _SUM_TAG)
        _Transfers([receive, group.send([rows[target]], target, _SUM_TAG)]).wait()
        out.add_(rows[rank] if distance == 1 else inbox)


def any_rank(flags: Sequence[bool], host_group: dist.ProcessGroup | None) -> list[bool]:
    if host_group is None or not flags:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    dist.all_reduce(votes, dist.ReduceOp.MAX, group=host_group)
    return votes.bool().tolist()


def broadcast(tensor: torch.Tensor, source_rank: int, group: dist.ProcessGroup | None) -> None:
    if group is None or tensor.numel() == 0:
        return
    dense = tensor.contiguous()
    dist.broadcast(as_bytes(dense), source_rank, group=group)
    if dense is not tensor:
        tensor.copy_(dense)
