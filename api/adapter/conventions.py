"""What a transformers model expects and returns."""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from stagecut.adapter import generation, images
from stagecut.adapter.private import always_fp32, flash_attention
from stagecut.adapter.weights import is_pretrained
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.model.conventions import Conventions

_ASSUMED_LENGTH = 512
IGNORED_LABEL = -100


def conventions_for(model: nn.Module) -> Conventions:
    return TransformersConventions() if _pretrained_models(model) else Conventions()


def _pretrained_models(model: nn.Module) -> list[tuple[str, Any]]:
    return [(path, each) for path, each in model.named_modules() if is_pretrained(each)]


def _called_model(model: nn.Module) -> Any:
    """The transformers model whose arguments `model` takes: itself, or the one that peft wraps."""
    inner: Any = model
    if hasattr(type(model), "peft_config") and hasattr(model, "get_base_model"):
        inner = inner.get_base_model()
    return inner if is_pretrained(inner) else None


class _LabelUse(NamedTuple):
    """Which labels a loss leaves out, besides those that say so."""

    #: Each label is predicted from the tokens before it, so the first one never counts.
    shifts: bool
    #: None until the loss has been seen with an attention mask.
    follows_mask: bool | None = None


class TransformersConventions(Conventions):
    def __init__(self) -> None:
        self._label_use: _LabelUse | None = None
        self._counted_masked_labels = False
        #: By class. Each rehearsal asks, and reading a signature is slow.
        self._has_cache: dict[type, bool] = {}

    def example(self, model: nn.Module) -> Any:
        inner = _called_model(model)
        if inner is None:
            return None
        config, text = inner.config, inner.config.get_text_config()
        accepted = inspect.signature(inner.forward).parameters
        limits = [getattr(text, name, None) for name in ("max_position_embeddings", "max_target_positions")]
        length = min([_ASSUMED_LENGTH, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])
        # A model that predicts several tokens ahead needs positions for them too.
        ahead = getattr(text, "ngram", 0)
        tokens = torch.full((1, length - ahead if isinstance(ahead, int) else length), 3)
        example = _main_input(inner, tokens)
        if example is None or "labels" not in accepted:
            if example and config.is_encoder_decoder and "decoder_input_ids" in accepted:
                example["decoder_input_ids"] = tokens
            return example
        name = type(inner).__name__
        if name.endswith("Classification") and "Token" not in name and "Frame" not in name:
            problem = getattr(config, "problem_type", None)
            is_index = problem == "single_label_classification" or (problem is None and config.num_labels > 1)
            example["labels"] = (
                torch.zeros(1, dtype=torch.long) if is_index else torch.zeros(1, config.num_labels)
            )
        elif "input_ids" in example or config.is_encoder_decoder:
            example["labels"] = torch.ones_like(tokens)
        return example

    def training_arguments(self, model: nn.Module, microbatch: Any) -> dict[str, Any]:
        inner = _called_model(model)
        if inner is not None and type(inner) not in self._has_cache:
            self._has_cache[type(inner)] = "use_cache" in inspect.signature(inner.forward).parameters or (
                _takes_any_keyword(inner) and hasattr(inner.config.get_text_config(), "use_cache")
            )
        # Every block would write to the cache, and nothing in a step reads it.
        return {"use_cache": False} if self._has_cache.get(type(inner)) else {}

    def count_targets(self, model: nn.Module, microbatch: Any) -> float | None:
        if not isinstance(microbatch, dict):
            return None
        shifted = microbatch.get("shift_labels")
        labels = microbatch.get("labels") if shifted is None else shifted
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return None
        inner = _called_model(model) or _pretrained_models(model)[0][1]
        use = self._label_use or _LabelUse(inner.can_generate() and not inner.config.is_encoder_decoder)
        counted = labels != microbatch.get("ignore_index", IGNORED_LABEL)
        if shifted is not None or labels.ndim < 2:
            return float(counted.sum())
        mask = microbatch.get("attention_mask")
        if isinstance(mask, torch.Tensor) and mask.shape == labels.shape:
            if use.follows_mask:
                counted &= mask != 0
            elif use.follows_mask is None:
                self._counted_masked_labels = (
                    bool((counted & (mask == 0)).any()) or self._counted_masked_labels
                )
        return float(counted[:, int(use.shifts) :].sum())

    def metrics_in(self, output: Any) -> dict[str, Any]:
        balance = output.get("aux_loss") if isinstance(output, dict) else None
        return {"balance_loss": balance} if isinstance(balance, torch.Tensor) and not balance.ndim else {}

    def lengths_by_row(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, list[int]]:
        if not any(key in batch for key in images.PIXELS):
            return {}
        return images.lengths_by_row(_pretrained_models(model)[0][1].config, batch)

    def encoders(self, model: nn.Module) -> tuple[str, ...]:
        return images.encoder_paths(_pretrained_models(model))

    def study_loss(self, microbatch: Any, count: Callable[[Any], int]) -> None:
        if not isinstance(microbatch, dict) or "shift_labels" in microbatch:
            return
        labels = microbatch.get("labels")
        if not isinstance(labels, torch.Tensor) or labels.ndim < 2 or labels.shape[1] < 2:
            return
        has_mask = getattr(microbatch.get("attention_mask"), "shape", None) == labels.shape
        if self._label_use and (self._label_use.follows_mask is not None or not has_mask):
            return
        full = {**microbatch, "labels": torch.ones_like(labels)}
        if has_mask:
            full["attention_mask"] = torch.ones_like(microbatch["attention_mask"])

        def matters(key: str, position: int, filler: int) -> bool:
            changed = full[key].clone()
            changed[:, position] = filler
            return count({**full, key: changed}) != count(full)

        ignored = microbatch.get("ignore_index", IGNORED_LABEL)
        follows_mask = matters("attention_mask", -1, 0) if has_mask else None
        miscounted, self._counted_masked_labels = self._counted_masked_labels, False
        if follows_mask and miscounted:
            raise StagecutError(
                "The model's loss leaves out masked positions, which the example did not show. Compile with "
                f"an example= that has an attention_mask, or set masked labels to {ignored}."
            )
        self._label_use = _LabelUse(not matters("labels", 0, ignored), follows_mask)

    def example_for_loss(self, model: nn.Module) -> Any:
        return None if self._label_use else self.example(model)

    def libraries(self) -> tuple[str, ...]:
        return ("transformers", "peft")

    def mask_builders(self) -> tuple[Callable[..., Any], ...]:
        from transformers import masking_utils

        names = [name for name in vars(masking_utils) if re.fullmatch(r"create_\w+_mask", name)]
        return tuple(getattr(masking_utils, name) for name in names)

    def tracing_checks(self) -> tuple[Callable[..., Any], ...]:
        from transformers.utils.import_utils import is_tracing

        return (is_tracing,)

    def attention_kernels(self) -> tuple[Callable[..., Any], ...]:
        from transformers.integrations.flex_attention import compile_friendly_flex_attention

        return flash_attention(), compile_friendly_flex_attention, *super().attention_kernels()

    def position_builders(self, model: nn.Module) -> tuple[Callable[..., Any], ...]:
        found = (getattr(type(each), "get_rope_index", None) for _, each in _pretrained_models(model))
        return tuple(each for each in found if each and each.__module__.startswith("transformers."))

    def experts_keep_shape(self, experts: nn.Module) -> bool:
        return type(experts).__module__.startswith("transformers.")

    def kept_in_fp32(self, model: nn.Module) -> set[str]:
        kept = super().kept_in_fp32(model)
        for path, inner in _pretrained_models(model):
            patterns = always_fp32(inner)
            for name, parameter in inner.named_parameters(path):
                listed = any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in patterns)
                if listed or (parameter.dtype == torch.float32 and inner.dtype != torch.float32):
                    kept.add(name)
        return kept

    def transposed_linears(self) -> tuple[type, ...]:
        from transformers.pytorch_utils import Conv1D

        return (Conv1D,)

    def cache_types(self) -> tuple[type, ...]:
        from transformers import Cache

        return (Cache,)

    def generation_arguments(self, model: nn.Module, given: dict[str, Any], divided: bool) -> dict[str, Any]:
        inner = _called_model(model)
        return given if inner is None else generation.arguments(inner, given, divided)


def _main_input(model: Any, tokens: torch.Tensor) -> dict[str, Any] | None:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return {name: tokens}
    if name == "pixel_values":
        config = getattr(config, "vision_config", None) or config
        size = getattr(config, "image_size", 224)
        height, width = size if isinstance(size, tuple | list) else (size, size)
        return {name: torch.zeros(1, getattr(config, "num_channels", 3), height, width, dtype=model.dtype)}
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return {name: torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)}
    return {name: torch.zeros(1, 16_000, dtype=model.dtype)} if name == "input_values" else None


def _takes_any_keyword(model: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values())
