"""`Trainer` and `pipelined`. transformers' own loop runs; the model and accelerate are what change."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.rewrite.pass_manager import PassLike
from stagecut.compiling import default_passes
from stagecut.pipeline import Pipeline
from stagecut.trainer import private
from stagecut.trainer.arguments import check_arguments, count_replicas, with_recomputation
from stagecut.trainer.job import Job, Options, PipelineAccelerator
from stagecut.trainer.replicas import shadowed
from stagecut.trainer.saving import SavingTrainer


class Trainer(SavingTrainer):
    """`transformers.Trainer` on a pipeline. `per_device_train_batch_size` is one replica's rows.

    `passes` and `example` are those of `compile`, and `microbatches`, `schedule` and `zero` those of
    `Pipeline`. Every rank builds the trainer, and calls its methods.
    """

    #: Set while the constructor of a `pipelined` class runs.
    _outer_options: Options | None = None

    def __init__(
        self,
        *args: Any,
        passes: Sequence[PassLike] | None = None,
        microbatches: int | None = None,
        schedule: Any = None,
        zero: int | None = None,
        example: Any = None,
        **kwargs: Any,
    ) -> None:
        options = self._outer_options or Options(passes, microbatches, schedule, zero, example)
        super().__init__(*args, **kwargs)
        if self.model_init is not None:
            raise StagecutError("model_init: A pipeline takes one model over for good. Pass model=.")
        if self.args.gradient_checkpointing or getattr(self.model, "is_gradient_checkpointing", False):
            given = default_passes() if options.passes is None else options.passes
            options = dataclasses.replace(options, passes=with_recomputation(given))
            if getattr(self.model, "is_gradient_checkpointing", False):
                self.model.gradient_checkpointing_disable()
        accelerator = self.accelerator
        self._job = Job(self, options, accelerator.num_processes)
        count_replicas(self.args, self._job.replicas.count)
        # transformers builds the accelerator itself, and has handed out its methods.
        accelerator.__class__ = PipelineAccelerator
        accelerator.job, accelerator.replicas = self._job, self._job.replicas
        accelerator.is_collective = lambda: self._outer_options is not None
        self._main_input = getattr(self.model, "main_input_name", "input_ids")
        self._flops_per_input = super().floating_point_ops({self._main_input: torch.empty(1)})

    @property
    def pipeline(self) -> Pipeline:
        """It is built on first use, so all ranks must ask for it if none has trained or evaluated yet."""
        return self._job.calls.pipe

    def create_accelerator_and_postprocess(self) -> None:
        check_arguments(self.args)
        private.keep_to_one_gpu(self.args)
        super().create_accelerator_and_postprocess()
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise StagecutError(
                "accelerate is set up for DeepSpeed or FSDP. Launch with torchrun, and pass zero= instead."
            )
        if self.accelerator.num_processes < int(os.environ.get("WORLD_SIZE", 1)):
            raise StagecutError("There are several processes and no GPU. Set use_cpu=True in the arguments.")

    @contextlib.contextmanager
    def _as_replicas(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._job.replicas.in_modules_of([*type(self).__mro__, Accelerator]))
            stack.enter_context(self._job.replicas.in_loaders())
            # `Recompute` does this work.
            for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable"):
                if hasattr(self.model, name):
                    stack.enter_context(shadowed(self.model, name, _do_nothing))
            yield

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_replicas():
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._job.align_generators()
        with self._as_replicas():
            return super().evaluation_loop(*args, **kwargs)

    def _meet(self) -> None:
        self._job.meet()

    def store_flos(self) -> None:
        self._job.meet()
        super().store_flos()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._job.align_generators()
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        items = 1.0 if num_items_in_batch is None else max(1.0, float(num_items_in_batch))
        steps = getattr(self, "current_gradient_accumulation_steps", 1)
        with self._job.calls.training_step((1.0, items, steps)):
            return super().training_step(model, inputs, num_items_in_batch)  # type: ignore[no-any-return]

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        reads_logits = return_outputs or self.label_smoother or self.compute_loss_func
        calls = self._job.calls
        with contextlib.nullcontext() if reads_logits else calls.only_loss():
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Any:
        has_labels = self.label_names and all(inputs.get(name) is not None for name in self.label_names)
        with self._job.calls.explained():
            if prediction_loss_only and has_labels:
                return private.loss_alone(self, model, inputs), None, None
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def create_optimizer(self, model: Any = None) -> Any:
        return super().create_optimizer(_HeldPart(self.model, self.pipeline))

    def floating_point_ops(self, inputs: Any) -> float:
        """This rank's share, since the trainer sums over all ranks."""
        replicas, count = (
            self._job.replicas,
            inputs[self._main_input].numel() if self._main_input in inputs else 0,
        )
        return float(self._flops_per_input * count * replicas.count / replicas.world_size)


class _HeldPart:
    """The model, with only the parameters that this rank holds."""

    def __init__(self, model: nn.Module, pipe: Pipeline) -> None:
        self._model, self.named_parameters, self.parameters = model, pipe.named_parameters, pipe.parameters

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def pipelined(trainer_class: type) -> type:
    """A subclass of `transformers.Trainer`, such as TRL's `SFTTrainer`, with the keywords of `Trainer`."""
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise StagecutError(f"pipelined takes a subclass of transformers.Trainer, not {trainer_class!r}.")
    if trainer_class is transformers.Trainer:
        return Trainer
    if issubclass(trainer_class, Trainer):
        return trainer_class

    # `Trainer` comes between the class and transformers, so it gets the class's calls of `super()`.
    class Pipelined(trainer_class, Trainer):  # type: ignore[misc, valid-type]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            names = [each.name for each in dataclasses.fields(Options)]
            self._outer_options = Options(**{name: kwargs.pop(name) for name in names if name in kwargs})
            super().__init__(*args, **kwargs)
            self._outer_options = None

    Pipelined.__name__ = Pipelined.__qualname__ = trainer_class.__name__
    Pipelined.__doc__ = trainer_class.__doc__
    return Pipelined
