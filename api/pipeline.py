"""`Pipeline`: trains a compiled model on this job's ranks."""

import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, Self

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from stagecut.adapter.peft_base import base_weights
from stagecut.adapter.private import keep_kernels
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.placement import ParameterInfo
from stagecut.compiler.program import Compilation, Program
from stagecut.compiler.target import Target
from stagecut.runtime.backward.weight_gradients import deferred_weights
from stagecut.runtime.batches import Microbatches
from stagecut.runtime.checkpoint import (
    BackgroundSaves,
    Base,
    PerParameter,
    Save,
    TrainingState,
    load_checkpoint,
    read_choices,
)
from stagecut.runtime.checkpoint.load_code import run_load_code
from stagecut.runtime.checkpoint.trained import trained_in
from stagecut.runtime.job.agreement import barrier, gather_objects, on_all_ranks
from stagecut.runtime.job.failures import FailureWatch
from stagecut.runtime.job.mesh import Mesh, join_job, pick_device
from stagecut.runtime.model.shared_memory import SharedMemory
from stagecut.runtime.model.taken_model import begin_in_train_mode, mark_taken
from stagecut.runtime.optim.refusals import refuse_lbfgs, refuse_unfit_optimizers
from stagecut.runtime.programs.variants import Variant
from stagecut.runtime.sharding.local_clipping import being_clipped, refuse_clipping
from stagecut.runtime.sharding.store import ParameterStore
from stagecut.runtime.startup import shared_plan, warn_if_planned_differently
from stagecut.runtime.step.call import Call
from stagecut.runtime.step.engine import Engine
from stagecut.runtime.step.profile import Profile
from stagecut.runtime.step.steps import Goal
from stagecut.runtime.weights.original import Original
from stagecut.runtime.weights.source import ModelSource
from stagecut.weights import agreed_commit, open_source, save_pretrained, warn_if_unloadable

Folder = str | os.PathLike[str]


