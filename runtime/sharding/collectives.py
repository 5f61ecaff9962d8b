"""The transfers behind sharding. Every rank of a group calls them with matching lists."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist

from stagecut.compiler.execution.collectives import all_gather_into, reduce_scatter_into

#: Smaller tensors travel together in one copy; larger ones travel alone and in place.
_SMALL_BYTES = 1 << 20
_BATCH_BYTES = 32 << 20
_SUM_TAG, _GATHER_TAG = 1, 2


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor's memory. Backends move bytes of any dtype, but not every dtype."""
    assert tensor.is_contiguous()
    # A tensor of at most one element counts as contiguous whatever its stride, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Any tensor's elements in row-major order, on its device. A contiguous one is not copied."""
    return as_bytes(tensor.detach().resolve_conj().resolve_neg().contiguous())


def batched(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """The indices of tensors that travel together: one large tensor, or small ones of one dtype."""
    waiting: dict[torch.dtype, list[int]] = defaultdict(list)
    filled: dict[torch.dtype, int] = defaultdict(int)
    for index, tensor in enumerate(tensors):
        if tensor.nbytes >= _SMALL_BYTES:
            yield [index]
        elif tensor.nbytes:
            waiting[tensor.dtype].append(index)
            filled[tensor.dtype] += tensor.nbytes
            if filled[tensor.dtype] >= _BATCH_BYTES:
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
    for indices in batched(tensors):
        batch = [tensors[index] for index in indices]
        flat = joined(batch).contiguous()
        dist.all_reduce(flat, group=group)
        for tensor, summed in zip(batch, parts_of(flat, batch), strict=True):
            if tensor.data_ptr() != summed.data_ptr():
                tensor.copy_(summed)


def gather_rows(rows: torch.Tensor, group: dist.ProcessGroup) -> list[dist.Work]:
    """Starts filling each row from the rank of that number. This rank's row is already there."""
    parts = rows.view(torch.uint8)
    own = parts[group.rank()]
    if not rows.is_cpu:
        return [all_gather_into(parts.view(-1), own, group=group, async_op=True)]
    # Gloo's own all-gather and reduce-scatter take over twice as long as these messages.
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    receives = [group.recv([parts[peer]], peer, _GATHER_TAG) for peer in peers]
    return receives + [group.send([own], peer, _GATHER_TAG) for peer in peers]


def sum_rows(rows: torch.Tensor, group: dist.ProcessGroup) -> Callable[[], torch.Tensor]:
    """Starts summing each row onto the rank of that number. Calling the result waits for this rank's."""
    rank, size = group.rank(), group.size()
    if rows.is_cpu:
        peers = [(rank + distance) % size for distance in range(1, size)]
        total, *others = inbox = [rows.new_empty(rows.shape[1]) for _ in peers]
        works = [group.recv([room], peer, _SUM_TAG) for room, peer in zip(inbox, peers, strict=True)]
        works += [group.send([rows[peer]], peer, _SUM_TAG) for peer in peers]
        others.append(rows[rank])
    else:
        total, others = rows.new_empty(rows.shape[1]), []
        real = rows.dtype.to_real()  # NCCL has no complex numbers.
        works = [reduce_scatter_into(total.view(real), rows.view(-1).view(real), group=group, async_op=True)]

    def wait() -> torch.Tensor:
        wait_for(works)
        return functools.reduce(torch.Tensor.add_, others, total)

    return wait


def wait_for(works: Iterable[dist.Work]) -> None:
    for work in works:
        work.wait()


def broadcast(tensor: torch.Tensor, source_rank: int, group: dist.ProcessGroup | None) -> None:
    if group is None or tensor.numel() == 0:
        return
    dense = tensor.contiguous()
    dist.broadcast(as_bytes(dense), source_rank, group=group)
    if dense is not tensor:
        tensor.copy_(dense)
