"""Runs steps: the ranks agree on the work, execute the schedule, and share the result."""

import contextlib
import functools
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist

from stagecut.compiler.graph.nodes import info
from stagecut.compiler.model.overrides import SPLIT_BACKWARD, install_overrides
from stagecut.compiler.model.placement import Placement
from stagecut.compiler.partition.placing import units_of
from stagecut.compiler.program import Compilation
from stagecut.compiler.rng import forked_torch_rng
from stagecut.compiler.schedules import (
    Action,
    Exchange,
    Kind,
    Link,
    Schedule,
    build_schedule,
    forward_only,
    parse_schedule,
    serial_order,
    simulate,
    with_transfers,
)
from stagecut.compiler.structure import unflatten
from stagecut.runtime.backward.weight_gradients import WeightGradients
from stagecut.runtime.batches import digest
from stagecut.runtime.experts.partitioned import PartitionedExperts
from stagecut.runtime.generation.generator import Generator
from stagecut.runtime.job.agreement import barrier, gather_objects
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh
from stagecut.runtime.model.shared_memory import SharedMemory
from stagecut.runtime.model.taken_model import DirectCalls, in_eval_mode
from stagecut.runtime.programs.parties import Parties
from stagecut.runtime.programs.variants import Variant
from stagecut.runtime.sharding.collectives import as_bytes
from stagecut.runtime.sharding.store import ParameterStore
from stagecut.runtime.step.call import Call
from stagecut.runtime.step.environment import environment_of
from stagecut.runtime.step.executor import Execution
from stagecut.runtime.step.metrics import StepMetrics
from stagecut.runtime.step.profile import Profile
from stagecut.runtime.step.steps import Goal, MicrobatchRun, StepPlanner
from stagecut.runtime.step.stopwatch import Mark, Phase, Stopwatch
from stagecut.runtime.step.transport import Transport

_ELSEWHERE = (
    "A meta tensor stands for a weight or a kept value that another stage has. Compute a term that reads "
    "weights from the start, with a factor of zero, and send a kept value to all ranks with pipe.gather."
)


