"""Notices a loop that updates a weight without a master, as it would a teacher's moving average."""

import warnings
from collections.abc import Sequence

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.sharding.held import Held

_SAMPLED = 256
_FIX = "To give it an fp32 master, freeze it after building the Pipeline."


class FrozenWrites:
    """A write through `.data` leaves no trace but the values, so it samples those, ever more rarely."""

    def __init__(self, members: Sequence[Held]) -> None:
        self._members, self._steps = members, 0
        self._first: torch.Tensor | None = None
        self._arriving: tuple[torch.Tensor, torch.cuda.Event | None] | None = None

    def check(self) -> None:
        """Runs at the start of each step, and waits for no GPU."""
        for held in self._members:
            if held.public.dtype != torch.bfloat16:
                raise StagecutError(
                    f"{held.shard.info.name} is kept in bf16 alone, since it was frozen when the Pipeline "
                    f"was built, but it has been given {held.public.dtype} data. {_FIX}"
                )
        if self._arriving is not None and (self._arriving[1] is None or self._arriving[1].query()):
            self._compare(self._arriving[0])
        self._steps += 1
        if self._members and self._arriving is None and self._steps.bit_count() == 1:
            bits = torch.cat([_sample(held) for held in self._members]).view(torch.uint8)
            self._arriving = bits.to("cpu", non_blocking=True), _event_after(bits)

    def _compare(self, bits: torch.Tensor) -> None:
        self._arriving = None
        if self._first is None:
            self._first = bits
        elif not torch.equal(bits, self._first):
            parts = (bits != self._first).split([_sample(held).nbytes for held in self._members])
            held = next(held for held, part in zip(self._members, parts, strict=True) if part.any())
            self._members = []
            warnings.warn(
                f"{held.shard.info.name} changes between steps, but is kept in bf16 alone, since it was "
                f"frozen when the Pipeline was built. Small updates to it are lost in rounding. {_FIX}",
                stacklevel=2,
            )


def _sample(held: Held) -> torch.Tensor:
    return held.local.flatten()[:_SAMPLED]


def _event_after(tensor: torch.Tensor) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
