"""Turns a batch into the work of one step, on which all ranks agree."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from stagecut.compiler.errors import LoweringError, StagecutError
from stagecut.compiler.execution.environment import Environment
from stagecut.compiler.model.objective import plain_batch
from stagecut.compiler.program import Compilation
from stagecut.compiler.schedules import Link, parse_schedule
from stagecut.compiler.structure import map_tensors
from stagecut.runtime.batches import Microbatch, Microbatches, batch_digest, digest, split_batch
from stagecut.runtime.job.agreement import AgreedError, combine, together
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.programs.choice import Choice
from stagecut.runtime.programs.lasting_tensors import WrittenTensors, tensors_of
from stagecut.runtime.programs.variants import Variant, Variants
from stagecut.runtime.sharding.store import ParameterStore
from stagecut.runtime.step.call import Call, Gradient, Observer
from stagecut.runtime.step.collective_order import Orders, require_same_order
from stagecut.runtime.step.item_counts import Stated, share_out, stated_in, with_count_as_input
from stagecut.runtime.step.routes import Route, Routes

_DIFFERENT_PROGRAMS = (
    "compiled different programs for this batch. Set modes, hooks and attributes of the model "
    "alike on every rank, and seed the generators that forward draws from alike on the ranks of a pipeline. "
    "A block that counts its own calls does so on one rank: set such a counter from the training loop."
)
_WAS_SPLIT = (
    "The microbatch is a part of your batch, whose tensors were split evenly along dimension 0. If that "
    "parts a row from what belongs to it, such as its images, pass stagecut.Microbatches([...])."
)
_Work = dict[Microbatch, Variant]


class Goal(enum.IntEnum):
    TRAIN_STEP = 0
    EVAL_STEP = 1
    FORWARD = 2


@dataclass
class MicrobatchRun:
    """One microbatch with its program."""

    variant: Variant
    tensors: list[torch.Tensor]
    #: Its share of the step's loss. A filler has none: it only keeps this replica in step with the others.
    share: float
    #: Under a `Call`: the gradients of its results, the seed of its draws, and who follows it.
    gradients: Sequence[Gradient] | None = None
    seed: int | None = None
    observer: Observer = field(default_factory=Observer)


class _Tally(NamedTuple):
    """What a rank tells the others of its microbatches that have targets."""

    size: int
    weight: float
    program: int
    item_counts: Stated
    routes: frozenset[int]
    collectives: Orders
    reports: bool
    writes_tensors: bool


class StepPlanner:
    def __init__(
        self, compilation: Compilation, mesh: Mesh, store: ParameterStore, environment: Environment
    ) -> None:
        self._compilation, self._mesh, self._store = compilation, mesh, store
        self._variants = Variants(compilation, mesh, store, environment)
        self._routes = Routes(mesh, compilation.placement)
        target = compilation.target
        self._fixed_count = (
            0 if isinstance(target.schedule, str) else parse_schedule(target.schedule).microbatches
        )
        self.microbatches = target.microbatches or self._fixed_count or mesh.stages
        self._frozen_here: frozenset[str] | None = None
        #: Whether any replica reports a metric in the step that was prepared last.
        self.reports = False
        self._writes_tensors = False
        self._lasting = {at: each.shape for at, each in tensors_of(compilation.skeleton.modules).items()}
        self._connected: set[tuple[Link, ...]] = set()

    def prepare(self, batch: Any, goal: Goal, scale: float) -> list[MicrobatchRun]:
        with_loss = batch.with_loss if isinstance(batch, Call) else goal is not Goal.FORWARD
        with Choice(self._variants, with_loss) as choice:
            runs = self._prepare(batch, goal, scale, choice)
            if isinstance(batch, Call):
                batch.observer.rehearsed([run.variant for run in runs], choice.changes())
                choice.is_muted = batch.observer.is_repeat
        #: Goes around the step that was prepared last.
        self.audited = choice.audited
        if isinstance(batch, Call):
            for index, gradients in enumerate(batch.gradients_for([run.variant for run in runs])):
                runs[index].gradients, runs[index].observer = gradients, batch.observer
                runs[index].seed = digest((batch.seed, self._mesh.data_rank, index))
        return runs

    def written_tensors(self, runs: list[MicrobatchRun]) -> WrittenTensors | None:
        """For the step that was prepared last, if another stage may have to learn of any."""
        if not (self._writes_tensors and self._mesh.pipeline_group):
            return None
        foreseen = {name for run in runs for name in run.variant.state_here}
        by_value = {name for run in runs for name in run.variant.check.parties.written_unseen}
        outside = [
            each for run in runs for each in run.variant.check.uses.written_outside(run.variant.values)
        ]
        return WrittenTensors(
            self._compilation.skeleton.modules, self._mesh, self._lasting, foreseen, by_value, outside
        )

    def _prepare(self, batch: Any, goal: Goal, scale: float, choice: Choice) -> list[MicrobatchRun]:
        mesh = self._mesh
        frozen = frozenset(
            name for name, shard in self._store.shards.items() if not shard.parameter.requires_grad
        )

        def split() -> tuple[tuple[list[Microbatch], _Work | None], tuple[Any, ...]]:
            microbatches = self._microbatches(batch, goal)
            known = choice.known(microbatches)
            identity = digest((batch_digest(batch), scale)) if mesh.world_size > mesh.replicas else 0
            work, tally = (None, None) if known is None else weigh(microbatches, known)
            changed = self._store.lacks_masters() or frozen != self._frozen_here
            return (microbatches, work), (identity, changed, tally)

        def weigh(microbatches: list[Microbatch], variants: list[Variant]) -> tuple[_Work, _Tally]:
            work = self._with_targets(microbatches, variants, goal)
            stated = stated_in(_by_item_count(batch, work))
            weight, routes = sum(each.weight for each in work), frozenset(self._routes_of(work.values()))
            orders = [each.collective_digests for each in work.values()]
            reports = any(each.reports for each in work.values())
            writes = any(each.may_write_tensors for each in work.values())
            program = _digest_of(work.values())
            return work, _Tally(len(work), weight, program, stated, routes, orders, reports, writes)

        def lower() -> tuple[_Work, _Tally]:
            try:
                return weigh(microbatches, choice.built(microbatches))
            except LoweringError as error:
                is_split = not isinstance(batch, Microbatches) and len(microbatches) > 1
                if is_split and error.__cause__:
                    raise LoweringError(f"{error} {_WAS_SPLIT}") from error.__cause__
                raise

        found, table = together(split, mesh.host_group)
        microbatches, work = found
        identities, changes, tallies = zip(*table, strict=True)
        self._require_same(
            identities,
            "were given different batches or scales. The ranks of one pipeline must pass the same: shard "
            "the data by pipe.data_rank of pipe.data_size, not by rank, and shuffle it with one seed.",
        )
        if any(changes):
            self._agree_on_frozen(frozen)
            self._store.add_masters()
        if work is None or None in tallies or any(changes):
            work, counted = together(lower, mesh.host_group)
            tallies = tuple(counted)
        sizes, weights, programs, item_counts, routes, orders, reports, writes = zip(*tallies, strict=True)
        self.reports, self._writes_tensors = any(reports), any(writes)
        self._require_same(list(zip(programs, weights, strict=True)), _DIFFERENT_PROGRAMS)
        require_same_order(mesh, orders, list(work.values()))
        total = sum(weight for rank, weight in enumerate(weights) if mesh.lead_of(rank) == rank)
        recounted = share_out(_by_item_count(batch, work), item_counts, total)
        fillers = self._fillers(list(work), sizes, goal)
        everything, variants = [*work, *fillers], list(work.values())
        variants += variants[-1:] * len(fillers)
        if recounted or not all(sizes):
            # A guard may read the count, and a filler may be another replica's microbatch.
            variants, answers = together(
                lambda: (built := choice.built(everything), (_digest_of(built), set(self._routes_of(built)))),
                mesh.host_group,
            )
            digests, routes = zip(*answers, strict=True)
            self._require_same(digests, _DIFFERENT_PROGRAMS)
        self._connect(variants)
        if self._store.divides.gradients:
            self._store.follow(self._routes.common(self._routes_of(variants), frozenset().union(*routes)))
        return [
            MicrobatchRun(variant, microbatch.tensors, microbatch.weight / total)
            for variant, microbatch in zip(variants, everything, strict=True)
        ]

    def _microbatches(self, batch: Any, goal: Goal) -> list[Microbatch]:
        objective, model = self._compilation.objective, self._compilation.model
        if goal is Goal.FORWARD or isinstance(batch, Call):
            whole = batch if isinstance(batch, Microbatches) else [plain_batch(batch)]
            return [Microbatch(each, 1.0) for each in whole]
        by_row = (
            objective.conventions.lengths_by_row(model, dict(batch)) if isinstance(batch, Mapping) else {}
        )
        return [
            with_count_as_input(each, objective.by_name(model, each), weight)
            for each in split_batch(batch, self.microbatches, by_row)
            if (weight := objective.known_weight(model, each)) != 0
        ]

    def _with_targets(self, microbatches: list[Microbatch], variants: list[Variant], goal: Goal) -> _Work:
        """Counts the targets where only lowering could tell how, and leaves out microbatches with none."""
        objective, model = self._compilation.objective, self._compilation.model
        work = dict(zip(microbatches, variants, strict=True))
        for each, variant in work.items():
            if not each.is_weighed:
                count = variant.count_targets(each.tensors)
                each.weight = objective.default_weight(model, each.value) if count is None else count
        work = {each: variant for each, variant in work.items() if each.weight}
        if goal is Goal.TRAIN_STEP and 0 < self._fixed_count < len(work):
            raise StagecutError(
                f"The step has {len(work)} microbatches, but your schedule orders "
                f"{self._fixed_count}. Pass that many, or extend the schedule."
            )
        return work

    def _routes_of(self, variants: Iterable[Variant]) -> dict[int, Route]:
        return {each.route_digest: each.route for each in variants if self._store.divides.gradients}

    def _connect(self, variants: list[Variant]) -> None:
        """Connects this host to those of the stages that it will exchange values with."""
        if new := {variant.links for variant in variants} - self._connected:
            mesh, stages = self._mesh, self._compilation.placement.piece_stages
            pairs = [{stages[link.source], stages[link.target]} for links in new for link in links]
            mesh.connect_hosts(mesh.rank_of(stage) for pair in pairs if mesh.stage in pair for stage in pair)
            self._connected |= new

    def _require_same(self, values: Sequence[object], complaint: str) -> None:
        for rank, value in enumerate(values):
            first = self._mesh.lead_of(rank)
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
        needs_equal_counts = self._store.divides.gradients or self._mesh.expert_degree > 1
        wanted = max(counts) if needs_equal_counts else len(real)
        if wanted and goal is Goal.TRAIN_STEP:
            wanted = max(wanted, self._fixed_count)
        sample = real[-1].value if real else None
        if needs_equal_counts and wanted and not all(counts):
            lent = map_tensors(lambda tensor: tensor.to("cpu", copy=True), sample)
            offer = (self._mesh.rank if real else self._mesh.world_size, lent)
            _, first = combine(offer, partial(min, key=itemgetter(0)), self._mesh.host_group)
            sample = sample if real else first
        return [Microbatch(sample, 0.0) for _ in range(wanted - len(real))]


def _by_item_count(batch: Any, work: _Work) -> list[list[Microbatch]]:
    """The microbatches that came with one `num_items_in_batch`."""
    return [[each] for each in work] if isinstance(batch, Microbatches) or not work else [list(work)]


def _digest_of(variants: Iterable[Variant]) -> int:
    return digest([variant.digest for variant in variants])
