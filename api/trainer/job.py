"""Builds a trainer's pipelines, and stands in for accelerate where it would wrap the model."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stagecut.adapter.conventions import conventions_for
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.program import Program
from stagecut.compiler.rewrite.pass_manager import PassLike
from stagecut.compiler.rng import forked_rng
from stagecut.compiler.structure import map_tensors
from stagecut.compiler.target import Target
from stagecut.compiling import compile
from stagecut.pipeline import Pipeline
from stagecut.runtime.batches import checksum, digest
from stagecut.runtime.checkpoint.randomness import capture_generators, restore_generators
from stagecut.trainer import private
from stagecut.trainer.model_calls import ModelCalls
from stagecut.trainer.replicas import ReplicaAccelerator, Replicas


@dataclass(frozen=True)
class Options:
    """The keywords that a trainer gains."""

    passes: Sequence[PassLike] | None = None
    microbatches: int | None = None
    schedule: Any = None
    zero: int | None = None
    example: Any = None


class Job:
    """The pipelines of a model, and of its reference model. Each is built when all ranks first need it.

    The layout is needed sooner, to share out the data, and a subclass may still change the model after that.
    """

    def __init__(self, trainer: Any, options: Options, world_size: int) -> None:
        self._trainer, self._options, args = trainer, options, trainer.args
        self.model, self._in_bf16 = trainer.model, args.mixed_precision == "bf16"
        self._kind = type(_base_of(self.model))
        given = {name: getattr(options, name) for name in ("microbatches", "schedule", "zero")}
        self._target = Target(
            world_size=world_size,
            precision="bf16" if self._in_bf16 else None,
            device=args.device.type,
            **{name: value for name, value in given.items() if value is not None},
        )
        self._example, self._program = self._first_program()
        compilation = self._program._compilation
        shape = compilation.ir.mesh_shape(compilation.placement.stages)
        self.replicas = Replicas.of(shape, args.process_index, world_size)
        #: By identity, since an optimizer may have been built before the pipeline replaces them.
        self._names = {id(each): name for name, each in self.model.named_parameters()}
        self._calls: ModelCalls | None = None

    def _first_program(self) -> tuple[Any, Program]:
        """A subclass's loss may not pass the batch to the model as it is, so less of it is tried too."""
        *guesses, last = [self._options.example] if self._options.example is not None else self._examples()
        for example in guesses:
            try:
                return example, self._compile(self.model, example)
            except StagecutError:
                continue
        return last, self._compile(self.model, last)

    def _examples(self) -> list[Any]:
        trainer, model = self._trainer, self.model
        dataset = trainer.eval_dataset if trainer.train_dataset is None else trainer.train_dataset
        has_rows = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and len(dataset)
        if not has_rows or isinstance(dataset, dict | torch.utils.data.IterableDataset):
            return [None]
        count = self._options.microbatches or self._target.world_size
        rows = min(len(dataset), -(-private.rows_per_replica(trainer) // count))
        with forked_rng():
            batch = private.collator_of(trainer)([dataset[index] for index in range(rows)])
        if not isinstance(batch, Mapping):
            return [None]
        accepted = inspect.signature(_base_of(model).forward).parameters
        inputs = {key: value for key, value in batch.items() if key in accepted}
        unlabelled = {key: value for key, value in inputs.items() if key not in trainer.label_names}
        assumed = [None] if conventions_for(model).example(model) else []
        return [each for each in (inputs, unlabelled) if each] + assumed or [None]

    def _compile(self, model: nn.Module, example: Any) -> Program:
        return compile(model, self._options.passes, example=example, target=self._target)

    @property
    def is_built(self) -> bool:
        return self._calls is not None

    @property
    def calls(self) -> ModelCalls:
        if self._calls is None:
            self._calls = self._take_over(self.model)
            self.align_generators()
        return self._calls

    def take_reference(self, model: nn.Module) -> bool:
        """Gives a frozen copy of the model a pipeline on the same ranks. Says whether this is one."""
        if type(model) is not self._kind:
            return False
        self._take_over(model.requires_grad_(False))
        return True

    def _take_over(self, model: nn.Module) -> ModelCalls:
        args, program = self._trainer.args, self._program
        if keywords := private.fix_head_shapes(model):
            example = program._compilation.example
            program = self._compile(model, {"labels": example["input_ids"]} | example | keywords)
        elif model is not self.model:
            program = self._compile(model, self._example)
        modes = {module: module.training for module in model.modules()}
        pipe = Pipeline(program, device=args.device, timeout=args.ddp_timeout)
        for module, training in modes.items():
            module.training = training
        if (pipe.data_size, pipe.data_rank) != (self.replicas.count, self.replicas.index):
            raise StagecutError(
                f"The passes gave {self.replicas.count} replica(s) at first, and now {pipe.data_size}. Give "
                "StageAssignment its stages=."
            )
        state = lambda: (args.seed, self._trainer.state.global_step)  # noqa: E731
        return ModelCalls(model, pipe, program._compilation.objective, self._in_bf16, state)

    def meet(self) -> None:
        """Goes before a collective of the trainer's own.

        A rank that calls the model or saves it alone then gets an error, where both would wait for good.
        """
        if self._calls is not None:
            self._calls.pipe.gather(None)

    def align_generators(self) -> None:
        """The ranks of a pipeline must shuffle and collate alike, though one may have been seeded apart."""
        pipe = self.calls.pipe
        mesh, own = pipe._mesh, capture_generators(pipe._mesh)
        digests = pipe.gather(digest(map_tensors(checksum, own)))
        if any(each != digests[mesh.lead_of(rank)] for rank, each in enumerate(digests)):
            restore_generators(pipe.gather(own)[mesh.lead_of(mesh.rank)], mesh)

    def adopt(self, optimizer: torch.optim.Optimizer) -> None:
        """Gives an optimizer this rank's parameters in place of the whole model's."""
        held = dict(self.calls.pipe.named_parameters())
        names = self._names | {id(each): name for name, each in self.model.named_parameters()}
        for group in optimizer.param_groups:
            now = [held.get(names[id(each)]) if id(each) in names else each for each in group["params"]]
            for old, new in zip(group["params"], now, strict=True):
                if new is not old and optimizer.state.pop(old, None) and new is not None:
                    raise StagecutError(
                        f"The optimizer has state for all of {names[id(old)]}, which the pipeline has "
                        "replaced. Pass optimizer_cls_and_kwargs= in place of optimizers=."
                    )
            for key in group.keys() & {"params", "param_names"}:
                values = now if key == "params" else group[key]
                group[key] = [each for each, new in zip(values, now, strict=True) if new is not None]


class PipelineAccelerator(ReplicaAccelerator):
    job: Job
    #: Says whether all ranks are preparing a loader, so that the model may be called next.
    is_collective: Callable[[], bool]

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if model is self.job.model:
            _ = self.job.calls
            return model
        if not evaluation_mode:
            raise StagecutError(
                f"The trainer prepares a second model for training, a {type(model).__name__}, and only one "
                "gets a pipeline. Make both submodules of one model."
            )
        return (
            model if self.job.take_reference(model) else super().prepare_model(model, device_placement, True)
        )

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        self.job.adopt(optimizer)
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_collective():
            _ = self.job.calls
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def wait_for_everyone(self) -> None:
        self.job.meet()
        super().wait_for_everyone()

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        self.job.calls.backward(loss, functools.partial(super().backward, loss, **kwargs))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        calls = self.job.calls
        if {id(each) for each in parameters if each.requires_grad} != {
            id(each) for each in self.job.model.parameters() if each.requires_grad
        }:
            raise StagecutError("Only the whole model's gradients can be clipped. Pass model.parameters().")
        # A forecast may have added gradients that no backward pass has asked for.
        calls.finish_backward()
        return calls.pipe.clip_grad_norm_(max_norm, norm_type)


def _base_of(model: Any) -> nn.Module:
    """The model that peft wraps."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[no-any-return]
