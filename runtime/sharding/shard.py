"""The part of a parameter that one rank holds, and where its first values come from."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from stagecut.compiler.model.placement import ParameterInfo
from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import local_of
from stagecut.runtime.sharding.regions import Region, Selection


@dataclass(frozen=True)
class Shard:
    info: ParameterInfo
    #: What the optimizer gets. Its local data, gradient and optimizer state all cover `held`.
    parameter: nn.Parameter
    held: Selection
    #: Over all ranks, these cover each parameter exactly once. None if all that it holds is a copy.
    owned: Selection | None

    def owned_views(self, tensor: torch.Tensor) -> list[tuple[Region, torch.Tensor]]:
        """The owned boxes of the parameter, or of a tensor that is divided like it."""
        return [] if self.owned is None else list(self.held.views(local_part(tensor), self.owned))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's data of a parameter, gradient or optimizer state, sharing its memory."""
    # Any operation on the DTensor itself takes many times as long.
    with no_subclass_torch_function():
        return (local_of(tensor) if isinstance(tensor, DTensor) else tensor).detach()


class WeightSource(Protocol):
    """Fills a model that has no weights. Any rank may ask for any part; nothing here communicates."""

    def read_into(self, name: str, held: Selection, out: torch.Tensor) -> None:
        """Writes that part of the parameter into `out`, converting dtype and device."""

    def buffer(self, name: str) -> torch.Tensor:
        """The whole value of a buffer."""
