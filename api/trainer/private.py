"""The private names of transformers' and TRL's trainers that stagecut needs."""

import types
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import nn

from stagecut.compiler.private.dispatch import FakeTensor

#: What TRL's head computes besides the log-probabilities, in the order of its results.
_HEAD_OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class TrainerHooks(transformers.Trainer):
    """Leads the private steps of the trainer to methods with names of stagecut's own."""

    _save_progress: Callable[[str], None]
    _load_progress: Callable[[str], None]
    _load_draws: Callable[[], None]
    _load_weights: Callable[[str], bool]
    _load_best: Callable[[], None]
    _meet: Callable[[], None]

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The pipeline moves only what this rank keeps."""

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._meet()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = f"{self._get_output_dir(trial=trial)}/checkpoint-{self.state.global_step}"
        self._save_progress(folder)
        super()._save_checkpoint(model, trial)
        # Rank 0 writes the last file, and the others may be about to resume.
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """`_save_progress` has."""

    def _save_rng_state(self, output_dir: str) -> None:
        """`_save_progress` has."""

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self._load_weights(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self._load_progress(checkpoint)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        self._load_draws()

    def _load_best_model(self) -> None:
        self._load_best()


def keep_to_one_gpu(args: Any) -> None:
    """One process that sees several would use `nn.DataParallel`."""
    args._n_gpu = min(args.n_gpu, 1)


def rows_per_replica(trainer: Any) -> int:
    return int(trainer._train_batch_size)


def collator_of(trainer: Any) -> Callable[[list[Any]], Any]:
    """The trainer's collator, which first drops the columns that it does not use."""
    return trainer._get_collator_with_removed_columns(trainer.data_collator)  # type: ignore[no-any-return]


def loss_alone(trainer: Any, model: nn.Module, inputs: Any) -> torch.Tensor:
    """The loss of `prediction_step`, which would also ask for the logits."""
    inputs = trainer._prepare_inputs(inputs)
    count = trainer._get_num_items_in_batch([inputs], trainer.args.device)
    with torch.no_grad(), trainer.compute_loss_context_manager():
        return trainer.compute_loss(model, inputs, num_items_in_batch=count).mean()  # type: ignore[no-any-return]


def fix_head_shapes(model: nn.Module) -> dict[str, Any]:
    """Lets TRL's fused head be lowered, if the model has it. Returns the keywords that call it.

    On a GPU it would pick out the labelled tokens, whose number changes with each batch, and run a Triton
    kernel, which needs real tensors. This model gets a copy of its forward that keeps all tokens.
    """
    for module in model.modules():
        forward = getattr(vars(module).get("forward"), "__func__", None)
        if forward is not None and forward.__code__.co_name == "_fused_forward":
            head = _with_fake_forward(forward.__globals__["_ChunkedLogProbFunction"])
            names = forward.__globals__ | {"_use_triton": lambda _: False, "_ChunkedLogProbFunction": head}
            copy = types.FunctionType(forward.__code__, names, None, None, forward.__closure__)
            copy.__kwdefaults__, copy.__dict__ = forward.__kwdefaults__, vars(forward)
            module.forward = types.MethodType(copy, module)
            return {"fused_lm_head": True}
    return {}


def _with_fake_forward(function: Any) -> type:
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Any:
        if not isinstance(hidden, FakeTensor):
            return function.forward(ctx, hidden, weight, *rest)
        *_, wanted, _, score_ids = rest
        # The product is there for the plan's estimate of the time.
        each_token = (hidden.to(weight.dtype) @ weight.T)[:, 0]
        others = [
            torch.empty_like(each_token, dtype=torch.bool if name == "is_top1" else torch.float32)
            if name in wanted
            else None
            for name in _HEAD_OUTPUTS
        ]
        ctx.save_for_backward(hidden, weight)
        ctx.mark_non_differentiable(*(each for each in others[1:] if each is not None))
        scores = None if score_ids is None else torch.empty_like(score_ids, dtype=torch.float32)
        return each_token.to(torch.float32, copy=True), *others, scores

    return type(function.__name__, (function,), {"forward": staticmethod(forward)})
