"""Predicts the step time and the memory of any way to cut an IR."""

import bisect
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx

from stagecut.compiler.cost.memory import Footprint, Memory, combined, footprints, stage_memory
from stagecut.compiler.cost.work import Work, work_of
from stagecut.compiler.graph.dataflow import Flow
from stagecut.compiler.graph.groups import Group
from stagecut.compiler.graph.nodes import specs
from stagecut.compiler.graph.primitives import rebuild
from stagecut.compiler.hardware.machines import MACHINES
from stagecut.compiler.ir.cutting import Partition
from stagecut.compiler.ir.ir import IR
from stagecut.compiler.model.layouts import Zero
from stagecut.compiler.partition.pieces import Piece
from stagecut.compiler.schedules import (
    SPLIT_BACKWARD,
    Costs,
    Kind,
    Link,
    PieceCost,
    Simulation,
    build_schedule,
    parse_schedule,
    simulate,
)


class Prediction(NamedTuple):
    simulation: Simulation
    #: For each stage.
    memory: list[Memory]

    @property
    def peak(self) -> int:
        return max(each.peak for each in self.memory)


class _Value(NamedTuple):
    """A tensor that one group makes and later ones read."""

    source: int
    readers: frozenset[int]
    nbytes: int
    differentiable: bool


class Estimator:
    """Reads the IR once, and then judges layouts in that many stages without touching it."""

    def __init__(self, ir: IR, groups: list[Group], stages: int) -> None:
        self.ir, self.groups, self.stages = ir, groups, stages
        target = ir.target
        self._order = None if isinstance(target.schedule, str) else parse_schedule(target.schedule)
        self.microbatches = self._order.microbatches if self._order else target.microbatches or stages
        self.mesh = ir.mesh_shape(stages)
        self.replicas = self.mesh.zero_ranks
        self._zero = Zero.of(target.zero, self.replicas)
        self._machine = MACHINES[target.device]
        self._values = list(_values_between(ir, groups))
        readers, by_name = _readers(ir, groups), footprints(ir, self.mesh)
        #: The groups that read each weight which several do.
        self.shared = [(each, by_name[name]) for name, each in readers.items() if len(each) > 1]
        own: list[list[Footprint]] = [[] for _ in groups]
        for name, (first, *others) in readers.items():
            own[first] += [] if others else [by_name[name]]
        self._own = [combined(each) for each in own]
        #: All the weights of each group.
        self.units = [combined(by_name[name] for name in group.parameters) for group in groups]
        self._overlaps = target.device == "cuda"
        bare = list(zip(work_of(ir, groups), self.units, strict=True))
        #: With ZeRO's traffic, under a schedule with a whole backward and under one that splits it.
        self.work = [self._with_zero_traffic(*each, is_split=False) for each in bare]
        self._split_work = [self._with_zero_traffic(*each, is_split=True) for each in bare]
        self.defers = any(work.weight_grad for work in self.work)

    def _with_zero_traffic(self, work: Work, unit: Footprint, is_split: bool) -> Work:
        """On CUDA the collectives run beside the arithmetic. On a CPU they take the same cores.

        F and I gather the weights. A gradient is reduced once it is whole, which is after W.
        """
        gather, reduce = self._gather(unit), self._reduce(unit)
        if not self._overlaps:
            forward, input_grad = work.forward + gather, work.input_grad + gather
            if is_split:
                return work._replace(
                    forward=forward, input_grad=input_grad, weight_grad=work.weight_grad + reduce
                )
            return work._replace(forward=forward, input_grad=input_grad + reduce)
        forward = max(work.forward, gather)
        if is_split:
            # What outlasts W goes on beside the next forward, where that leaves the network free.
            weight_grad = max(work.weight_grad, reduce - (forward - gather))
            input_grad = max(work.input_grad, gather)
            return work._replace(forward=forward, input_grad=input_grad, weight_grad=weight_grad)
        input_grad = max(work.input_grad, gather + reduce - work.weight_grad)
        return work._replace(forward=forward, input_grad=input_grad)

    def _gather(self, unit: Footprint) -> float:
        return self._ring(unit.gathered) * self._zero.weights

    def _reduce(self, unit: Footprint) -> float:
        return self._ring(unit.reduced) * self._zero.gradients

    def _is_split(self, layout: Partition) -> bool:
        if self._order:
            kinds = {action.kind for order in self._order.orders for action in order}
            return self.defers and Kind.WEIGHT_GRAD in kinds
        return self.defers and layout.schedule in SPLIT_BACKWARD

    def _ring(self, nbytes: float) -> float:
        return nbytes * (1 - 1 / self.replicas) / self._machine.network_bytes

    def predict(self, layout: Partition, microbatches: int | None = None) -> Prediction:
        costs, links = self.costs(layout)
        count = microbatches or self.microbatches
        schedule = self._order or build_schedule(layout.schedule, layout.piece_stages, count, costs)
        simulation = simulate(schedule, costs, links)
        work, memory = self._work_in(layout), []
        for stage, members in enumerate(self.members(layout)):
            tied = [footprint for readers, footprint in self.shared if not set(readers).isdisjoint(members)]
            whole = combined([*tied, *(self._own[index] for index in members)])
            transient = max((work[index].transient for index in members), default=0)
            units = [self.units[index] for index in members]
            memory.append(
                stage_memory(self.ir, self._zero, whole, units, simulation.peak_bytes[stage] + transient)
            )
        return Prediction(simulation, memory)

    def members(self, layout: Partition) -> list[list[int]]:
        """The groups of each stage."""
        members: list[list[int]] = [[] for _ in range(self.stages)]
        for stage, span in zip(layout.piece_stages, layout.spans(len(self.groups)), strict=True):
            members[stage] += span
        return members

    def _work_in(self, layout: Partition) -> list[Work]:
        work = self._split_work if self._is_split(layout) else self.work
        return [each.recomputed() if at in layout.recomputed else each for at, each in enumerate(work)]

    def costs(self, layout: Partition) -> tuple[Costs, list[Link]]:
        machine, piece_of = self._machine, layout.pieces(len(self.groups))
        crossing: dict[tuple[int, int], list[_Value]] = defaultdict(list)
        for value in self._values:
            source = piece_of[value.source]
            for target in {piece_of[reader] for reader in value.readers} - {source}:
                crossing[source, target].append(value)
        transfers, links = {}, []
        overheads, sent = [machine.overhead] * len(layout.starts), [0] * len(layout.starts)
        for (source, target), values in sorted(crossing.items()):
            nbytes = sum(value.nbytes for value in values)
            links.append(Link(source, target, any(value.differentiable for value in values)))
            sent[source] += nbytes
            if layout.piece_stages[source] != layout.piece_stages[target]:
                transfers[source, target] = machine.overhead + nbytes / machine.network_bytes
                overheads[source] += machine.overhead / 2
                overheads[target] += machine.overhead / 2
        work, pieces, is_split = self._work_in(layout), [], self._is_split(layout)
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
        return Costs(pieces, transfers, self._end_seconds(layout, piece_of)), links

    def _end_seconds(self, layout: Partition, piece_of: list[int]) -> tuple[float, ...]:
        """What a stage waits for once in a step: sums over replicas and tied copies, and new weights."""
        members, work = self.members(layout), self._work_in(layout)
        held, seconds = [[each] for each in self._own], [0.0] * self.stages
        for readers, footprint in self.shared:
            first_readers = {layout.piece_stages[piece_of[each]]: each for each in reversed(readers)}
            summed = 2 * (1 - 1 / len(first_readers)) * footprint.updated / self._machine.network_bytes
            for stage, reader in first_readers.items():
                seconds[stage] += summed
                held[reader].append(footprint)
        # An all-reduce goes round the ring twice, and a reduce-scatter once.
        rings = 0 if self._zero.gradients else 1 if self._zero.optimizer else 2
        regathers = self._zero.keeps_whole_weights
        has_tail = self._overlaps and self._is_split(layout)
        for stage, own in enumerate(members):
            late = wait = 0.0
            for index in own:
                for footprint in held[index]:
                    seconds[stage] += self._ring(footprint.reduced * rings)
                    seconds[stage] += footprint.shared / self._machine.network_bytes
                    late += self._ring(footprint.gathered) * (regathers and footprint.updated > 0)
                # The first forward waits for each group's new weights, and the next ones arrive meanwhile.
                wait = max(wait, late)
                late -= work[index].forward * self._overlaps
                if has_tail:  # No forward follows the last W.
                    seconds[stage] += max(0.0, self._reduce(self.units[index]) - work[index].weight_grad)
            seconds[stage] += wait
        return tuple(seconds)


