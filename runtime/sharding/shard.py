"""The part of a parameter that one rank holds, and where its first values come from."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagecut.compiler.model.placement import ParameterInfo
from stagecut.compiler.private.tensors import local_of


@dataclass(frozen=True)
class Region:
    """A box inside a tensor of the original shape. It may be empty."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)


@dataclass(frozen=True)
class Shard:
    info: ParameterInfo
    #: What the optimizer gets. Its local data, gradient and optimizer state all cover `region`.
    parameter: nn.Parameter
    region: Region
    #: Over all ranks, the primary shards cover each parameter exactly once; the others are copies.
    primary: bool


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's data of a parameter, gradient or optimizer state, sharing its memory."""
    # Any operation on the DTensor itself takes many times as long.
    return (local_of(tensor) if isinstance(tensor, DTensor) else tensor).detach()


class WeightSource(Protocol):
    """Fills a model that has no weights. Any rank may ask for any region; nothing here communicates."""

    def read_into(self, name: str, region: Region, out: torch.Tensor) -> None:
        """Writes that region of the parameter into `out`, converting dtype and device."""

    def buffer(self, name: str) -> torch.Tensor:
        """The whole value of a buffer."""
