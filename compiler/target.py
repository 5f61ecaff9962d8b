"""The job that a plan is made for."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stagecut.compiler.errors import require_choice, require_count
from stagecut.compiler.plan_file import read_plan
from stagecut.compiler.schedules import SCHEDULES

MAX_MICROBATCHES = 4096


class Measuring(NamedTuple):
    """What a starting job lends to `balance="measured"`."""

    #: The runtime's class that splits a backward.
    weight_gradients: Callable[..., Any] | None = None
    #: Each group's times, if another rank has measured them.
    seconds: tuple[Any, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Target:
    """What to plan for. `Pipeline` plans again with the real values."""

    world_size: int = 1
    #: None is as many as there are stages.
    microbatches: int | None = None
    #: A name, or an order of your own: one string of actions for each stage.
    schedule: Any = "auto"
    zero: int = 0
    precision: str | None = None
    optimizer: str = "adamw"
    #: "cpu" or "cuda". `compile` turns "auto" into the one that `Pipeline` would take on this host.
    device: str = "auto"
    #: Pins the placement: what `plan.to_dict()` gave, the path of that as JSON, or a checkpoint's folder.
    plan: Any = None
    _measuring: Measuring = field(default=Measuring(), repr=False, compare=False)

    def __post_init__(self) -> None:
        require_count("world_size", self.world_size)
        if self.microbatches is not None:
            require_count("microbatches", self.microbatches, MAX_MICROBATCHES)
        if isinstance(self.schedule, list | tuple):
            object.__setattr__(self, "schedule", tuple(self.schedule))
        else:
            require_choice("schedule", self.schedule, ("auto", *SCHEDULES))
        require_choice("zero", self.zero, (0, 1, 2, 3))
        require_choice("precision", self.precision, (None, "bf16"))
        require_choice("optimizer", self.optimizer, ("adamw", "muon", "sgd"))
        require_choice("device", self.device, ("auto", "cpu", "cuda"))
        if self.plan is not None:
            object.__setattr__(self, "plan", read_plan(self.plan))
