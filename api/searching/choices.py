"""What a search may choose, and the passes and target that a choice stands for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from stagecut.compiler.errors import StagecutError, require_choice, require_count
from stagecut.compiler.hardware.cluster import Cluster
from stagecut.compiler.rewrite.pass_manager import PassLike, pass_name
from stagecut.compiler.schedules import SCHEDULES, piece_stages_for
from stagecut.compiler.structure import map_tensors, tensors_in
from stagecut.compiler.target import MAX_MICROBATCHES, Target
from stagecut.passes import (
    BlockGrouping,
    ContextParallel,
    ExpertPartition,
    FusedLoss,
    FuseKernels,
    LeafFusion,
    Offload,
    StageAssignment,
    TensorParallel,
)

#: The facts that the searched passes give, and the keyword that fixes each.
_KEYWORDS = {name: name for name in ("tensor", "context", "experts", "stages")} | {"fused loss": "fused_loss"}
OFFLOADS = ("offload_optimizer", "offload_activations")
#: Schedules with their chunks, the simplest first.
_SHAPES = (("1f1b", 1), ("zb1p", 1), ("zbv", 2), ("interleaved", 2), ("interleaved", 4))


@dataclass(frozen=True, kw_only=True)
class Fixed:
    """What the user has settled. None leaves it to the search."""

    stages: int | None = None
    replicas: int | None = None
    tensor: int | None = None
    sequence: bool | None = None
    context: int | None = None
    experts: int | None = None
    zero: int | None = None
    rows: int | None = None
    microbatches: int | None = None
    schedule: str | None = None
    chunks: int | None = None
    fused_loss: bool | None = None
    offload_optimizer: bool | None = None
    offload_activations: bool | None = None

    def __post_init__(self) -> None:
        choices: dict[str, Sequence[object]] = {"zero": range(4), "schedule": ("auto", *SCHEDULES)}
        choices |= dict.fromkeys(("sequence", "fused_loss", *OFFLOADS), (False, True))
        for name, value in self.given().items():
            require_choice(name, value, choices[name]) if name in choices else require_count(name, value)
        if self.schedule == "auto":
            object.__setattr__(self, "schedule", None)
        if self.schedule and self.chunks:
            piece_stages_for(self.schedule, 1, self.chunks)

    def given(self) -> dict[str, Any]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}

    def allows(self, **values: object) -> bool:
        return all(getattr(self, name) in (None, value) for name, value in values.items())

    def shapes(self, stages: int) -> list[tuple[str, int]]:
        """The schedules worth trying, with their chunks."""
        shapes = [*_SHAPES]
        if self.schedule or self.chunks:
            shapes += [("gpipe", 1), ("dualpipev", 2)] * bool(self.schedule)
            shapes += [("interleaved", self.chunks)] if self.chunks and self.chunks not in (1, 2, 4) else []
        shapes = [each for each in shapes if self.allows(schedule=each[0], chunks=each[1])]
        return shapes[:1] if stages == 1 else shapes


class Choice(NamedTuple):
    """One layout."""

    stages: int
    replicas: int
    tensor: int
    context: int
    experts: int
    sequence: bool = False
    zero: int = 0
    rows: int = 1
    microbatches: int = 1
    schedule: str = "1f1b"
    chunks: int = 1
    fused_loss: bool = False
    offload_optimizer: bool = False
    offload_activations: bool = False

    @property
    def mesh(self) -> tuple[int, ...]:
        return self.stages, self.replicas, self.tensor, self.context, self.experts

    def passes(self, first: Sequence[PassLike], memory: int | None) -> list[PassLike]:
        """Those that divide the model go after the grouping, and so before any that wrap its blocks."""
        own: list[PassLike] = [FusedLoss()] if self.fused_loss else []
        own += [TensorParallel(self.tensor, self.sequence)] if self.tensor > 1 else []
        own += [ContextParallel(self.context)] if self.context > 1 else []
        groupings = [at for at, each in enumerate(first) if isinstance(each, BlockGrouping | FuseKernels)]
        at = max(groupings, default=len(first) - 1) + 1
        last: list[PassLike] = [ExpertPartition(self.experts)] if self.experts > 1 else []
        last += [Offload()] if self.offload_activations else []
        return [
            *first[:at],
            *own,
            *first[at:],
            *last,
            StageAssignment(self.stages, self.chunks, memory=memory),
        ]

    def target(self, cluster: Cluster, **job: Any) -> Target:
        own = {
            name: getattr(self, name) for name in ("microbatches", "schedule", "zero", "offload_optimizer")
        }
        return Target(cluster=cluster, **own, **job)

    def __str__(self) -> str:
        axes = [f"{name} {size}" for name, size in zip(self._fields, self.mesh, strict=False) if size > 1]
        text = ", ".join([*axes, f"zero {self.zero}", f"{self.microbatches} x {self.rows} rows"])
        if self.sequence:
            text = text.replace(f"tensor {self.tensor}", f"tensor {self.tensor} with sequence")
        if self.stages > 1:
            text += f", {self.schedule}" + f" x{self.chunks}" * (self.schedule == "interleaved")
        return text + "".join(
            f", {name.replace('_', ' ')}" for name in ("fused_loss", *OFFLOADS) if getattr(self, name)
        )


def first_passes(passes: Sequence[PassLike] | None) -> Sequence[PassLike]:
    if passes is None:
        return LeafFusion(), BlockGrouping(), FuseKernels()
    if not isinstance(passes, list | tuple):
        raise StagecutError(f"passes= is a {type(passes).__name__}. Pass a list, in the order to run them.")
    for each in passes:
        for fact in _KEYWORDS.keys() & set(getattr(each, "gives", ())):
            raise StagecutError(
                f"The passes hold {pass_name(each)}, but the search adds that itself. Take it out, and give "
                f"the option {_KEYWORDS[fact]} to fix it."
            )
    return passes


class Batches:
    """The ways to divide a step's rows, and a microbatch of any of those sizes."""

    def __init__(self, example: Any, global_batch: int) -> None:
        require_count("global_batch", global_batch)
        self._example, self.global_batch = example, global_batch
        lengths = [len(each) for each in tensors_in(example) if each.ndim]
        if not lengths or not lengths[0]:
            raise StagecutError("example= has no rows. Give one microbatch, with its rows in dimension 0.")
        #: Packed rows and images' patches, say, do not tell which row they belong to.
        self.only_rows = lengths[0] if len(set(lengths)) > 1 else None

    def row_counts(self, replicas: int, fixed: Fixed) -> list[int]:
        share, rest = divmod(self.global_batch, replicas)
        return [
            rows
            for rows in ([] if rest else divisors(share))
            if fixed.allows(rows=rows, microbatches=share // rows)
            and self.only_rows in (None, rows)
            and share // rows <= MAX_MICROBATCHES
        ]

    def microbatch(self, rows: int) -> Any:
        if self.only_rows:
            return self._example
        return map_tensors(
            lambda each: each[[row % len(each) for row in range(rows)]] if each.ndim else each, self._example
        )


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
