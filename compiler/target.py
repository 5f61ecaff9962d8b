"""The job that a plan is made for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from stagecut.compiler.errors import StagecutError, require_choice, require_count
from stagecut.compiler.hardware.cluster import Cluster
from stagecut.compiler.hardware.machines import Machine
from stagecut.compiler.hardware.presets import MACHINES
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
    #: Keeps the master weights and the optimizer's state on the host, where it then steps.
    offload_optimizer: bool = False
    #: "cpu" or "cuda". `compile` turns "auto" into the one that `Pipeline` would take on this host.
    device: str = "auto"
    #: Pins the placement: what `plan.to_dict()` gave, the path of that as JSON, or a checkpoint's folder.
    plan: Any = None
    #: The machines whose rates to plan with. It sets `world_size` and `device`.
    cluster: Cluster | None = None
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
        require_choice("offload_optimizer", self.offload_optimizer, (False, True))
        require_choice("device", self.device, ("auto", "cpu", "cuda"))
        if self.plan is not None:
            object.__setattr__(self, "plan", read_plan(self.plan))
        if self.cluster is not None:
            self._follow_cluster(self.cluster)

    def _follow_cluster(self, cluster: Cluster) -> None:
        if not isinstance(cluster, Cluster):
            raise StagecutError(f"cluster={cluster!r} is not valid. Give a stagecut.Cluster(...).")
        for name, default in (("world_size", 1), ("device", "auto")):
            if getattr(self, name) not in (default, getattr(cluster, name)):
                raise StagecutError(
                    f"{name}={getattr(self, name)!r}, but {cluster} has {getattr(cluster, name)!r}. "
                    f"Leave {name}= out."
                )
            object.__setattr__(self, name, getattr(cluster, name))

    @property
    def machine(self) -> Machine:
        """The rates that costs are estimated for."""
        return self.cluster.machine if self.cluster else MACHINES[self.device]

    @property
    def steps_on_host(self) -> bool:
        """Whether the optimizer's tensors are apart from the device's. A CPU has only the one memory."""
        return self.offload_optimizer and self.device == "cuda"

    def _on(self, world_size: int, device: str, **options: Any) -> "Target":
        """For the job that really runs. It keeps the cluster's rates if it has that kind of device."""
        fits = self.cluster is not None and self.cluster.device == device
        cluster = self.cluster._with_ranks(world_size) if self.cluster and fits else None
        return replace(self, world_size=world_size, device=device, cluster=cluster, **options)
