"""A trainer's checkpoints: transformers' folder, with a pipeline's checkpoint in it for resuming."""

from pathlib import Path
from typing import Any

import torch
from transformers.trainer import OPTIMIZER_NAME, TRAINING_ARGS_NAME

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.rng import forked_rng
from stagecut.runtime.checkpoint.randomness import capture_generators, restore_generators
from stagecut.trainer.job import Job
from stagecut.trainer.private import TrainerHooks

#: The pipeline's checkpoint, inside each of the trainer's.
_PROGRESS = "pipeline"
#: Under `save_only_model`, the one from which the best model is loaded.
_WEIGHTS = "pipeline-weights"


class SavingTrainer(TrainerHooks):
    _job: Job
    _draws: dict[str, Any] | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank must call it."""
        folder = Path(output_dir or self.args.output_dir)
        self._job.calls.pipe.save_pretrained(folder)
        if self.args.should_save:
            processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if processor is not None:
                processor.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_progress(self, checkpoint: str) -> None:
        pipe, folder = self._job.calls.pipe, Path(checkpoint, _PROGRESS)
        if not self.args.save_only_model:
            pipe.save(folder, self._bare_optimizer(), extra=self.lr_scheduler.state_dict())
        elif self.args.load_best_model_at_end:
            pipe.save(folder.with_name(_WEIGHTS))

    def _load_weights(self, checkpoint: str) -> bool:
        """False leaves a folder that has only weights to transformers."""
        if Path(checkpoint, _PROGRESS).is_dir():
            return True
        if Path(checkpoint, _WEIGHTS).is_dir():
            self._load_only_weights(checkpoint)
            return True
        if Path(checkpoint, OPTIMIZER_NAME).exists():
            raise StagecutError(
                f"The optimizer's state in {checkpoint} is that of a trainer without a pipeline. Start a new "
                f"run from its weights with from_pretrained, or remove {OPTIMIZER_NAME} to resume without it."
            )
        if self._job.is_built:
            raise StagecutError(
                f"{checkpoint} has only the model, which is loaded before the pipeline is built. Resume with "
                "a new trainer."
            )
        return False

    def _load_progress(self, checkpoint: str) -> None:
        pipe, folder = self._job.calls.pipe, Path(checkpoint, _PROGRESS)
        if folder.is_dir():
            self.lr_scheduler.load_state_dict(pipe.load(folder, self._bare_optimizer()))
            self._draws = capture_generators(pipe._mesh)

    def _load_draws(self) -> None:
        """The trainer asks for this once it has skipped the batches that were trained on."""
        if self._draws is not None:
            restore_generators(self._draws, self._job.calls.pipe._mesh)
        self._draws = None

    def _load_best(self) -> None:
        self._load_only_weights(self.state.best_model_checkpoint)

    def _load_only_weights(self, checkpoint: str) -> None:
        pipe, folder = self._job.calls.pipe, Path(checkpoint, _PROGRESS)
        with forked_rng(pipe.device):
            pipe.load(folder if folder.is_dir() else folder.with_name(_WEIGHTS))

    def _bare_optimizer(self) -> torch.optim.Optimizer:
        """Without accelerate's wrappers."""
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return optimizer  # type: ignore[no-any-return]
