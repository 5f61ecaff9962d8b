"""The weightless model to train, with its adapter, its tokenizer and its limits."""

import contextlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stagecut import StagecutError
from stagecut.cli.data.tokens import Encoder
from stagecut.cli.models import build_model, is_factory, load_config, task_of
from stagecut.cli.text_files import read_text
from stagecut.cli.train.options import TrainOptions

_DEFAULT_LENGTH = 1024


@dataclass(frozen=True)
class Trainee:
    model: Any
    encoder: Encoder
    #: A hub name or an absolute path, which means the same from any working folder.
    name: str
    #: None unless it is on the hub.
    commit: str | None


def load_trainee(options: TrainOptions, commit: str | None) -> Trainee:
    spec = str(options.model)
    if is_factory(spec):
        raise StagecutError(
            f"{spec} is a factory, and `train` needs a hub name or a folder. Save the model to one."
        )
    config = load_config(spec, options.trust_remote_code, commit)
    path = Path(spec).expanduser()
    name = str((path if path.is_dir() else path.parent).resolve()) if path.exists() else spec
    if path.is_file() and not options.from_scratch:
        raise StagecutError(
            f"{spec} is a config without weights. Give the model's folder, or add --from-scratch."
        )
    task = _task(config, spec)
    if task == "seq2seq" and options.pack:
        raise StagecutError(f"--pack is for causal models, and {spec} is sequence-to-sequence. Drop it.")
    source = str(options.tokenizer or name)
    tokenizer = _tokenizer(source, commit if source == name else None, options)
    model: Any = build_model(
        spec,
        task=task,
        config=config,
        trust_remote_code=options.trust_remote_code,
        attention=options.attention,
        commit=commit,
    )
    if not options.from_scratch:
        from transformers import GenerationConfig

        with contextlib.suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(name, revision=commit)
    _check_generation_config(model)
    if task == "causal" and getattr(model, "loss_type", None) is None:
        model.loss_type = "ForCausalLM"  # What transformers falls back to, with a warning on every rank.
    vocabulary = model.get_input_embeddings().weight.shape[0]
    encoder = Encoder(tokenizer, _max_length(config, options), vocabulary, task == "seq2seq", options.pack)
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise StagecutError(f"{type(model).__name__} has no gradient checkpointing. Drop the flag.")
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable()
        model.disable_input_require_grads()
    if options.lora_rank:
        model = _with_lora(model, task, options)
        model.active_peft_config.base_model_name_or_path, model.active_peft_config.revision = name, commit
    return Trainee(model, encoder, name, commit)


def _task(config: Any, spec: str) -> str:
    task = task_of(config)
    # A multimodal model keeps its own head, since a text-only one would be exported without the rest.
    if task in ("causal", "seq2seq", "image-text"):
        return task
    raise StagecutError(
        f"{spec} is a {task} model, and `train` takes causal and sequence-to-sequence ones. "
        "Train it with stagecut.Pipeline in a loop of your own."
    )


def _check_generation_config(model: Any) -> None:
    """transformers loads sampling settings that it refuses to save, which would fail after the last step."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:
        from transformers import GenerationConfig

        kept = {k: v for k, v in model.generation_config.to_diff_dict().items() if k.endswith("token_id")}
        model.generation_config = GenerationConfig(**kept)
        warnings.warn(
            "The model's generation config is not valid, so only its tokens are kept.", stacklevel=2
        )


def _tokenizer(name: str, commit: str | None, options: TrainOptions) -> Any:
    from transformers import AutoTokenizer

    fix = "Name a hub model or a folder that has one with --tokenizer."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=commit, trust_remote_code=options.trust_remote_code
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".: ")
        raise StagecutError(f"No tokenizer could be loaded from {name}: {cause}. {fix}") from error
    # Without its files, transformers makes a tokenizer of special tokens alone.
    if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) < 2:
        raise StagecutError(f"{name} has no tokenizer files. {fix}")
    if options.chat_template:
        tokenizer.chat_template = read_text(str(options.chat_template))
    return tokenizer


def _max_length(config: Any, options: TrainOptions) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit < 2:
        return options.max_length or _DEFAULT_LENGTH
    if options.max_length and options.max_length > limit:
        raise StagecutError(
            f"--max-length {options.max_length} is over the model's {limit} positions. Lower it."
        )
    return options.max_length or min(limit, _DEFAULT_LENGTH)


def _with_lora(model: Any, task: str, options: TrainOptions) -> Any:
    import peft

    paths = [path for path, _ in model.named_modules()]
    for target in options.lora_targets:
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            weighted = (
                path for path, each in model.named_modules() if getattr(each, "weight", None) is not None
            )
            names = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in weighted))
            raise StagecutError(f"--lora-targets {target} matches no module. The model has: {names}.")
    rank = options.lora_rank or 0
    config = peft.LoraConfig(
        task_type="SEQ_2_SEQ_LM" if task == "seq2seq" else "CAUSAL_LM",
        r=rank,
        lora_alpha=options.lora_alpha or 2 * rank,
        lora_dropout=options.lora_dropout or 0.0,
        target_modules=list(options.lora_targets) or _linear_layers(model),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            adapted = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
    except (ValueError, TypeError) as error:
        raise StagecutError(f"peft cannot adapt this model: {error} Name other --lora-targets.") from error
    if fused := getattr(adapted.active_peft_config, "target_parameters", None):
        raise StagecutError(
            f"LoRA on routers and fused experts ({', '.join(sorted(fused))}) cannot be compiled. "
            "Name other --lora-targets, such as the attention projections."
        )
    return adapted


def _linear_layers(model: Any) -> list[str]:
    """All but the head. peft's "all-linear" would also take fused experts."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings()
    return [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    ]
