"""What becomes of the `TrainingArguments` that a pipeline cannot leave to transformers."""

import types
import warnings
from collections.abc import Sequence
from typing import Any

from stagecut.compiler.errors import StagecutError
from stagecut.compiler.rewrite.pass_manager import PassLike
from stagecut.passes import Recompute

_USE_BF16 = "A pipeline does not scale the loss. Use bf16=True."
_USE_ZERO = "Drop it, and pass zero=1, 2 or 3 to the trainer."
_NO_DDP = "The model is not wrapped in DistributedDataParallel. Drop it."
_GENERATES_ITSELF = "The pipeline generates the samples. Drop it."
#: The fields that must not be set, each with what to do instead. The last five are TRL's.
REFUSED = {
    "fp16": _USE_BF16,
    "fp16_full_eval": _USE_BF16,
    "bf16_full_eval": "Use bf16=True, which holds for evaluation too.",
    "fsdp": _USE_ZERO,
    "deepspeed": _USE_ZERO,
    "parallelism_config": "Put TensorParallel or ContextParallel into passes=.",
    "torch_compile": "Put CompileBlocks() into passes=.",
    "use_liger_kernel": "Put FuseKernels() and FusedLoss() into passes=.",
    "auto_find_batch_size": "One rank cannot start again alone. Raise microbatches= to save memory.",
    "save_on_each_node": "Give an output_dir that all nodes see.",
    "enable_jit_checkpoint": "The ranks would not save in the same step. Use save_steps.",
    "debug": "It reads weights that a rank may not have. Drop it.",
    "ddp_bucket_cap_mb": _NO_DDP,
    "ddp_broadcast_buffers": _NO_DDP,
    "ddp_static_graph": _NO_DDP,
    "use_vllm": _GENERATES_ITSELF,
    "use_transformers_continuous_batching": _GENERATES_ITSELF,
    "activation_offloading": "Put Offload() into passes=.",
    "sync_ref_model": "The two models' weights may lie on different ranks. Drop it.",
    "cast_lm_head_to_fp32": "bf16=True would round the head again. Drop it.",
}
#: Optimizers that hook into the backward pass, or look for their weights in the whole model.
_WHOLE_MODEL_OPTIMIZERS = ("lomo", "adalomo", "galore", "apollo")


def check_arguments(args: Any) -> None:
    """Names every argument that is refused."""
    problems = [f"{name}: {fix}" for name, fix in REFUSED.items() if getattr(args, name, None)]
    checkpointing = set(args.gradient_checkpointing_kwargs or ()) - {"use_reentrant"}
    others = {
        f"optim={args.optim.value!r}: It needs the whole model on one rank. Use another, such as AdamW.": (
            args.optim.value.startswith(_WHOLE_MODEL_OPTIMIZERS)
        ),
        f"activation_checkpointing_kwargs has {', '.join(sorted(checkpointing))}: Put Recompute, with its "
        "own options, into passes=.": checkpointing,
        "train_sampling_strategy='batch_rebalance': It takes each rank for a replica. Use "
        "'group_by_length'.": args.train_sampling_strategy == "batch_rebalance",
        "dataloader_in_order=False: The ranks of a pipeline must read the same batch. Drop it.": not getattr(
            args, "dataloader_in_order", True
        ),
        f"ddp_backend={args.ddp_backend!r}: Use 'nccl' or 'gloo'.": args.ddp_backend
        not in (None, "nccl", "gloo"),
        f"ACCELERATE_MIXED_PRECISION={args.mixed_precision}: {_USE_BF16}": (
            args.mixed_precision not in ("no", "bf16") and not args.fp16
        ),
    }
    if problems := problems + [message for message, applies in others.items() if applies]:
        raise StagecutError("\n".join(["A pipeline cannot honour these training arguments.", *problems]))


def with_recomputation(passes: Sequence[PassLike]) -> list[PassLike]:
    """Activation checkpointing as a pass, so that the plan counts it."""
    if any(isinstance(each, Recompute) for each in passes):
        return list(passes)
    later = (at for at, each in enumerate(passes) if set(getattr(each, "gives", ())) & {*Recompute.precedes})
    place = next(later, len(passes))
    return [*passes[:place], Recompute(), *passes[place:]]


def count_replicas(args: Any, replicas: int) -> None:
    """Makes `args.world_size` the number of replicas, and corrects what was worked out from it."""
    state = args.distributed_state
    if replicas == args.world_size:
        return
    ranks = {name: getattr(state, name) for name in ("is_main_process", "is_local_main_process")}
    # The arguments are pickled into each saved model, which must load without stagecut.
    args.distributed_state = types.SimpleNamespace(**vars(state) | ranks | {"num_processes": replicas})
    if getattr(args, "generation_batch_size", None):
        _resize_generation_batch(args, replicas)


def _resize_generation_batch(args: Any, replicas: int) -> None:
    """TRL has already derived one of the two sizes from the other, and it does not say which."""
    rows = args.per_device_train_batch_size * replicas * args.steps_per_generation
    how = f"per_device_train_batch_size x {replicas} replica(s) x steps_per_generation"
    if rows % args.num_generations:
        raise StagecutError(
            f"generation_batch_size is {rows} ({how}), which num_generations={args.num_generations} does not "
            "divide. Change one of those."
        )
    groups = getattr(args, "num_generations_eval", None) or args.num_generations
    if args.eval_strategy != "no" and args.per_device_eval_batch_size * replicas % groups:
        raise StagecutError(
            f"per_device_eval_batch_size x {replicas} replica(s) is not a multiple of the {groups} "
            "generations for each prompt. Change one of those."
        )
    warnings.warn(
        f"generation_batch_size is {rows} ({how}), not {args.generation_batch_size}, since the ranks of a "
        "pipeline share their rows. Set steps_per_generation to change it.",
        stacklevel=2,
    )
    args.generation_batch_size = rows
