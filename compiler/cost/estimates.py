"""Predicts the step time and the memory of any way to cut an IR."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stagecut.compiler.cost.memory import Footprint, Memory, combined, footprint_of, stage_memory
from stagecut.compiler.cost.network import Network
from stagecut.compiler.cost.work import HOST, REPLICAS, Work, work_of
from stagecut.compiler.cost.workload import Value, Workload
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.ir.cutting import Partition
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.axes import MeshShape
from stagecut.compiler.model.layouts import Zero
from stagecut.compiler.schedules import (
    SPLIT_BACKWARD,
    Costs,
    Kind,
    Link,
    PieceCost,
    Schedule,
    Simulation,
    build_schedule,
    parse_schedule,
    simulate,
)
from stagecut.compiler.target import Target

IDLE, OPTIMIZER = "idle", "optimizer"


class Prediction(NamedTuple):
    #: Of the forward and backward passes.
    simulation: Simulation
    #: For each stage.
    memory: list[Memory]
    #: The update that follows them, on the slowest stage.
    optimizer_seconds: float

    @property
    def peak(self) -> int:
        return max(each.peak for each in self.memory)

    @property
    def seconds(self) -> float:
        return self.simulation.step_seconds + self.optimizer_seconds


class Estimator:
    """Reads the IR once, and then judges layouts in that many stages without touching it.

    `target` and `workload` take the place of the IR's own.
    """

    def __init__(
        self,
        ir: IR,
        groups: list[Group],
        stages: int,
        *,
        target: Target | None = None,
        workload: Workload | None = None,
    ) -> None:
        self.ir, self.groups, self.stages = ir, groups, stages
        self._target = target = target or ir.target
        self._workload = workload = workload or Workload.of(ir, groups)
        self._order = None if isinstance(target.schedule, str) else parse_schedule(target.schedule)
        self.microbatches = self._order.microbatches if self._order else target.microbatches or stages
        self.mesh = MeshShape.of(target.world_size, stages, workload.axes)
        self.replicas = self.mesh.zero_ranks
        self._zero, self._machine = Zero.of(target.zero, self.replicas), target.machine
        self._network = Network(self._machine, self.mesh)
        # Most groups are alike, so each kind is worked out once.
        of_one = functools.cache(lambda weight: footprint_of(weight, target, self.mesh, self._network))
        of_all = functools.cache(lambda weights: combined(map(of_one, weights)))
        #: The groups that read each weight which several do.
        self.shared = [(readers, of_one(weight)) for readers, weight in workload.shared]
        self._own = list(map(of_all, workload.own))
        #: All the weights of each group.
        self.units = list(map(of_all, workload.read))
        self._tables: dict[tuple[bool, bool], list[Work]] = {}
        #: Under a schedule with a whole backward.
        self.work = self.work_if(is_split=False, is_recomputed=False)
        self.defers = any(load.seconds.weight_grad for load in workload.loads)

    def work_if(self, is_split: bool, is_recomputed: bool) -> list[Work]:
        if (is_split, is_recomputed) not in self._tables:
            job = self._machine, self._network, self._zero, is_split
            priced = functools.cache(
                lambda load, unit: work_of(load.recomputed() if is_recomputed else load, unit, *job)
            )
            self._tables[is_split, is_recomputed] = list(map(priced, self._workload.loads, self.units))
        return self._tables[is_split, is_recomputed]

    def is_split(self, layout: Partition) -> bool:
        if self._order:
            kinds = {action.kind for order in self._order.orders for action in order}
            return self.defers and Kind.WEIGHT_GRAD in kinds
        return self.defers and layout.schedule in SPLIT_BACKWARD

    def predict(self, layout: Partition, microbatches: int | None = None) -> Prediction:
        costs, links = self.costs(layout)
        count = microbatches or self.microbatches
        schedule = self._order or build_schedule(layout.schedule, layout.piece_stages, count, costs)
        simulation = simulate(schedule, costs, links)
        on_host = self._on_host(layout, schedule)
        return Prediction(simulation, *self.holdings(layout, simulation.peak_bytes, on_host))

    def _on_host(self, layout: Partition, schedule: Schedule) -> list[int]:
        """The most bytes of activations that each stage has offloaded at once."""
        work = self._work_in(layout)
        sizes = [sum(work[index].offloaded for index in span) for span in layout.spans(len(work))]
        signs = {Kind.FORWARD: 1, Kind.BACKWARD: -1, Kind.INPUT_GRAD: -1, Kind.WEIGHT_GRAD: 0}
        return [
            max(itertools.accumulate(signs[kind] * sizes[piece] for kind, piece, _ in order))
            for order in (schedule.orders if any(sizes) else ())
        ]

    def holdings(
        self, layout: Partition, in_flight: Sequence[int], on_host: Sequence[int] = ()
    ) -> tuple[list[Memory], float]:
        """Each stage's memory with that many bytes in flight and offloaded, and the slowest update's time."""
        work, memory, update = self._work_in(layout), [], 0.0
        for members, nbytes, away in zip(
            self.members(layout), in_flight, on_host or [0] * self.stages, strict=True
        ):
            tied = [footprint for readers, footprint in self.shared if not set(readers).isdisjoint(members)]
            whole = combined([*tied, *(self._own[index] for index in members)])
            transient = max((work[index].transient for index in members), default=0)
            # One block's activations are on their way while another block runs.
            transient += max((work[index].offloaded for index in members), default=0)
            units = [self.units[index] for index in members]
            memory.append(stage_memory(self._target, self._zero, whole, units, nbytes + transient, away))
            update = max(update, whole.update_seconds)
        return memory, update

    def causes(self, layout: Partition, prediction: Prediction) -> dict[str, float]:
        """A step's seconds by what they are spent on, as the mean over the stages, the most first."""
        seconds: dict[str, float] = defaultdict(float)
        for work in self._work_in(layout):
            for cause, each in work.causes.items():
                seconds[cause] += each * self.microbatches / self.stages
        simulation = prediction.simulation
        seconds[REPLICAS] += sum(self.costs(layout)[0].end_seconds) / self.stages
        seconds[IDLE] = simulation.idle_share * simulation.step_seconds
        seconds[HOST] += max(0.0, simulation.step_seconds - sum(seconds.values()))  # Starting the actions.
        seconds[OPTIMIZER] = prediction.optimizer_seconds
        ranked = sorted(seconds.items(), key=lambda pair: -pair[1])
        return {cause: each for cause, each in ranked if each > 1e-9 * prediction.seconds}

    def members(self, layout: Partition) -> list[list[int]]:
        """The groups of each stage."""
        members: list[list[int]] = [[] for _ in range(self.stages)]
        for stage, span in zip(layout.piece_stages, layout.spans(len(self.groups)), strict=True):
            members[stage] += span
        return members

    def _work_in(self, layout: Partition) -> list[Work]:
        is_split = self.is_split(layout)
        work = list(self.work_if(is_split, False))
        for index in layout.recomputed:
            work[index] = self.work_if(is_split, True)[index]
        return work

    def costs(self, layout: Partition) -> tuple[Costs, list[Link]]:
        machine, piece_of = self._machine, layout.pieces(len(self.groups))
        crossing: dict[tuple[int, int], list[Value]] = defaultdict(list)
        for value in self._workload.values:
            source = piece_of[value.source]
            for target in {piece_of[reader] for reader in value.readers} - {source}:
                crossing[source, target].append(value)
        transfers, links = {}, []
        overheads, sent = [machine.overhead] * len(layout.starts), [0] * len(layout.starts)
        for (source, target), values in sorted(crossing.items()):
            nbytes = sum(value.nbytes for value in values)
            links.append(Link(source, target, any(value.differentiable for value in values)))
            sent[source] += nbytes
            if (sender := layout.piece_stages[source]) != (receiver := layout.piece_stages[target]):
                route = self._network.between(sender, receiver)
                transfers[source, target] = machine.overhead + route.seconds(nbytes)
                overheads[source] += machine.overhead / 2
                overheads[target] += machine.overhead / 2
        work, pieces, is_split = self._work_in(layout), [], self.is_split(layout)
        for span, overhead, nbytes in zip(layout.spans(len(work)), overheads, sent, strict=True):
            own = work[span.start : span.stop]
            weight_grad = sum(each.weight_grad for each in own)
            pieces.append(
                PieceCost(
                    sum(each.forward for each in own) + overhead,
                    sum(each.input_grad for each in own) + overhead,
                    weight_grad + machine.overhead * (is_split and weight_grad > 0),
                    sum(each.saved for each in own) + nbytes,
                    sum(each.deferred for each in own),
                )
            )
        return Costs(pieces, transfers, self._end_seconds(layout, piece_of, work)), links

    def _end_seconds(self, layout: Partition, piece_of: list[int], work: list[Work]) -> tuple[float, ...]:
        """What a stage waits for once in a step: sums over replicas and tied copies, and new weights."""
        held, seconds = list(self._own), [0.0] * self.stages
        for readers, footprint in self.shared:
            first_readers = {layout.piece_stages[piece_of[each]]: each for each in reversed(readers)}
            per_byte = self._network.between(min(first_readers), max(first_readers)).seconds_per_byte
            for stage, reader in first_readers.items():
                seconds[stage] += 2 * (1 - 1 / len(first_readers)) * footprint.updated * per_byte
                held[reader] = combined([held[reader], footprint])
        is_split = self.is_split(layout)
        for stage, own in enumerate(self.members(layout)):
            pairs = [(held[index], work[index]) for index in own]
            seconds[stage] += self._last_sums(pairs, is_split) + self._new_weights(pairs)
            seconds[stage] += sum(footprint.share_seconds for footprint, _ in pairs)
        return tuple(seconds)

    def _last_sums(self, groups: list[tuple[Footprint, Work]], is_split: bool) -> float:
        """A group's sum starts when its last backward ends, and runs beside those of the earlier groups."""
        zero, overlaps = self._zero, self._machine.overlaps
        if zero.gradients and not (overlaps and is_split):
            return 0.0
        # An all-reduce goes round the ring twice, and a reduce-scatter once.
        rings, left = 1 if zero.optimizer else 2, 0.0
        for footprint, work in reversed(groups):
            left = max(0.0, left - overlaps * (work.weight_grad + work.input_grad * (not is_split)))
            left += rings * (footprint.reduce_seconds + footprint.latency * (footprint.reduced > 0))
        return left

    def _new_weights(self, groups: list[tuple[Footprint, Work]]) -> float:
        """The first forward waits for each group's, and the next ones arrive meanwhile."""
        late = wait = 0.0
        for footprint, work in groups if self._zero.keeps_whole_weights else ():
            late += footprint.regather_seconds + footprint.latency * (footprint.updated > 0)
            wait = max(wait, late)
            late -= work.forward * self._machine.overlaps
        return wait


def layout_of(ir: IR, groups: list[Group]) -> Partition:
    pieces = [group.piece for group in groups]
    starts = tuple(bisect.bisect_left(pieces, piece) for piece in range(len(ir.piece_stages)))
    return Partition(ir.schedule, ir.piece_stages, starts)
