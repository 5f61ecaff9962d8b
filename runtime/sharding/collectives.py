"""The transfers behind sharding. Every rank of a group calls them with matching lists."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

#: Smaller tensors travel together in one copy; larger ones travel alone and in place.
_SMALL_BYTES = 1 << 20
_BUCKET_BYTES = 32 << 20
#: Small enough that a received chunk is still in the cache when it is added.
_CHUNK_BYTES = 2 << 20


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


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return tensors[0].reshape(-1) if len(tensors) == 1 else torch.cat([each.reshape(-1) for each in tensors])


def _spread(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    for tensor, values in zip(tensors, flat.split([each.numel() for each in tensors]), strict=True):
        if tensor.data_ptr() != values.data_ptr():
            tensor.copy_(values.view(tensor.shape))


def sum_in_place(tensors: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    """Leaves the same bits on every rank."""
    for indices in buckets(tensors):
        bucket = [tensors[index] for index in indices]
        flat = _joined(bucket)
        if flat.is_cpu and group.size() == 2:
            _exchange_and_add(flat, group)
        else:
            dist.all_reduce(flat, group=group)
        _spread(flat, bucket)


def _exchange_and_add(flat: torch.Tensor, group: dist.ProcessGroup) -> None:
    peer, chunks = 1 - group.rank(), flat.split(_CHUNK_BYTES // flat.itemsize)
    inbox = torch.empty_like(chunks[0])
    for chunk in chunks:
        received = inbox[: len(chunk)]
        for work in (group.recv([received], peer, 0), group.send([chunk], peer, 0)):
            work.wait()
        chunk.add_(received)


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
