"""Where the time of one step went, beside where the plan said it would."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stagecut.compiler.schedules import Costs, Kind, Simulation
from stagecut.runtime.step.stopwatch import Lap, Phase


class Profile:
    """`stages` has, for each stage, the `measured` and `predicted` seconds of each phase."""

    def __init__(
        self,
        laps: Sequence[Sequence[Lap]],
        piece_stages: Sequence[int],
        prediction: Simulation,
        costs: Costs,
        loss: torch.Tensor,
    ) -> None:
        self.loss, self._laps = loss, laps
        self.step_seconds = max(rank[-1].end for rank in laps)
        self.predicted_seconds = prediction.step_seconds
        count = max(piece_stages) + 1
        self._per_stage = max(1, len(laps) // count)
        self.stages = [
            {
                "measured": self._measured(stage, piece_stages),
                "predicted": _predicted(stage, prediction, costs),
            }
            for stage in range(count)
        ]

    def _measured(self, stage: int, piece_stages: Sequence[int]) -> dict[str, float]:
        """The mean over the stage's ranks. In one process, a stage is idle while the others run."""
        ranks = (
            self._laps if len(self._laps) == 1 else self._laps[stage * self._per_stage :][: self._per_stage]
        )
        seconds = {phase.value: 0.0 for phase in Phase}
        for lap in (lap for rank in ranks for lap in rank):
            is_own = lap.action is None or piece_stages[lap.action.piece] == stage
            seconds[(lap.phase if is_own else Phase.IDLE).value] += (lap.end - lap.start) / len(ranks)
        return seconds

    def __str__(self) -> str:
        lines = [
            f"step {self.step_seconds * 1e3:.1f} ms (predicted {self.predicted_seconds * 1e3:.1f} ms)",
            "stage" + "".join(f"{phase.value + ' ms':>22}" for phase in Phase),
        ]
        for index, stage in enumerate(self.stages):
            cells = [
                f"{stage['measured'][each] * 1e3:.1f} ({stage['predicted'][each] * 1e3:.1f})"
                for each in stage["measured"]
            ]
            lines.append(f"{index:>5}" + "".join(f"{cell:>22}" for cell in cells))
        return "\n".join(lines)

    __repr__ = __str__

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes all ranks' laps in Chrome's trace format, which Perfetto opens. Any rank can."""
        events: list[dict[str, Any]] = []
        for rank, laps in enumerate(self._laps):
            name = f"rank {rank} (stage {rank // self._per_stage})" if len(self._laps) > 1 else "all stages"
            events.append({"ph": "M", "name": "process_name", "pid": rank, "tid": 0, "args": {"name": name}})
            for lap in laps:
                # Whole microseconds, so that rounding cannot make neighbours overlap.
                start, end = round(lap.start * 1e6), round(lap.end * 1e6)
                name, kind = str(lap.action or lap.phase.value), lap.phase.value
                events.append(
                    {
                        "ph": "X",
                        "name": name,
                        "cat": kind,
                        "pid": rank,
                        "tid": 0,
                        "ts": start,
                        "dur": end - start,
                    }
                )
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


def _predicted(stage: int, prediction: Simulation, costs: Costs) -> dict[str, float]:
    seconds = {phase.value: 0.0 for phase in Phase}
    for span in prediction.timeline[stage]:
        seconds["forward" if span.action.kind is Kind.FORWARD else "backward"] += span.end - span.start
    seconds["reduce"] = costs.end_seconds[stage] if costs.end_seconds else 0.0
    seconds["idle"] = max(0.0, prediction.step_seconds - sum(seconds.values()))
    return seconds
