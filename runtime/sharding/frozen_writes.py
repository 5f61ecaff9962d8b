"""Notices a loop that updates a weight without a master, as it would a teacher's moving average."""

import itertools
import operator
import warnings
from collections.abc import Sequence

import torch

from stagecut.compiler.private.tensors import version_of
from stagecut.runtime.sharding.held import Held

_SAMPLED = 256


class FrozenWrites:
    """A write through `.data` leaves no trace but the values, so it samples those, ever more rarely."""

    def __init__(self, members: Sequence[Held]) -> None:
        self._members, self._steps = members, 0
        self._versions: list[int] | None = None
        self._first: torch.Tensor | None = None
        self._arriving: tuple[torch.Tensor, torch.cuda.Event | None] | None = None

    def updated(self) -> set[Held]:
        """Those that need a master. It runs at the start of each step, and waits for no GPU."""
        if widened := {held for held in self._members if held.public.dtype != torch.bfloat16}:
            return widened
        versions = [version_of(held.public) for held in self._members]
        before, self._versions = self._versions or versions, versions
        written = list(itertools.compress(self._members, map(operator.ne, before, versions)))
        if written := written or self._sampled():
            warnings.warn(
                f"{written[0].shard.info.name} changes between steps, but has had no fp32 master, since it "
                "was frozen when the Pipeline was built. It gets one now, but its updates so far were "
                "rounded to bf16. Freeze such weights after building the Pipeline.",
                stacklevel=2,
            )
        return set(written)

    def _sampled(self) -> list[Held]:
        changed: list[Held] = []
        if self._arriving is not None and (self._arriving[1] is None or self._arriving[1].query()):
            bits, self._arriving = self._arriving[0], None
            if self._first is None:
                self._first = bits
            elif not torch.equal(bits, self._first):
                parts = (bits != self._first).split([_sample(held).nbytes for held in self._members])
                changed = [held for held, part in zip(self._members, parts, strict=True) if part.any()]
        self._steps += 1
        if self._members and self._arriving is None and self._steps.bit_count() == 1:
            bits = torch.cat([_sample(held) for held in self._members]).view(torch.uint8)
            self._arriving = bits.to("cpu", non_blocking=True), _event_after(bits)
        return changed


def _sample(held: Held) -> torch.Tensor:
    return held.local.flatten()[:_SAMPLED]


def _event_after(tensor: torch.Tensor) -> torch.cuda.Event | None:
    return torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
