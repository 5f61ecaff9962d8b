"""Moves regions of named tensors to and from storage. torch.distributed.checkpoint plans the reads."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from stagecut.runtime.checkpoint.codec import bytes_of
from stagecut.runtime.checkpoint.storage import Chunk, Reader, write_file
from stagecut.runtime.sharding.regions import Region
from stagecut.runtime.sharding.shard import Shard, local_part


@dataclass(frozen=True)
class Part:
    """A box of the tensor that is stored under `key`."""

    key: str
    data: torch.Tensor
    region: Region
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, key: str, tensor: torch.Tensor) -> "Part":
        # Writing to a detached sparse tensor would not reach the original.
        data = tensor.detach() if tensor.layout == torch.strided else tensor
        return cls(key, data, Region.whole(tuple(tensor.shape)), tuple(tensor.shape))

    @classmethod
    def shared(cls, prefix: str, tensor: torch.Tensor) -> "Part":
        """Named after its content, so that ranks with equal values store one copy."""
        digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(bytes_of(tensor))
        return cls.whole(f"{prefix}/{digest.hexdigest()[:32]}", tensor)

    @classmethod
    def held(cls, key: str, tensor: torch.Tensor, shard: Shard) -> list["Part"]:
        """To read into: all that this rank has of the parameter, or of a tensor that is divided like it."""
        return [cls(key, view, box, shard.info.shape) for box, view in shard.held.views(local_part(tensor))]

    @classmethod
    def owned(cls, key: str, tensor: torch.Tensor, shard: Shard) -> list["Part"]:
        """To write: what no other rank writes."""
        return [cls(key, view, box, shard.info.shape) for box, view in shard.owned_views(tensor)]

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.region.offsets), torch.Size(self.region.sizes))


def write_parts(
    parts: Iterable[Part], contents: Iterable[Iterable[memoryview]], data: Path, rank: int
) -> list[Chunk]:
    """Writes this rank's file from each part's bytes. Does not communicate."""
    extents = write_file(contents, data, rank)
    return [
        Chunk(part.key, str(part.data.dtype), part.shape, part.region.offsets, part.region.sizes, extent)
        for part, extent in zip(parts, extents, strict=True)
    ]


def read_parts(parts: Iterable[Part], reader: Reader) -> None:
    """Fills each part in place, however the stored tensor was divided. Does not communicate."""
    try:
        with _quiet_when_alone():
            dcp.load({}, storage_reader=reader, planner=_LoadPlanner(parts, reader), no_dist=True)
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None


def read_whole(key: str, reader: Reader) -> torch.Tensor:
    stored = reader.tensors[key]
    tensor = torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")
    read_parts([Part.whole(key, tensor)], reader)
    return tensor


@contextlib.contextmanager
def _quiet_when_alone() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, parts: Iterable[Part], reader: Reader) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._parts = {(part.key, part.region.offsets): part for part in parts if part.region.numel}
        self._stored = reader.tensors

    def create_local_plan(self) -> dcp.LoadPlan:
        items = []
        for (key, _), part in self._parts.items():
            items += create_read_items_for_chunk_list(key, self._stored[key], [part.chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._parts[index.fqn, tuple(index.offset or ())].data
