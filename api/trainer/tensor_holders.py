"""Holders that watch a tensor, or this rank's part of a weight or a gradient."""

from collections.abc import Collection
from typing import Any

import torch

from stagecut.compiler.private.dispatch import no_subclass_torch_function
from stagecut.compiler.private.tensors import storage_id, version_of
from stagecut.compiler.python_state.holders import WHOLE, Holder
from stagecut.runtime.sharding.collectives import flat_bytes
from stagecut.runtime.sharding.shard import local_part
from stagecut.runtime.sharding.whole_weights import checksum


def own_part(tensor: torch.Tensor) -> torch.Tensor:
    with no_subclass_torch_function():
        return local_part(tensor)


class Version(Holder):
    """Only tells that a tensor has been written to."""

    def read(self) -> Any:
        return version_of(self.value)

    def write(self, state: Any, keys: Collection[Any]) -> None:
        pass


class Contents(Holder):
    """A tensor's version would not show what `.data`, numpy or a batch norm writes."""

    def changed(self, old: Any, new: Any) -> Collection[Any]:
        return () if old.shape == new.shape and flat_bytes(old).equal(flat_bytes(new)) else WHOLE

    def trace(self) -> tuple[int, int]:
        """Its version, and which memory it has."""
        with no_subclass_torch_function():
            return version_of(self.value), storage_id(local_part(self.value))


class Values(Contents):
    def read(self) -> Any:
        return own_part(self.value).clone()

    def write(self, state: Any, keys: Collection[Any]) -> None:
        own = own_part(self.value)
        if own.shape == state.shape and 0 not in own.stride():
            own.data.copy_(state)
        else:
            self.value.data = state.clone()


class Checksum(Contents):
    """Takes next to no memory, and cannot put the old values back."""

    def read(self) -> Any:
        own = own_part(self.value)
        own = own.coalesce().values() if own.is_sparse else own
        return checksum(flat_bytes(own).view(own.real.dtype))
