"""The named axes along which a job's ranks are arranged."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from stagecut.compiler.errors import StagecutError, require_count

STAGE, DATA, CONTEXT, TENSOR = "stage", "data", "context", "tensor"
#: It divides `data`, and so adds no ranks.
EXPERT = "expert"
#: What `expert` leaves of `data`: the replicas that hold the same experts.
REPLICA = "replica"


@dataclass(frozen=True)
class Axis:
    """A dimension of the mesh. Its ranks run the same graph. `ir.add_axis` makes one."""

    name: str
    size: int

    def __str__(self) -> str:
        return self.name


class MeshError(StagecutError):
    """The number of processes does not fit the stages and the axes."""

    axes: tuple[Axis, ...] = ()


def with_axis(axes: Iterable[Axis], new: Axis) -> tuple[Axis, ...]:
    """The axes and `new`, outermost first. Those that talk most come last, where ranks are neighbours."""
    if not isinstance(new.name, str) or not new.name.isidentifier() or new.name in (STAGE, DATA, REPLICA):
        raise StagecutError(
            f"{new.name!r} cannot name a new axis. Use one word other than {STAGE}, {DATA} and {REPLICA}."
        )
    require_count("size", new.size)
    known = {axis.name: axis for axis in axes}
    if (old := known.setdefault(new.name, new)) != new:
        raise StagecutError(
            f"The axis {new.name} has size {old.size}, not {new.size}. Use that size, or another name."
        )
    places = {EXPERT: -1, CONTEXT: 1, TENSOR: 2}
    return tuple(sorted(known.values(), key=lambda axis: places.get(axis.name, 0)))


def added(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes that multiply the number of ranks."""
    return tuple(axis for axis in axes if axis.name != EXPERT)


def size_of(axes: Iterable[Axis], name: str) -> int:
    return next((axis.size for axis in axes if axis.name == name), 1)


def ranks_per_stage_replica(axes: Iterable[Axis]) -> int:
    """How many ranks run one stage for one replica."""
    return math.prod(axis.size for axis in added(axes))


@dataclass(frozen=True)
class MeshShape:
    """How many ranks lie along each axis."""

    stages: int
    replicas: int
    axes: tuple[Axis, ...] = ()

    @classmethod
    def of(cls, world_size: int, stages: int, axes: Iterable[Axis]) -> "MeshShape":
        """The ranks that stages and axes leave over are replicas. One process plans for one replica."""
        axes = tuple(axes)
        return cls(stages, max(1, world_size // (stages * ranks_per_stage_replica(axes))), axes)

    @property
    def sizes(self) -> dict[str, int]:
        """By name, outermost first. Their product is the world size."""
        own = {axis.name: axis.size for axis in added(self.axes) if axis.name not in (CONTEXT, TENSOR)}
        inner = {name: size_of(self.axes, name) for name in (CONTEXT, TENSOR)}
        return {STAGE: self.stages, DATA: self.replicas, **own, **inner}

    def size(self, axis: str) -> int:
        if axis == REPLICA:
            return max(1, self.replicas // self.size(EXPERT))
        # One process has one replica, whatever the expert degree.
        return min(self.replicas, size_of(self.axes, EXPERT)) if axis == EXPERT else self.sizes[axis]

    @property
    def ranks_per_stage(self) -> int:
        return self.replicas * ranks_per_stage_replica(self.axes)

    @property
    def zero_ranks(self) -> int:
        """How many ranks sum a weight's gradient, and divide its state under ZeRO."""
        return self.replicas * size_of(self.axes, CONTEXT)

    def require_fit(self, world_size: int) -> None:
        """One process runs any layout."""
        if world_size == 1:
            return
        stages, degree = self.stages, size_of(self.axes, EXPERT)
        least = stages * ranks_per_stage_replica(self.axes)
        others = "".join(f" x {axis.name} {axis.size}" for axis in added(self.axes) if axis.size > 1)
        if world_size % least:
            error = MeshError(
                f"{stages} stages{others} do not divide {world_size} processes. Start a multiple of {least} "
                f"processes, or change StageAssignment(stages=){' or the size of an axis' * bool(others)}."
            )
        elif self.replicas % degree:
            error = MeshError(
                f"Expert degree {degree} does not divide the {self.replicas} data replica(s) that "
                f"{world_size} processes give in {stages} stages{others}. Start a multiple of "
                f"{least * degree} processes, or change ExpertPartition(degree=)."
            )
        else:
            return
        error.axes = self.axes
        raise error
