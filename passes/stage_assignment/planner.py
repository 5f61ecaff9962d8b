"""Chooses among schedules, cuts and recomputed blocks by simulated step time."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stagecut.compiler import BudgetError, Estimator, Partition, Prediction, short_bytes, specs
from stagecut.compiler.schedules import SPLIT_BACKWARD
from stagecut.passes.stage_assignment.balance import Chain, best_starts
from stagecut.passes.stage_assignment.cut_moves import CutMoves

#: How many actions the search may simulate for each schedule. A count, so that all ranks agree.
_EFFORT = 10_000
#: A less simple layout must be faster by this share, and by as much again for twice the activations.
_CLEAR_GAIN = 0.02
_LEAST_GAIN = 0.001
#: A schedule whose first cuts are slower than the best by more than this share is not worth a search.
_WITHIN_REACH = 0.15
#: How much heavier the search may make a stage. Where latency rules, it would leave one stage all the work.
_MOST_IMBALANCE = 0.1


class Candidate(NamedTuple):
    layout: Partition
    #: Infinite if it does not fit in memory.
    seconds: float
    prediction: Prediction

    @property
    def activations(self) -> int:
        return max(1, *(each.activations for each in self.prediction.memory))


class Planner:
    def __init__(self, estimator: Estimator, chain: Chain, budget: int | None) -> None:
        self._estimator, self._chain, self._budget = estimator, chain, budget
        self._moves = CutMoves(chain, [work.seconds for work in estimator.work])
        self._predictions: dict[Partition, Prediction] = {}
        self._spent = 0
        # A full pipeline repeats itself, so a long step is simulated in part.
        count, stages = estimator.microbatches, estimator.stages
        self._simulated = min(count, max(3 if budget else 2, 16 // stages) * stages + count % stages)

    def choose(self, layouts: Sequence[Partition], movable: bool, for_speed: bool) -> Partition:
        """The best of `layouts`, which come simplest first, or of others near them if cuts are `movable`.

        Unless it is `for_speed`, a cut moves only where memory is short.
        """
        best = self._best(layouts, movable, for_speed)
        estimator, budget = self._estimator, self._budget
        if budget and self._simulated < estimator.microbatches and estimator.predict(best).peak > budget:
            # What is in flight went on growing, as under GPipe.
            self._simulated, self._predictions = estimator.microbatches, {}
            return self._best(layouts, movable, for_speed)
        return best

    def _best(self, layouts: Sequence[Partition], movable: bool, for_speed: bool) -> Partition:
        if len(layouts) == 1 and not (self._budget or (movable and for_speed)):
            return layouts[0]
        outcomes, best = [self._first_try(layout, movable, for_speed) for layout in layouts], None
        fastest = min(outcome.seconds for outcome in outcomes)
        if fastest == math.inf:
            raise BudgetError(self._no_fit(min(outcomes, key=lambda each: each.prediction.peak), movable))
        for layout, outcome in zip(layouts, outcomes, strict=True):
            if outcome.seconds <= fastest * (1 + _WITHIN_REACH):
                if movable and (for_speed or outcome.layout != layout):
                    outcome = self._faster(outcome)
                if best is None or _is_clearly_better(outcome, best):
                    best = outcome
        assert best is not None
        return best.layout

    def _first_try(self, layout: Partition, movable: bool, for_speed: bool) -> Candidate:
        outcome = self._judge(layout)
        is_tight = outcome.seconds == math.inf or outcome.layout != layout
        if not (movable and (for_speed or is_tight)):
            return outcome
        seeds = [layout, self._moves.levelled(layout), *([self._leanest(layout)] if is_tight else [])]
        return min(map(self._judge, seeds), key=lambda each: (each.seconds, each.prediction.peak))

    def _predict(self, layout: Partition) -> Prediction:
        if layout not in self._predictions:
            # Fitting a zero-bubble order to the costs takes several simulations.
            actions = len(layout.starts) * self._simulated * (9 if layout.schedule in SPLIT_BACKWARD else 2)
            self._spent += actions + len(self._estimator.groups)
            self._predictions[layout] = self._estimator.predict(layout, self._simulated)
        return self._predictions[layout]

    def _judge(self, layout: Partition) -> Candidate:
        if self._budget and self._predict(layout).peak > self._budget:
            lean = self._lean(layout)
            if self._predict(lean).peak > self._budget:
                return Candidate(lean, math.inf, self._predict(lean))
            fitted = self._fewest_recomputed(layout, self._budget)
            # A zero-bubble order follows the costs, so one stage's choice can move another's peak.
            layout = fitted if self._predict(fitted).peak <= self._budget else lean
        prediction = self._predict(layout)
        rest = (self._estimator.microbatches - self._simulated) * max(self._moves.totals(layout))
        return Candidate(layout, prediction.simulation.step_seconds + rest, prediction)

    def _lean(self, layout: Partition) -> Partition:
        blocks = {index for index, work in enumerate(self._estimator.work) if work.droppable}
        return layout._replace(recomputed=layout.recomputed | blocks)

    def _fewest_recomputed(self, layout: Partition, budget: int) -> Partition:
        """Bisects on all stages at once. Blocks that free the most come first, then those held longest."""
        work = self._estimator.work
        queues = [
            sorted(
                (index for index in members if work[index].droppable and index not in layout.recomputed),
                key=lambda index: -work[index].droppable,
            )
            for members in self._estimator.members(layout)
        ]

        def taking(counts: list[int]) -> Partition:
            taken = {index for queue, count in zip(queues, counts, strict=True) for index in queue[:count]}
            return layout._replace(recomputed=layout.recomputed | taken)

        low, high = [0] * len(queues), [len(queue) for queue in queues]
        while low != high:
            middle = [(fewest + most) // 2 for fewest, most in zip(low, high, strict=True)]
            for stage, memory in enumerate(self._predict(taking(middle)).memory):
                if memory.peak <= budget:
                    high[stage] = middle[stage]
                else:
                    low[stage] = min(middle[stage] + 1, high[stage])
        return taking(high)

    def _leanest(self, layout: Partition) -> Partition:
        """The cuts with the lowest peak that can be found. The budget has no say in them."""
        estimator, pieces = self._estimator, len(layout.starts)
        loads = [
            [
                unit.held + min(estimator.microbatches, pieces - piece) * (work.saved - work.droppable)
                for unit, work in zip(estimator.units, estimator.work, strict=True)
            ]
            for piece in range(pieces)
        ]
        starts = best_starts(self._chain, layout.piece_stages, loads) or layout.starts

        def peaks(each: Partition) -> list[int]:
            return [memory.peak for memory in self._predict(self._lean(each)).memory]

        best = min(layout, layout._replace(starts=starts), key=lambda each: max(peaks(each)))
        return self._descend(
            best,
            lambda each: peaks(each).index(max(peaks(each))),
            lambda new, old: sorted(peaks(new), reverse=True) < sorted(peaks(old), reverse=True),
        )

    def _faster(self, outcome: Candidate) -> Candidate:
        limit = (1 + _MOST_IMBALANCE) * max(self._moves.totals(outcome.layout))

        def is_faster(new: Partition, old: Partition) -> bool:
            goal = self._judge(old).seconds * (1 - _LEAST_GAIN)
            heaviest = max(self._moves.totals(new))
            could_be = heaviest <= limit and self._estimator.microbatches * heaviest < goal
            return could_be and self._judge(new).seconds < goal

        def busiest(layout: Partition) -> int:
            idle = self._judge(layout).prediction.simulation.stage_idle_shares
            return idle.index(min(idle))

        return self._judge(self._descend(outcome.layout._replace(recomputed=frozenset()), busiest, is_faster))

    def _descend(
        self,
        layout: Partition,
        giver: Callable[[Partition], int],
        is_better: Callable[[Partition, Partition], bool],
    ) -> Partition:
        seen, limit = {layout}, self._spent + _EFFORT
        while True:
            for other in self._moves.around(layout, giver(layout)):
                if self._spent >= limit:
                    return layout
                if other not in seen:
                    seen.add(other)
                    if is_better(other, layout):
                        layout = other
                        break
            else:
                return layout

    def _no_fit(self, outcome: Candidate, movable: bool) -> str:
        estimator, target = self._estimator, self._estimator.ir.target
        stage, memory = max(
            enumerate(estimator.predict(outcome.layout).memory), key=lambda pair: pair[1].peak
        )
        fixes = ["more stages"]
        inputs = [each for node in estimator.ir.graph.find_nodes(op="placeholder") for each in specs(node)]
        if next((each.shape[0] for each in inputs if each.shape), 1) > 1:
            fixes.append("fewer rows in a microbatch")
        # The loss's own transient is of the logits, unless it is computed in chunks.
        last, others = estimator.work[-1].transient, [each.transient for each in estimator.work[:-1]]
        if stage == outcome.layout.piece_stages[-1] and last > max([memory.peak // 20, *others]):
            fixes.append("FusedLoss")
        if estimator.replicas == 1:
            fixes.append("more processes with zero=3")
        elif target.zero < 3:
            fixes.append(f"a higher ZeRO level than zero={target.zero}")
        if outcome.layout.schedule != "1f1b":
            fixes.append("schedule='1f1b'")
        if not movable:
            fixes.append("cuts that the planner may move (balance='compute', no cuts= or plan=)")
        parts = ", ".join(
            f"{name} {short_bytes(size)}"
            for name, size in memory._asdict().items()
            if name not in ("peak", "host")
        )
        return (
            f"memory={short_bytes(self._budget or 0)} is too little. The smallest budget that fits is "
            f"memory={memory.peak} ({short_bytes(memory.peak)}): recomputing all that it can, stage {stage} "
            f"holds {parts}. Raise memory=, or use {', or '.join(fixes)}. To try every layout, use "
            "sc.search, or `stagecut plan` with --cluster and --global-batch."
        )


def _is_clearly_better(new: Candidate, old: Candidate) -> bool:
    growth = max(0.0, math.log2(new.activations / old.activations))
    return new.seconds < old.seconds * (1 - _CLEAR_GAIN * (1 + growth))
