"""Turns a batch into the work of one step, on which all ranks agree."""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.objective import plain_batch
from stagecut.compiler.program import Compilation
from stagecut.compiler.schedules import Link, parse_schedule
from stagecut.compiler.structure import map_tensors
from stagecut.runtime.agreement import AgreedError, combine, together
from stagecut.runtime.batches import Microbatch, Microbatches, batch_digest, digest, split_batch
from stagecut.runtime.mesh import Mesh
from stagecut.runtime.sharding.store import ParameterStore
from stagecut.runtime.variants import Variant, Variants

_NOT_LOWERED = -1


class Goal(enum.IntEnum):
    TRAIN_STEP = 0
    EVAL_STEP = 1
    FORWARD = 2


@dataclass
class Job:
    """One microbatch."""

    variant: Variant
    tensors: list[torch.Tensor]
    #: Its share of the step's loss. A filler has none: it only keeps this replica in step with the others.
    share: float


class StepPlanner:
    def __init__(self, compilation: Compilation, mesh: Mesh, store: ParameterStore) -> None:
        self._compilation, self._mesh, self._store = compilation, mesh, store
        self._variants = Variants(compilation, mesh, store)
        target = compilation.target
        self._fixed_count = (
            0 if isinstance(target.schedule, str) else parse_schedule(target.schedule).microbatches
        )
        self.microbatches = target.microbatches or self._fixed_count or mesh.stages
        self._frozen_here: frozenset[str] | None = None
        self._connected: set[tuple[Link, ...]] = set()

    def prepare(self, batch: Any, goal: Goal, scale: float) -> list[Job]:
        mesh = self._mesh
        frozen = frozenset(
            name for name, shard in self._store.shards.items() if not shard.parameter.requires_grad
        )

        with_loss = goal is not Goal.FORWARD

        def split() -> tuple[tuple[list[Microbatch], Hashable, list[Variant]], tuple[Any, ...]]:
            microbatches, mode = self._microbatches(batch, goal), self._variants.mode()
            known = [self._variants.find(each, with_loss, mode) for each in microbatches]
            identity = digest((batch_digest(batch), scale)) if mesh.pipeline_group else 0
            total, changed = sum(each.weight for each in microbatches), frozen != self._frozen_here
            found = list(filter(None, known))
            program = _digest_of(found) if all(known) else _NOT_LOWERED
            return (microbatches, mode, found), (identity, len(microbatches), total, changed, program)

        (microbatches, mode, variants), table = together(split, mesh.host_group)
        identities, counts, totals, changes, programs = zip(*table, strict=True)
        self._require_same(
            identities,
            "were given different batches or scales. The ranks of one pipeline must pass the same: shard "
            "the data by pipe.data_rank of pipe.data_size, not by rank, and shuffle it with one seed.",
        )
        if any(changes):
            self._agree_on_frozen(frozen)
        fillers = self._fillers(microbatches, counts, goal)

        def lower() -> tuple[list[Variant], int]:
            built = [self._variants.find_or_build(each, with_loss, mode) for each in microbatches + fillers]
            return built, _digest_of(built)

        if _NOT_LOWERED in programs or any(changes) or not all(counts):
            variants, digests = together(lower, mesh.host_group)
            programs = tuple(digests)
        else:
            variants += variants[-1:] * len(fillers)
        self._require_same(
            programs,
            "compiled different programs for this batch. Set modes, hooks and attributes of the model "
            "alike on every rank.",
        )
        self._connect(variants)
        total = sum(totals[: mesh.replicas])
        return [
            Job(variant, microbatch.tensors, microbatch.weight / total)
            for variant, microbatch in zip(variants, microbatches + fillers, strict=True)
        ]

    def _microbatches(self, batch: Any, goal: Goal) -> list[Microbatch]:
        compilation = self._compilation
        if goal is Goal.FORWARD:
            whole = batch if isinstance(batch, Microbatches) else [plain_batch(batch)]
            return [Microbatch(each, 1.0) for each in whole]
        microbatches = [
            Microbatch(each, weight)
            for each in split_batch(batch, self.microbatches)
            if (weight := compilation.objective.weight(compilation.model, each))
        ]
        if goal is Goal.TRAIN_STEP and 0 < self._fixed_count < len(microbatches):
            raise StagecutError(
                f"The step has {len(microbatches)} microbatches, but your schedule orders "
                f"{self._fixed_count}. Pass that many, or extend the schedule."
            )
        return microbatches

    def _connect(self, variants: list[Variant]) -> None:
        """Connects this host to those of the stages that it will exchange values with."""
        if new := {variant.links for variant in variants} - self._connected:
            mesh, stages = self._mesh, self._compilation.placement.piece_stages
            pairs = [{stages[link.source], stages[link.target]} for links in new for link in links]
            mesh.connect_hosts(mesh.rank_of(stage) for pair in pairs if mesh.stage in pair for stage in pair)
            self._connected |= new

    def _require_same(self, values: Sequence[int], complaint: str) -> None:
        for rank, value in enumerate(values):
            first = rank % self._mesh.replicas
            if value != values[first]:
                raise AgreedError(f"Ranks {first} and {rank} {complaint}")

    def _agree_on_frozen(self, frozen: frozenset[str]) -> None:
        everywhere, trained = combine(
            (frozen, frozenset(self._store.shards) - frozen),
            lambda ours, theirs: (ours[0] | theirs[0], ours[1] | theirs[1]),
            self._mesh.host_group,
        )
        if disputed := sorted(everywhere & trained):
            raise AgreedError(
                f"{disputed[0]} is frozen on some of the ranks that hold it and not on others. "
                "Set requires_grad alike on all of them."
            )
        self._compilation.skeleton.frozen, self._frozen_here = everywhere, frozen

    def _fillers(self, real: list[Microbatch], counts: Sequence[int], goal: Goal) -> list[Microbatch]:
        """Copies of a real microbatch. One without targets would not do: zero times its NaN is NaN."""
        lockstep = self._store.lockstep or self._mesh.expert_degree > 1
        wanted = max(counts) if lockstep else len(real)
        if wanted and goal is Goal.TRAIN_STEP:
            wanted = max(wanted, self._fixed_count)
        sample = real[-1].value if real else None
        if lockstep and wanted and not all(counts):
            lent = map_tensors(lambda tensor: tensor.to("cpu", copy=True), sample)
            offer = (self._mesh.rank if real else self._mesh.world_size, lent)
            _, first = combine(offer, partial(min, key=itemgetter(0)), self._mesh.host_group)
            sample = sample if real else first
        return [Microbatch(sample, 0.0) for _ in range(wanted - len(real))]


def _digest_of(variants: list[Variant]) -> int:
    return digest([variant.digest for variant in variants])
