"""Brings the parts of matrices to their owners, and the parts of the results back."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist

from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.optim.assignment import Matrix, MatrixTask
from stagecut.runtime.sharding.regions import Selection

_Piece = tuple[Matrix, Selection]


def transform_whole(
    tasks: Sequence[MatrixTask],
    part_of: Callable[[Matrix], torch.Tensor],
    transform: Callable[[torch.Tensor], torch.Tensor],
    dtype: torch.dtype,
    mesh: Mesh,
) -> Iterator[tuple[Matrix, torch.Tensor]]:
    """Runs one round, and yields this rank's contiguous part of `transform(matrix)` for each of its tasks.

    Takes at most one message each way between two ranks for the parts, and one for the results.
    """
    me = mesh.rank
    owned = [task for task in tasks if task.owner == me]
    others = [task for task in tasks if task.owner != me and me in task.holders]
    sent: defaultdict[int, list[_Piece]] = defaultdict(list)
    expected: defaultdict[int, list[_Piece]] = defaultdict(list)

    for task in others:
        if me in task.sources:
            sent[task.owner].append((task.matrix, task.holders[me]))
    for task in owned:
        for rank in set(task.sources) - {me}:
            expected[rank].append((task.matrix, task.holders[rank]))
    pieces = _swap(sent, expected, lambda matrix, _: part_of(matrix).to(mesh.device, dtype), dtype, mesh)

    results = {}
    for task in owned:
        whole = torch.empty(task.matrix.shape, dtype=dtype, device=mesh.device)
        for rank in task.sources:
            part = task.holders[rank]
            part.write(whole, part_of(task.matrix) if rank == me else pieces.pop((task.matrix, part)))
        results[task.matrix] = transform(whole.flatten(1)).reshape(task.matrix.shape)

    sent.clear()
    expected.clear()
    for task in owned:
        for rank in task.holders.keys() - {me}:
            sent[rank].append((task.matrix, task.holders[rank]))
    for task in others:
        expected[task.owner].append((task.matrix, task.holders[me]))
    pieces = _swap(sent, expected, lambda matrix, part: part.take(results[matrix]), dtype, mesh)

    # Kernels round differently on strided data, and copies of a weight must stay bit-identical.
    yield from ((task.matrix, task.holders[me].take(results[task.matrix])) for task in owned)
    yield from ((matrix, piece) for (matrix, _), piece in pieces.items())


def _swap(
    sent: Mapping[int, list[_Piece]],
    expected: Mapping[int, list[_Piece]],
    read: Callable[[Matrix, Selection], torch.Tensor],
    dtype: torch.dtype,
    mesh: Mesh,
) -> dict[_Piece, torch.Tensor]:
    """Point to point rather than all-to-all, so that replicas share one send buffer."""
    operations, received = [], {}
    for rank, pieces in sorted(expected.items()):
        sizes = [part.numel for _, part in pieces]
        message = torch.empty(sum(sizes), dtype=dtype, device=mesh.device)
        operations.append(dist.P2POp(dist.irecv, message, rank, mesh.world_group))
        for (matrix, part), flat in zip(pieces, message.split(sizes), strict=True):
            received[matrix, part] = flat.view(part.sizes)
    messages: dict[tuple[_Piece, ...], torch.Tensor] = {}
    for rank, pieces in sorted(sent.items()):
        content = tuple(pieces)
        if content not in messages:
            messages[content] = torch.cat([read(*piece).flatten() for piece in pieces])
        operations.append(dist.P2POp(dist.isend, messages[content], rank, mesh.world_group))
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
    return received
