"""Copies a rank's part of a checkpoint to the host, so that training can go on while it is written."""

from collections.abc import Iterable

import torch

from stagecut.runtime.checkpoint.codec import bytes_of
from stagecut.runtime.sharding.collectives import flat_bytes

#: A power of two, since torch rounds pinned memory up to one.
_BLOCK_BYTES = 1 << 26


class SnapshotMemory:
    """Each snapshot overwrites the one before: new memory takes longer to map and pin than to fill."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._blocks: list[torch.Tensor] = []

    def copy(self, tensors: Iterable[torch.Tensor]) -> list[list[memoryview]]:
        """Each tensor's bytes, in runs. Reading them needs nothing of the device."""
        copies, used = [], 0
        for tensor in tensors:
            rest, runs = flat_bytes(tensor), []
            while len(rest):
                room = self._room(used)[: len(rest)]
                room.copy_(rest[: len(room)], non_blocking=True)
                runs.append(bytes_of(room))
                rest, used = rest[len(room) :], used + len(room)
            copies.append(runs)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return copies

    def _room(self, used: int) -> torch.Tensor:
        block, start = divmod(used, _BLOCK_BYTES)
        if block == len(self._blocks):
            pinned = self._device.type == "cuda"
            self._blocks.append(torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pinned))
        return self._blocks[block][start:]
