"""Splits one rank's step into laps, without making the host wait for the GPU."""

import enum
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from stagecut.compiler.schedules import Action


class Phase(enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    #: Packing and posting transfers. Waiting for one counts as idle.
    TRANSFER = "transfer"
    #: Summing gradients over replicas and tied copies, with the wait for the slowest of them.
    REDUCE = "reduce"
    IDLE = "idle"


#: Ends the current lap and begins one.
Mark = Callable[[Phase, Action | None], None]


class Lap(NamedTuple):
    phase: Phase
    action: Action | None
    start: float
    end: float


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[Phase, Action | None, Any]] = []
        self.mark(Phase.IDLE, None)

    def mark(self, phase: Phase, action: Action | None) -> None:
        now: Any = time.perf_counter()
        if self._on_gpu:
            now = torch.cuda.Event(enable_timing=True)
            now.record()
        self._marks.append((phase, action, now))

    def laps(self) -> list[Lap]:
        """Stops the watch. Times are seconds since it was made."""
        self.mark(Phase.IDLE, None)
        moments = [moment for _, _, moment in self._marks]
        if self._on_gpu:
            moments[-1].synchronize()
        seconds = [
            moments[0].elapsed_time(each) / 1e3 if self._on_gpu else each - moments[0] for each in moments
        ]
        return [
            Lap(phase, action, start, end)
            for (phase, action, _), start, end in zip(self._marks, seconds, seconds[1:], strict=False)
        ]
