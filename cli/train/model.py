"""The weightless model to train, with its adapter, its tokenizer and its limits."""

import contextlib
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from stagecut import StagecutError
from stagecut.adapter.private import attention_of
from stagecut.cli.data.batches import Collator
from stagecut.cli.data.format_1 import Format1Encoder
from stagecut.cli.data.tokens import Encoder
from stagecut.cli.models import TRAINED_TASKS, build_model, is_factory, load_config, task_of
from stagecut.cli.text_files import read_text
from stagecut.cli.train.companions import find_companions, processor_template
from stagecut.cli.train.folder import FORMAT
from stagecut.cli.train.lora import with_lora
from stagecut.cli.train.options import TrainOptions
from stagecut.cli.train.packing import require_records_apart

_DEFAULT_LENGTH = 1024


@dataclass(frozen=True)
class Trainee:
    model: Any
    collator: Collator
    #: A hub name or an absolute path, which means the same from any working folder.
    name: str
    #: None unless it is on the hub.
    commit: str | None
    #: Files to copy to the output.
    companions: list[Path]

    def stop_at(self, tokens: list[int]) -> None:
        """Adds to the tokens at which the exported model's generation stops."""
        stops = _stops(self.model)
        if added := [each for each in tokens if each not in stops]:
            self.model.generation_config.eos_token_id = [*stops, *added]


def load_trainee(
    options: TrainOptions, commit: str | None, version: int = FORMAT, today: date | None = None
) -> Trainee:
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
    companions = find_companions(options, name, commit, config.get_text_config() is not config)
    if not options.chat_template and source == name and version > 1:
        tokenizer.chat_template = processor_template(companions) or tokenizer.chat_template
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
    if task == "causal" and getattr(model, "loss_type", None) is None:
        model.loss_type = "ForCausalLM"  # What transformers falls back to, with a warning on every rank.
    vocabulary = model.get_input_embeddings().weight.shape[0]
    encoder = (Format1Encoder if version == 1 else Encoder)(
        tokenizer,
        _max_length(config, options),
        vocabulary,
        task == "seq2seq",
        options.pack,
        _stops(model),
        # Whoever loads an adapter gets the generation config of its base.
        may_add_stops=not options.lora_rank,
        today=today or date.today(),
    )
    is_flash = "flash" in attention_of(model.config)
    if options.pack and version > 1:
        require_records_apart(options, config, task, commit, is_flash, encoder.max_length)
    if options.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise StagecutError(f"{type(model).__name__} has no gradient checkpointing. Drop the flag.")
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
        enable()
        model.disable_input_require_grads()
    if options.lora_rank:
        model = with_lora(model, task, options)
        model.active_peft_config.base_model_name_or_path, model.active_peft_config.revision = name, commit
    return Trainee(model, Collator(encoder, options.pad_multiple, is_flash), name, commit, companions)


def _task(config: Any, spec: str) -> str:
    task = task_of(config)
    if task in TRAINED_TASKS:
        return task
    raise StagecutError(
        f"{spec} is a {task} model, and `train` takes causal and sequence-to-sequence ones. "
        "Train it with stagecut.Pipeline in a loop of your own."
    )


def _stops(model: Any) -> tuple[int, ...]:
    tokens = model.generation_config.eos_token_id
    return () if tokens is None else (tokens,) if isinstance(tokens, int) else tuple(tokens)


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