class Pipeline:
    """Takes the program's model over, and keeps on each rank only that rank's parameters.

    Every rank of the job builds it, and calls its methods, in the same order. With one process every
    stage runs in it. An option left at None is taken from the program's `Target`. `weights` (a folder
    or hub name) or `seed` fills a model that was built on the meta device, and `revision` is a hub model's
    branch, tag or commit. `plan` (a dict from `plan.to_dict()`, its JSON file or a checkpoint's folder) pins
    the placement. `timeout` is how many seconds a rank waits for another. With `offload_optimizer`, the
    trained parameters and their gradients are on the host between steps, so an optimizer runs there.
    """

    def __init__(
        self,
        program: Program,
        *,
        microbatches: int | None = None,
        schedule: Any = None,
        zero: int | None = None,
        precision: str | None = None,
        offload_optimizer: bool | None = None,
        plan: Mapping[str, Any] | Folder | None = None,
        weights: Folder | None = None,
        revision: str | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        timeout: float = 1800.0,
    ) -> None:
        if not isinstance(program, Program):
            raise StagecutError(
                f"Pipeline takes what stagecut.compile returns, not a {type(program).__name__}."
            )
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise StagecutError(f"timeout={timeout!r} is not valid. Give a positive number of seconds.")
        self.device = pick_device(device)
        patience = timedelta(seconds=timeout)
        world_size = join_job(self.device, patience)
        options = {
            "microbatches": microbatches,
            "schedule": schedule,
            "zero": zero,
            "precision": precision,
            "offload_optimizer": offload_optimizer,
            "plan": plan,
        }

        def real_target() -> Target:
            given: Any = {name: value for name, value in options.items() if value is not None}
            return program._compilation.target._on(world_size, self.device.type, **given)

        self._model = program._compilation.model
        begin_in_train_mode(self._model, program.ir.lowered.script)
        keep_kernels(self._model)
        compilation = shared_plan(program._compilation, real_target, world_size, patience)
        self.plan = compilation.plan
        placement = self._placement = compilation.placement
        mesh = self._mesh = Mesh(
            placement.stages, placement.expert_degree, self.device, patience, placement.axes
        )
        #: Which shard of the data this rank's pipeline reads, and how many there are.
        self.data_rank, self.data_size = mesh.data_rank, mesh.replicas
        self.rank, self.stage = mesh.rank, mesh.stage
        self._watch = FailureWatch(mesh)
        with self._watch.guard():
            source = self._open_source(compilation, weights, revision, seed)
            compilation.install()
            mark_taken(self._model)
            base = base_weights(self._model, placement.parameters)
            shared = SharedMemory(self._model, mesh)
            self._store = ParameterStore(
                self._model,
                placement,
                mesh,
                zero=compilation.target.zero,
                offload=compilation.target.steps_on_host,
                source=source,
                deferred=deferred_weights(compilation.ir),
            )
            if source:
                source.close()
            if weights is not None:
                run_load_code(self._model)
            shared.find_parted()
            self._engine = Engine(compilation, mesh, self._store, self._watch, shared)
            self._base = Base(base, self._store.shards)
        self._shards = self._store.shards
        self._saves = BackgroundSaves(mesh)
        refuse_unfit_optimizers(self._shards, placement, mesh)

    def _open_source(
        self, compilation: Compilation, weights: Folder | None, revision: str | None, seed: int | None
    ) -> ModelSource | None:
        """Collective. A refusal is raised on every rank, and leaves the model as it was."""
        model, group = self._model, self._mesh.host_group
        original = Original(model) if compilation.ir.substitutions.change_the_model else None
        commit = agreed_commit(weights, revision, self._mesh)

        def open_here() -> ModelSource | None:
            parameters = self._placement.parameters
            source = open_source(
                model, parameters, weights=weights, seed=seed, original=original, commit=commit
            )
            if source is None and seed is not None:
                raise StagecutError(
                    "seed= fills a model on the meta device, but this one has its weights. Drop seed=, or "
                    "build the model under `with torch.device('meta'):`. Dropout follows torch.manual_seed."
                )
            return source

        with compilation.substituted():
            self._changed_by_passes = original.differences(model) if original else []
            source = on_all_ranks(open_here, group)
        if source and group:
            source.take_from_first_rank(group)
        return source

    @property
    def mesh(self) -> DeviceMesh:
        """The job's ranks along `stage`, `data`, any axes of your own passes, `context` and `tensor`."""
        return self._mesh.device_mesh

    def train_step(self, batch: Any, scale: float = 1.0) -> torch.Tensor:
        """Adds `scale` times the step's gradient to `.grad`, and returns the unscaled loss on every rank."""
        refuse_lbfgs(self._placement, self._mesh)
        with self._watch.guard():
            return self._engine.loss(batch, Goal.TRAIN_STEP, float(scale))

    @property
    def metrics(self) -> dict[str, torch.Tensor]:
        """What the last `train_step` or `eval_step` reported, for the whole job and alike on every rank."""
        return self._engine.metrics

    def profile(self, batch: Any) -> Profile:
        """Runs `train_step` and returns where the time went on every rank. Print it, or `save_trace`."""
        with self._watch.guard():
            return self._engine.profile(batch)

    def eval_step(self, batch: Any) -> torch.Tensor:
        """The loss in eval mode, without gradients."""
        with self._watch.guard():
            return self._engine.loss(batch, Goal.EVAL_STEP)

    def __call__(self, batch: Any) -> Any:
        """The model's output in eval mode, without gradients, on every rank of this pipeline.

        The batch goes through whole. For `Microbatches` the result is a list with an output for each.
        """
        with self._watch.guard():
            outputs = self._engine.outputs(batch)
        return outputs if isinstance(batch, Microbatches) else outputs[0]

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own `generate` in eval mode, with its result on every rank of this pipeline.

        The ranks of a pipeline pass the same arguments, and each replica may pass its own.
        """
        if self._is_busy:  # A patch of the model's `generate` has called this one.
            return self._engine._generator.method.find()(*args, **kwargs)
        with self._watch.guard():
            return self._engine.generate(args, kwargs)

    @property
    def _is_busy(self) -> bool:
        """Whether a call of the model comes from one of these methods."""
        return self._engine.is_busy

    def _call(self, call: Call, share: bool = True) -> list[tuple[Variant, list[torch.Tensor]]]:
        with self._watch.guard():
            return self._engine.call(call, share)

    @property
    def training(self) -> bool:
        return self._model.training

    def train(self, mode: bool = True) -> Self:
        self._model.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters under their original names.

        What ZeRO or the experts divide is a DTensor. What a pass sharded is this rank's slice.
        """
        if being_clipped() is not None:
            for name, each in self._model.named_parameters():
                if each.requires_grad and name not in self._shards:
                    refuse_clipping(name)
        yield from ((name, shard.parameter) for name, shard in self._shards.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def parameter_info(self) -> dict[str, ParameterInfo]:
        """The name, full shape, size and role of every parameter of the model, wherever it is held."""
        return dict(self._placement.parameters)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clips as if the model were whole, and returns its norm before clipping."""
        with self._watch.guard():
            barrier(self._mesh.host_group)  # It finds ranks that are in another call.
            return self._store.clip_grad_norm_(max_norm, norm_type)

    def full_gradients(self) -> dict[str, torch.Tensor | None]:
        """Every gradient, whole, on every rank. For checks and small models."""
        with self._watch.guard():
            return self._store.full_gradients()

    def full_state_dict(self) -> dict[str, Any]:
        """The model's `state_dict`, whole, on every rank. For checks and small models."""
        with self._watch.guard():
            barrier(self._mesh.host_group)
            return self._store.full_state_dict()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small, picklable value, by rank, on every rank. It waits for no GPU."""
        with self._watch.guard():
            return gather_objects(value, self._mesh.host_group)

    def save(
        self,
        folder: Folder,
        optimizer: torch.optim.Optimizer | None = None,
        extra: Any = None,
        *,
        per_parameter: PerParameter | None = None,
        base: bool = False,
        wait: bool = True,
    ) -> Future[None] | None:
        """Writes a checkpoint that any layout can load. The folder's previous one stays whole until then.

        With `wait=False` it returns once the state is copied, and the future ends when the checkpoint is
        whole. `per_parameter` holds tensors that are divided as the parameters are, as in
        `{"ema": {name: tensor}}`. `base=True` also writes the unchanged base of a peft adapter.
        """
        with self._watch.guard():
            self._saves.finish()
            left_out = None if base else self._base
            save = Save(folder, self._training_state(), optimizer, extra, per_parameter or {}, left_out, wait)
            if not wait:
                return self._saves.start(save)
            save.write()
        return None

    def load(
        self,
        folder: Folder,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        per_parameter: PerParameter | None = None,
    ) -> Any:
        """Restores weights, optimizer state and random state, and returns the `extra` that was saved.

        It fills the tensors of `per_parameter` in place.
        """
        with self._watch.guard():
            self._saves.finish()
            if self._store.without_master:
                self._store.lacks_masters()
                self._store.add_masters(trained_in(folder, self._mesh))
            extra = load_checkpoint(folder, self._training_state(), optimizer, per_parameter or {})
            self._store.weights_changed()
        warn_if_planned_differently(read_choices(folder), self.plan._choices(), folder)
        return extra

    def save_pretrained(self, folder: Folder) -> None:
        """Writes a folder that `from_pretrained`, or `weights=`, loads."""
        with self._watch.guard():
            save_pretrained(self._model, self._shards, self._placement, self._mesh, folder)
        warn_if_unloadable(self._model, self._changed_by_passes, folder)

    def _training_state(self) -> TrainingState:
        return TrainingState(self._model, self._shards, self._placement, self._mesh, self.plan._choices())
