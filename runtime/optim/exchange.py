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
    jobs: Sequence[MatrixTask],
    part_of: Callable[[Matrix], torch.Tensor],
    transform: Callable[[torch.Tensor], torch.Tensor],
    dtype: torch.dtype,
    mesh: Mesh,
) -> Iterator[tuple[Matrix, torch.Tensor]]:
    """Runs one round, and yields this rank's contiguous part of `transform(matrix)` for each of its jobs.

    Takes at most one message each way between two ranks for the parts, and one for the results.
    """
    me = mesh.rank
    owned = [job for job in jobs if job.owner == me]
    others = [job for job in jobs if job.owner != me and me in job.holders]
    sent: defaultdict[int, list[_Piece]] = defaultdict(list)
    expected: defaultdict[int, list[_Piece]] = defaultdict(list)

    for job in others:
        if me in job.sources:
            sent[job.owner].append((job.matrix, job.holders[me]))
    for job in owned:
        for rank in set(job.sources) - {me}:
            expected[rank].append((job.matrix, job.holders[rank]))
    pieces = _swap(sent, expected, lambda matrix, _: part_of(matrix).to(mesh.device, dtype), dtype, mesh)

    results = {}
    for job in owned:
        whole = torch.empty(job.matrix.shape, dtype=dtype, device=mesh.device)
        for rank in job.sources:
            part = job.holders[rank]
            part.write(whole, part_of(job.matrix) if rank == me else pieces.pop((job.matrix, part)))
        results[job.matrix] = transform(whole.flatten(1)).reshape(job.matrix.shape)

    sent.clear()
    expected.clear()
    for job in owned:
        for rank in job.holders.keys() - {me}:
            sent[rank].append((job.matrix, job.holders[rank]))
    for job in others:
        expected[job.owner].append((job.matrix, job.holders[me]))
    pieces = _swap(sent, expected, lambda matrix, part: part.take(results[matrix]), dtype, mesh)

    # Kernels round differently on strided data, and copies of a weight must stay bit-identical.
    yield from ((job.matrix, job.holders[me].take(results[job.matrix])) for job in owned)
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