class Engine:
    def __init__(
        self,
        compilation: Compilation,
        mesh: Mesh,
        store: ParameterStore,
        watch: FailureWatch,
        shared: SharedMemory,
    ) -> None:
        self._model, self._mesh, self._store, self._watch = compilation.model, mesh, store, watch
        self._compilation, self._piece_stages = compilation, compilation.placement.piece_stages
        self._last_rank = mesh.rank_of(self._piece_stages[-1])
        self.weight_gradients = WeightGradients(compilation.objective.conventions.transposed_linears())
        self._experts = PartitionedExperts(self._model, compilation.placement.experts, mesh)
        environment = environment_of(compilation, mesh, self.weight_gradients, self._experts)
        install_overrides(environment)
        self._generator = Generator(compilation, mesh, store, watch)
        self._direct_calls = DirectCalls(self._model, store.shards, compilation.target.steps_on_host)
        self._shared_memory = shared
        self.planner = StepPlanner(compilation, mesh, store, environment)
        self._steps = functools.lru_cache(maxsize=64)(functools.partial(_steps_for, compilation, mesh))
        self.after_steps = compilation.ir.after_steps
        self.metrics: dict[str, torch.Tensor] = {}
        self._frozen: frozenset[str] | None = None
        self._is_as_planned = functools.lru_cache(maxsize=64)(
            functools.partial(_is_as_planned, compilation.placement)
        )
        doubles = any(each.dtype == torch.float64 for each in compilation.placement.parameters.values())
        self._loss_dtype = torch.float64 if doubles else torch.float32

    @property
    def is_busy(self) -> bool:
        return self._direct_calls.in_step

    def profile(self, batch: Any) -> Profile:
        mesh, compilation = self._mesh, self._compilation
        barrier(mesh.host_group)
        stopwatch = Stopwatch(mesh.device)
        loss = self.loss(batch, Goal.TRAIN_STEP, stopwatch=stopwatch)
        laps = gather_objects(stopwatch.laps(), mesh.host_group)
        count = len({lap.action.microbatch for each in laps for lap in each if lap.action})
        prediction = simulate(_schedule(compilation, max(1, count)), compilation.costs, compilation.links)
        return Profile(laps, self._piece_stages, prediction, compilation.costs, loss)

    def loss(
        self, batch: Any, goal: Goal, scale: float = 1.0, stopwatch: Stopwatch | None = None
    ) -> torch.Tensor:
        runs, results = self._run(batch, goal, scale, stopwatch.mark if stopwatch else _untimed)
        total = torch.zeros((), dtype=self._loss_dtype, device=self._mesh.device)
        for index, (loss,) in sorted(results.items()):
            if runs[index].share:
                total.add_(loss.reshape(()), alpha=runs[index].share)
        if self._mesh.data_group and self._mesh.rank == self._last_rank:
            dist.all_reduce(total, group=self._mesh.data_group)
        if self._mesh.pipeline_group:
            dist.broadcast(total, self._last_rank, group=self._mesh.pipeline_group)
        return total

    def outputs(self, batch: Any) -> list[Any]:
        runs, results = self._run(batch, Goal.FORWARD, 1.0, _untimed)
        return [
            unflatten(run.variant.output_layout, self._shared_results(run, results.get(index, [])))
            for index, run in enumerate(runs)
            if run.share
        ]

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with (
            self._direct_calls.allowed(),
            self._experts.gathered(),
            in_eval_mode(self._model),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            return self._generator.generate(args, kwargs)

    def call(self, call: Call, share: bool) -> list[tuple[Variant, list[torch.Tensor]]]:
        """Each microbatch's program and results. Without `share` only the last stage has the results."""
        runs, results = self._run(call, Goal.TRAIN_STEP if call.gradients else Goal.FORWARD, 1.0, _untimed)
        found = [(run, results.get(index, [])) for index, run in enumerate(runs[: len(call)])]
        return [(run.variant, self._shared_results(run, own) if share else own) for run, own in found]

    def _run(
        self, batch: Any, goal: Goal, scale: float, mark: Mark
    ) -> tuple[list[MicrobatchRun], dict[int, list[torch.Tensor]]]:
        train, mesh, store = goal is Goal.TRAIN_STEP, self._mesh, self._store
        is_call = isinstance(batch, Call)
        with_grad = train or (is_call and torch.is_grad_enabled())
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._direct_calls.allowed())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(with_grad))
            if not (train or is_call):
                stack.enter_context(in_eval_mode(self._model))
            runs = self.planner.prepare(batch, goal, scale)
            if self._compilation.skeleton.frozen != self._frozen:
                self._shared_memory.refuse_if_trained()
                self._frozen = self._compilation.skeleton.frozen
            if not (mesh.alone or is_call) and (train or (mesh.width > 1 and any(map(_draws, runs)))):
                stack.enter_context(self._own_randomness())
            transport = Transport(mesh, self._watch, self._piece_stages, runs)
            execution = Execution(
                self._model,
                mesh.device,
                store,
                self.weight_gradients,
                self._watch,
                transport,
                runs,
                goal,
                scale,
                mark,
                StepMetrics(mesh, self._loss_dtype),
            )
            try:
                parties = {run.variant.check.parties for run in runs}
                strays = store.divides.keeps_whole_weights and any(
                    each.may_use_any_weight for each in parties
                )
                store.begin_step(train, not strays and all(self._is_as_planned(run.variant) for run in runs))
                steps = self._steps(len(runs), _all_links(runs), train) if runs else ()
                with self.planner.audited(steps) as around:
                    store.expect_users_code(any(each.has_users_code for each in parties))
                    written = self.planner.written_tensors(runs)
                    puts_off = any(
                        isinstance(each, Action) and each.kind is Kind.INPUT_GRAD for each in steps
                    )
                    with self.weight_gradients.enabled(self._may_split_backward(parties), puts_off):
                        execution.run(steps, around)
                    store.expect_users_code(False)
                self._watch.note("the end of the step")
                mark(Phase.REDUCE, None)
                store.end_step(train)
                if written:
                    written.share()
                mark(Phase.IDLE, None)
            except BaseException as error:
                if not mesh.alone and isinstance(error, RuntimeError) and "meta" in str(error).split():
                    error.add_note(_ELSEWHERE)
                store.abort_step()
                raise
        if goal is not Goal.FORWARD:
            self._publish(execution.metrics, train)
        return runs, execution.results

    def _may_split_backward(self, parties: Collection[Parties]) -> bool:
        if not any(each.needs_autograd for each in parties):
            return True
        if any(SPLIT_BACKWARD in each for each in self._compilation.ir.overrides.values()):
            warnings.warn(
                "This step goes without the plan's split backward, since the model's code could tell it: it "
                "uses `.grad`, `.data`, `requires_grad_`, saved-tensor hooks, a mode, or hooks on nodes.",
                stacklevel=1,
            )
        return False

    @torch.no_grad()
    def _publish(self, metrics: StepMetrics, train: bool) -> None:
        self.metrics = metrics.of_the_job() if self.planner.reports else {}
        for function in self.after_steps if train else ():
            function(self._model, self.metrics)

    def _shared_results(self, run: MicrobatchRun, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        group, device = self._mesh.pipeline_group, self._mesh.device
        specs = run.variant.result_specs
        if group:
            shapes = [spec.shape for spec in specs]
            if any(spec.dynamic for spec in specs):
                shapes = [tuple(each.shape) for each in tensors] or shapes
                dist.broadcast_object_list(shapes, self._last_rank, group=group, device=device)
            empties = (
                torch.empty(shape, dtype=spec.dtype, device=device)
                for shape, spec in zip(shapes, specs, strict=True)
            )
            tensors = [
                each.to(device).resolve_conj().resolve_neg().contiguous() for each in tensors or empties
            ]
            for tensor in tensors:
                dist.broadcast(as_bytes(tensor), self._last_rank, group=group)
        return tensors

    @contextlib.contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Each stage and replica draws its own dropout, while the caller's generators advance alike."""
        mesh, device = self._mesh, self._mesh.device
        seed = digest((int(torch.randint(2**62, (), device="cpu")), mesh.rank // mesh.width))
        if mesh.width > 1:
            # The ranks of the added axes compute the same values, however the caller seeded them.
            seed = gather_objects(seed, mesh.host_group)[mesh.rank - mesh.rank % mesh.width]
        with forked_torch_rng(device, seed):
            yield


def _is_as_planned(placement: Placement, variant: Variant) -> bool:
    planned = {unit.name: set(unit.parameters) for unit in placement.units}
    units = units_of(variant.pieces).values()
    return all(planned.get(unit.name, set()).issuperset(unit.parameters) for unit in units)


def _draws(run: MicrobatchRun) -> bool:
    return any(info(node).effects.random for piece in run.variant.pieces for node in piece.nodes)


def _all_links(runs: list[MicrobatchRun]) -> tuple[Link, ...]:
    differentiable: dict[tuple[int, int], bool] = {}
    for links in {run.variant.links for run in runs}:
        for source, target, trains in links:
            differentiable[source, target] = trains or differentiable.get((source, target), False)
    return tuple(Link(*ends, trains) for ends, trains in sorted(differentiable.items()))


def _steps_for(
    compilation: Compilation, mesh: Mesh, count: int, links: tuple[Link, ...], train: bool
) -> tuple[Action | Exchange, ...]:
    schedule = (
        _schedule(compilation, count) if train else forward_only(compilation.placement.piece_stages, count)
    )
    return (
        serial_order(schedule)
        if mesh.alone
        else with_transfers(schedule, links, compilation.costs)[mesh.stage]
    )


def _schedule(compilation: Compilation, count: int) -> Schedule:
    if isinstance(compilation.target.schedule, str):
        return build_schedule(
            compilation.ir.schedule, compilation.placement.piece_stages, count, compilation.costs
        )
    return parse_schedule(compilation.target.schedule)


def _untimed(phase: Phase, action: Action | None) -> None:
    pass
