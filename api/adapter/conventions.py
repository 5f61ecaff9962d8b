"""What a transformers model expects and returns."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stagecut.compiler.conventions import Conventions

_ASSUMED_LENGTH = 512
_IGNORED_LABEL = -100


def conventions_for(model: nn.Module) -> Conventions:
    return TransformersConventions() if _pretrained_models(model) else Conventions()


def _pretrained_models(model: nn.Module) -> list[tuple[str, Any]]:
    # A model cannot be one unless transformers is loaded, and loading it takes seconds.
    library = sys.modules.get("transformers.modeling_utils")
    if library is None:
        return []
    return [(path, each) for path, each in model.named_modules() if isinstance(each, library.PreTrainedModel)]


def _called_model(model: nn.Module) -> Any:
    """The transformers model whose arguments `model` takes: itself, or the one that peft wraps."""
    inner: Any = model
    if "peft_config" in dir(type(model)) and hasattr(model, "get_base_model"):
        inner = inner.get_base_model()
    return inner if isinstance(inner, sys.modules["transformers.modeling_utils"].PreTrainedModel) else None


class TransformersConventions(Conventions):
    def example(self, model: nn.Module) -> Any:
        inner = _called_model(model)
        if inner is None:
            return None
        config, text = inner.config, inner.config.get_text_config()
        accepted = inspect.signature(inner.forward).parameters
        limits = [getattr(text, name, None) for name in ("max_position_embeddings", "max_target_positions")]
        length = min([_ASSUMED_LENGTH, *(limit for limit in limits if isinstance(limit, int) and limit > 0)])
        tokens = torch.full((1, length), 3)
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
        if inner is None or (
            "use_cache" not in inspect.signature(inner.forward).parameters
            and not (_takes_any_keyword(inner) and hasattr(inner.config.get_text_config(), "use_cache"))
        ):
            return {}
        # Every block would write to the cache, and nothing in a step reads it.
        return {"use_cache": False}

    def count_targets(self, model: nn.Module, microbatch: Any) -> float | None:
        if not isinstance(microbatch, dict):
            return None
        shifted = microbatch.get("shift_labels")
        labels = microbatch.get("labels") if shifted is None else shifted
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return None
        inner = _called_model(model) or _pretrained_models(model)[0][1]
        if shifted is None and labels.ndim > 1 and _shifts_labels(inner):
            labels = labels[..., 1:]
        return float((labels != microbatch.get("ignore_index", _IGNORED_LABEL)).sum())

    def mask_builders(self) -> tuple[Callable[..., Any], ...]:
        from transformers import masking_utils

        names = [name for name in vars(masking_utils) if re.fullmatch(r"create_\w+_mask", name)]
        return tuple(getattr(masking_utils, name) for name in names)

    def experts_keep_shape(self, experts: nn.Module) -> bool:
        return type(experts).__module__.startswith("transformers.")

    def kept_in_fp32(self, model: nn.Module) -> set[str]:
        kept = super().kept_in_fp32(model)
        for path, inner in _pretrained_models(model):
            patterns = getattr(inner, "_keep_in_fp32_modules_strict", None) or ()
            for name, parameter in inner.named_parameters(path):
                listed = any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in patterns)
                if listed or (parameter.dtype == torch.float32 and inner.dtype != torch.float32):
                    kept.add(name)
        return kept

    def transposed_linears(self) -> tuple[type, ...]:
        from transformers.pytorch_utils import Conv1D

        return (Conv1D,)


def _main_input(model: Any, tokens: torch.Tensor) -> dict[str, Any] | None:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return {name: tokens}
    if name == "pixel_values":
        size = getattr(config, "image_size", 224)
        height, width = size if isinstance(size, tuple | list) else (size, size)
        return {name: torch.zeros(1, getattr(config, "num_channels", 3), height, width, dtype=model.dtype)}
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return {name: torch.zeros(1, config.num_mel_bins, 2 * config.max_source_positions, dtype=model.dtype)}
    return {name: torch.zeros(1, 16_000, dtype=model.dtype)} if name == "input_values" else None


def _takes_any_keyword(model: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values())


def _shifts_labels(model: Any) -> bool:
    """Whether the loss predicts each label from the tokens before it, so that the first one never counts."""
    return model.can_generate() and not model.config.is_encoder_decoder