def layout_of(ir: IR, groups: list[Group]) -> Partition:
    pieces = [group.piece for group in groups]
    starts = tuple(bisect.bisect_left(pieces, piece) for piece in range(len(ir.piece_stages)))
    return Partition(ir.schedule, ir.piece_stages, starts)


def schedule_costs(ir: IR, pieces: list[Piece]) -> Costs:
    groups = ir.groups()
    return Estimator(ir, groups, max(ir.piece_stages) + 1).costs(layout_of(ir, groups))[0]


def _readers(ir: IR, groups: list[Group]) -> dict[str, list[int]]:
    """The groups that hold each parameter. One that nothing reads goes with the one declared before it."""
    found: dict[str, list[int]] = defaultdict(list)
    for group in groups:
        for name in group.parameters:
            found[name].append(group.index)
    readers, previous = {}, [0]
    for name in ir.setting.skeleton.parameters:
        previous = readers[name] = found.get(name) or previous[:1]
    return readers


def _values_between(ir: IR, groups: list[Group]) -> Iterator[_Value]:
    rematerialised = Flow(ir.graph).rematerialised
    group_of = {node: group.index for group in groups for node in group.nodes}

    def readers(node: fx.Node) -> Iterator[int]:
        for user in node.users:
            if user.target is rebuild:
                yield from readers(user)
            elif user not in rematerialised and user.op != "output":
                yield group_of[user]

    for node, source in group_of.items():
        if node not in rematerialised and (later := frozenset(readers(node)) - {source}):
            tensors = specs(node)
            nbytes = sum(spec.nbytes for spec in tensors)
            yield _Value(source, later, nbytes, any(spec.requires_grad for spec in tensors))
