"""Goes through all layouts, with one compilation for each way to divide the blocks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import nn

from stagecut.compiler import IR, Estimator, Group
from stagecut.compiler.cost.throughput import tokens_in
from stagecut.compiler.cost.workload import Workload
from stagecut.compiler.errors import BudgetError, PassError
from stagecut.compiler.hardware.cluster import Cluster
from stagecut.compiler.model.axes import EXPERT
from stagecut.compiler.program import Program
from stagecut.compiler.rewrite.pass_manager import PassLike
from stagecut.compiler.schedules import SPLIT_BACKWARD
from stagecut.compiling import compile
from stagecut.searching.choices import OFFLOADS, Batches, Choice, Fixed, divisors
from stagecut.searching.sketches import Sketcher

#: How many layouts a search is after.
WANTED = 5
#: Products reach nearly their full rate with this many tokens, so a sample has no more unless a row does.
_SAMPLE_TOKENS = 8192
#: Logits below this share of the memory are not worth fusing.
_SMALL_LOGITS = 0.02
#: What each step away from the simplest layout must gain.
_LEAST_GAIN = 0.002
_MOST_CONTEXT = 64
#: Divisions are tried while they may come within this share of the best layout, up to this many.
_WITHIN_REACH, _MOST_DIVISIONS = 0.15, 8


class Sample(NamedTuple):
    """The model, compiled for one tensor and one context degree."""

    choice: Choice
    ir: IR
    groups: list[Group]
    workload: Workload


@dataclass(frozen=True)
class Question:
    """All that a search is asked. Variants of it share their samples."""

    model: nn.Module
    cluster: Cluster
    batches: Batches
    fixed: Fixed
    passes: tuple[PassLike, ...]
    budget: int
    #: Keywords for `Target`, and for `compile`.
    job: dict[str, Any]
    options: dict[str, Any]
    samples: dict[Choice, Sample | PassError] = field(default_factory=dict)

    def compiled(self, choice: Choice, memory: int | None) -> Program:
        example, target = self.batches.microbatch(choice.rows), choice.target(self.cluster, **self.job)
        passes = choice.passes(self.passes, memory)
        program = compile(self.model, passes, example=example, target=target, **self.options)
        if max(each.host for each in program.plan._prediction.memory) > self.cluster.machine.host_memory:
            raise BudgetError("The host's memory is too little.")
        return program

    def sample(self, choice: Choice) -> Sample | PassError:
        """A pass that refuses rules this layout out. What cannot be lowered rules them all out."""
        key = choice._replace(replicas=0)
        if key not in self.samples:
            try:
                ir = self.compiled(choice, None).ir
            except PassError as error:
                self.samples[key] = error
            else:
                groups = ir.groups()
                self.samples[key] = Sample(choice, ir, groups, Workload.of(ir, groups))
        return self.samples[key]

    def splits(self, tensor: int, context: int) -> Iterator[tuple[int, int, list[int]]]:
        """What the other ranks may be, as stages and replicas, and the rows that a microbatch may have."""
        ranks, rest = divmod(self.cluster.world_size, tensor * context)
        for stages in [] if rest else divisors(ranks):
            replicas = ranks // stages
            fits = self.fixed.allows(stages=stages, replicas=replicas) and not replicas % (
                self.fixed.experts or 1
            )
            if fits and (rows := self.batches.row_counts(replicas, self.fixed)):
                yield stages, replicas, rows

    def divisions(self) -> list[tuple[int, int]]:
        """Tensor ranks stay inside a node, unless the user says otherwise."""
        fixed, cluster = self.fixed, self.cluster
        tensors = [fixed.tensor] if fixed.tensor else divisors(cluster.gpus_per_node)
        contexts = [each for each in divisors(cluster.world_size) if each <= _MOST_CONTEXT]
        pairs = [
            (tensor, context)
            for tensor in tensors
            for context in ([fixed.context] if fixed.context else contexts)
        ]
        pairs = [pair for pair in pairs if any(self.splits(*pair)) and (pair[0] > 1 or not fixed.sequence)]
        return sorted(pairs, key=lambda pair: (math.prod(pair), pair[1]))


class Screening:
    """`seconds` has the sketched time of each layout that may fit."""

    def __init__(self, question: Question) -> None:
        self._question, self._sketcher = (
            question,
            Sketcher(question.budget, question.cluster.machine.host_memory),
        )
        self.seconds: dict[Choice, float] = {}
        #: The lowest peak of any layout, and what passes said that refused.
        self.least_peak = math.inf
        self.refusals: list[str] = []
        self._by_mesh: dict[tuple[int, ...], float] = {}
        #: A step's time under each division, if no rank ever waited or recomputed.
        self._floors: dict[tuple[int, int], float] = {}
        self._traits: tuple[int, int, bool] | None = None
        modes = [getattr(question.fixed, name) for name in OFFLOADS]
        if question.cluster.device != "cuda":
            modes = list(map(bool, modes))
        asked, *others = itertools.product(*([False, True] if each is None else [each] for each in modes))
        self._screen_all(*asked)
        # The link to the host is slower than recomputing, or than any other way to save memory.
        for offloads in () if self.seconds else others:
            self._screen_all(*offloads)

    def _screen_all(self, offload_optimizer: bool, offload_activations: bool) -> None:
        pending, tried = self._question.divisions(), 0
        while pending:
            division = min(pending, key=self._floor)
            reach = min(self._limit(), (1 + _WITHIN_REACH) * min(self.seconds.values(), default=math.inf))
            if len(self._by_mesh) >= WANTED and (self._floor(division) >= reach or tried >= _MOST_DIVISIONS):
                break
            pending.remove(division)
            if isinstance(sample := self._sample(*division), Sample):
                choice = sample.choice._replace(
                    offload_optimizer=offload_optimizer, offload_activations=offload_activations
                )
                self._screen(sample._replace(choice=choice))
                tried += bool(self.seconds)
            else:
                self.refusals.append(str(sample))
                pending = [each for each in pending if each[0] % division[0] or each[1] % division[1]]

    def _floor(self, division: tuple[int, int]) -> float:
        """At least that of any coarser division, and about the sum of what each of its axes adds."""
        (tensor, context), known = division, self._floors
        coarser = [each for pair, each in known.items() if not (tensor % pair[0] or context % pair[1])]
        if {(tensor, 1), (1, context), (1, 1)} <= known.keys():
            coarser.append(known[tensor, 1] + known[1, context] - known[1, 1])
        return max(coarser, default=0.0)

    def _limit(self) -> float:
        """What a layout must beat to be among those wanted."""
        return sorted([*self._by_mesh.values(), *[math.inf] * WANTED])[WANTED - 1]

    def _sample(self, tensor: int, context: int) -> Sample | PassError:
        question, fixed = self._question, self._question.fixed
        row_counts = sorted({rows for _, _, counts in question.splits(tensor, context) for rows in counts})
        ranks = question.cluster.world_size // (tensor * context)
        if self._traits is None:
            self._traits = self._study(row_counts[0], row_counts[-1])
        tokens, experts, fuses = self._traits
        rows = max(each for each in row_counts if each == row_counts[0] or each * tokens <= _SAMPLE_TOKENS)
        degree = fixed.experts or [*divisors(math.gcd(experts, ranks))[1:], 1][0]
        sequence = tensor > 1 and fixed.sequence is not False
        choice = Choice(1, ranks, tensor, context, degree, sequence, rows=rows, fused_loss=fuses)
        # A refusal may be of something that the search added to this division, and can do without.
        plainer: dict[str, Any] = {"sequence": False, "experts": 1, "fused_loss": False}
        plainer = {name: value for name, value in plainer.items() if getattr(fixed, name) is None}
        first = question.sample(choice)
        for change in ({}, *({name: value} for name, value in plainer.items()), plainer):
            if isinstance(sample := question.sample(choice._replace(**change)), Sample):
                self.refusals += [str(first)] * (sample is not first)
                return sample
        return first

    def _study(self, rows: int, most_rows: int) -> tuple[int, int, bool]:
        """A row's tokens, what an expert degree must divide, and whether to fuse the loss."""
        question, fuses = self._question, self._question.fixed.fused_loss
        choice = Choice(1, question.cluster.world_size, 1, 1, 1, rows=rows)
        if not isinstance(plain := question.sample(choice), Sample):
            raise plain
        if fuses is None:
            logits = plain.workload.loads[-1].transient * most_rows / rows
            fused = logits > _SMALL_LOGITS * question.budget and question.sample(
                choice._replace(fused_loss=True)
            )
            fuses = isinstance(fused, Sample) and fused.workload.loads[-1] != plain.workload.loads[-1]
        experts = math.gcd(*(layer.count for layer in plain.ir.experts.values())) or 1
        return tokens_in(plain.ir) // rows, experts, fuses

    def _screen(self, sample: Sample) -> None:
        question, base = self._question, sample.choice
        steps = question.batches.global_batch / (
            base.rows * question.cluster.world_size / (base.tensor * base.context)
        )
        alone = Estimator(sample.ir, sample.groups, 1, workload=sample.workload)
        # Experts' traffic is left out, since it depends on their degree.
        busy = sum(each.seconds - each.causes.get(f"{EXPERT} traffic", 0) for each in alone.work)
        self._floors[base.tensor, base.context] = steps * busy
        assert self._traits is not None
        for degree in divisors(self._traits[1]) if base.experts > 1 else [1]:
            if not question.fixed.allows(experts=degree):
                continue
            workload = sample.workload
            if degree != base.experts:
                workload = workload.with_experts(sample.ir, sample.groups, degree)
            if base.offload_activations:
                pairs = zip(workload.loads, sample.groups, strict=True)
                loads = [load.offloading() if group.is_block else load for load, group in pairs]
                workload = replace(workload, loads=loads)
            for stages, replicas, row_counts in question.splits(base.tensor, base.context):
                if replicas % degree == 0 and stages <= len(sample.groups):
                    mesh = base._replace(stages=stages, replicas=replicas, experts=degree)
                    self._screen_mesh(sample, workload, mesh, row_counts)

    def _screen_mesh(self, sample: Sample, workload: Workload, mesh: Choice, row_counts: list[int]) -> None:
        question, fixed = self._question, self._question.fixed
        levels = range(4 if mesh.replicas * mesh.context > 1 else 1) if fixed.zero is None else [fixed.zero]
        #: Each level's time with the rows so far. More rows are tried until they are slower, or do not fit.
        going = dict.fromkeys(levels, math.inf)
        for rows in row_counts:
            count = question.batches.global_batch // (mesh.replicas * rows)
            scaled = workload.scaled(rows / sample.choice.rows) if going else workload
            for zero, before in list(going.items()):
                choice = mesh._replace(rows=rows, microbatches=count, zero=zero)
                target = choice.target(question.cluster, **question.job)
                estimator = Estimator(sample.ir, sample.groups, mesh.stages, target=target, workload=scaled)
                seconds = self._screen_schedules(estimator, choice) if self._may_fit(estimator) else math.inf
                if seconds is not None and seconds >= before:
                    del going[zero]
                else:
                    going[zero] = seconds or before

    def _may_fit(self, estimator: Estimator) -> bool:
        weights = sum(each.held for each in estimator.units) - sum(
            each.held * (len(readers) - 1) for readers, each in estimator.shared
        )
        least = (weights + sum(each.saved - each.droppable for each in estimator.work)) / estimator.stages
        if least > self._question.budget:
            self.least_peak = min(self.least_peak, least)
        return least <= self._question.budget

    def _screen_schedules(self, estimator: Estimator, choice: Choice) -> float | None:
        """The best one's time, or None if the stages' work alone rules them all out."""
        floor = sum(each.seconds for each in estimator.work) * choice.microbatches / choice.stages
        times = []
        for place, (schedule, chunks) in enumerate(self._question.fixed.shapes(choice.stages)):
            handicap, limit = 1 + _LEAST_GAIN * (choice.zero + place), self._limit()
            if place and chunks > 1 and 2 * chunks * choice.stages > len(estimator.groups):
                continue  # Pieces of one block cannot be balanced.
            if place and schedule in SPLIT_BACKWARD and not estimator.defers:
                continue  # With no weight gradients to put off, as under LoRA, nothing fills the bubble.
            if limit < math.inf and floor * handicap >= min(limit, self._by_mesh.get(choice.mesh, limit)):
                break
            sketch = self._sketcher.sketch(estimator, schedule, chunks)
            times.append(seconds := sketch.seconds * handicap if sketch else math.inf)
            self.least_peak = min(self.least_peak, sketch.peak if sketch else math.inf)
            if seconds < math.inf:
                self.seconds[choice._replace(schedule=schedule, chunks=chunks)] = seconds
                self._by_mesh[choice.mesh] = min(seconds, self._by_mesh.get(choice.mesh, math.inf))
        return min(times, default=None)
