"""A checkpoint's tensors: one file of raw bytes for each rank, with checksums, and metadata as JSON.

torch's own file storage pickles its metadata and has no checksums, and its save connects rank 0 to all.
"""

import math
import os
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.checkpoint.codec import DTYPES, bytes_of
from stagecut.runtime.checkpoint.folder import damaged, rank_file

_BLOCK_BYTES = 1 << 24


class Extent(NamedTuple):
    """Where a chunk's bytes are."""

    rank: int
    start: int
    length: int
    crc32: int


class Chunk(NamedTuple):
    """A region that a rank has written of the tensor under `key`."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    extent: Extent


def write_file(contents: Iterable[Iterable[memoryview]], data: Path, rank: int) -> list[Extent]:
    """`contents` has each chunk's bytes, in runs."""
    if not data.is_dir():
        raise StagecutError(
            f"{data}, which rank 0 made, is not visible here. "
            "Pass the same folder on every rank, on a file system that they share."
        )
    extents = []
    with rank_file(data, rank).open("wb") as file:
        for runs in contents:
            start, crc32 = file.tell(), 0
            for run in runs:
                crc32 = zlib.crc32(run, crc32)
                file.write(run)
            extents.append(Extent(rank, start, file.tell() - start, crc32))
        file.flush()
        os.fsync(file.fileno())
    return extents


def describe_tensors(chunks: Iterable[Chunk]) -> dict[str, Any]:
    """What `Reader` needs to know of all ranks' chunks, as JSON."""
    tensors: dict[str, Any] = {}
    for chunk in chunks:
        entry = tensors.setdefault(chunk.key, {"dtype": chunk.dtype, "shape": chunk.shape, "chunks": []})
        entry["chunks"].append([chunk.offsets, chunk.sizes, chunk.extent])
    for key, entry in tensors.items():
        covered, whole = sum(math.prod(sizes) for _, sizes, _ in entry["chunks"]), math.prod(entry["shape"])
        if covered != whole:
            raise StagecutError(
                f"The ranks hold {covered} of the {whole} elements of {key}. "
                "Give every rank's optimizer all of that rank's parameters, and step them together."
            )
    return tensors


class Reader(dcp.StorageReader):
    def __init__(self, data: Path, tensors: dict[str, Any]) -> None:
        self.data = data
        self.tensors: dict[str, dcp.TensorStorageMetadata] = {}
        self._extents: dict[str, list[Extent]] = {}
        for key, entry in tensors.items():
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                for offsets, sizes, _ in entry["chunks"]
            ]
            properties = TensorProperties(DTYPES[entry["dtype"]])
            self.tensors[key] = dcp.TensorStorageMetadata(properties, torch.Size(entry["shape"]), chunks)
            self._extents[key] = [Extent(*extent) for _, _, extent in entry["chunks"]]

    def verify(self, rank: int, world_size: int) -> None:
        """Checks the size of every file, and this rank's equal share of the bytes."""
        extents = sorted(extent for of_tensor in self._extents.values() for extent in of_tensor)
        sizes: Counter[int] = Counter()
        for extent in extents:
            sizes[extent.rank] += extent.length
        for writer, size in sizes.items():
            path = rank_file(self.data, writer)
            if not path.is_file():
                raise damaged(path, "is missing")
            if path.stat().st_size != size:
                raise damaged(path, f"has {path.stat().st_size} bytes instead of {size}")
        passed, total = 0, sizes.total()
        for extent in extents:
            if passed * world_size // total == rank:
                self._verify_extent(extent)
            passed += extent.length

    def _verify_extent(self, extent: Extent) -> None:
        path, crc32 = rank_file(self.data, extent.rank), 0
        with path.open("rb") as file:
            file.seek(extent.start)
            for done in range(0, extent.length, _BLOCK_BYTES):
                crc32 = zlib.crc32(file.read(min(_BLOCK_BYTES, extent.length - done)), crc32)
        if crc32 != extent.crc32:
            raise damaged(path, "does not match its checksum")

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata(dict(self.tensors))

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            target = planner.resolve_tensor(item)
            target.copy_(self._read(item))
            planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _read(self, item: dcp.ReadItem) -> torch.Tensor:
        """Reads only the rows of the chunk that the item overlaps."""
        key, position = item.storage_index.fqn, cast(int, item.storage_index.index)
        stored, extent = self.tensors[key], self._extents[key][position]
        row_shape = stored.chunks[position].sizes[1:]
        rows = torch.empty(item.lengths[:1] + row_shape, dtype=stored.properties.dtype, device="cpu")
        first_row = item.storage_offsets[0] if item.lengths else 0
        path = rank_file(self.data, extent.rank)
        with path.open("rb") as file:
            file.seek(extent.start + first_row * math.prod(row_shape) * rows.element_size())
            if file.readinto(bytes_of(rows)) != rows.nbytes:
                raise damaged(path, "was cut short while it was being read")
        for dim in range(1, rows.dim()):
            rows = rows.narrow(dim, item.storage_offsets[dim], item.lengths[dim])
        return rows
