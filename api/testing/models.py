"""Small models and random batches, to check a layout or a pass without the real weights or data."""

import inspect
from typing import Any

import torch
from torch import nn

from stagecut.adapter import shrink
from stagecut.adapter.conventions import IGNORED_LABEL, conventions_for
from stagecut.compiler.errors import StagecutError, require_count
from stagecut.compiler.private.modules import Dropout

_FIRST_PLAIN_TOKEN = 4


def shrink_config(config: Any, *, layers: int = 4, expert_degree: int = 1) -> Any:
    """A small copy of a transformers config, nested ones included, with the same structure.

    Each stack keeps `layers` layers if it has as many, and more where that is needed to keep every kind.
    The number of experts stays a multiple of `expert_degree`.
    """
    if not hasattr(config, "attribute_map"):
        raise StagecutError(f"shrink_config takes a transformers config, not a {type(config).__name__}.")
    require_count("layers", layers)
    require_count("expert_degree", expert_degree)
    return shrink.shrink_config(config, layers, expert_degree)


def turn_off_dropout(model: nn.Module) -> None:
    """Sets every rate of dropout, layer drop and router noise to zero. The model stays in its mode."""
    for module in model.modules():
        if isinstance(module, Dropout):
            module.p = 0.0
        for owner in (module, getattr(module, "config", None)):
            values = getattr(owner, "__dict__", {})
            values.update({name: 0.0 for name, each in values.items() if shrink.is_random_rate(name, each)})


def example_batch(
    model: nn.Module, *, rows: int = 2, length: int = 16, seed: int = 0, padded: bool = False
) -> dict[str, torch.Tensor]:
    """Random inputs and labels for a transformers model, which may be on the meta device.

    With `padded`, rows of tokens end in unequal runs of masked positions and ignored labels.
    """
    require_count("rows", rows)
    require_count("length", length)
    template = conventions_for(model).example(model)
    if template is None:
        raise StagecutError(f"The inputs of {type(model).__name__} cannot be guessed. Give an example batch.")
    inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    generator = torch.Generator().manual_seed(seed)

    def random_like(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return torch.randn(rows, *tensor.shape[1:], generator=generator).to(tensor.dtype)
        if name == "labels" and type(inner).__name__.endswith("Classification"):
            return torch.randint(inner.config.num_labels, (rows, length)[: tensor.ndim], generator=generator)
        tokens = _plain_tokens(inner.config)
        return tokens[torch.randint(len(tokens), (rows, length), generator=generator)]

    batch = {name: random_like(name, tensor) for name, tensor in template.items()}
    if padded and "input_ids" in batch:
        kept = length - (torch.arange(rows) + seed) % max(length // 2, 1)
        mask = torch.arange(length) < kept[:, None]
        if "attention_mask" in inspect.signature(inner.forward).parameters:
            batch["attention_mask"] = mask.long()
        if "labels" in batch and batch["labels"].shape == mask.shape:
            batch["labels"] = batch["labels"].masked_fill(~mask, IGNORED_LABEL)
    return batch


def _plain_tokens(config: Any) -> torch.Tensor:
    """Ids with no meaning of their own: an image token, say, would need an image."""
    special = shrink.special_tokens(config)
    size = min(getattr(config.get_text_config(), "vocab_size", None) or 32, 2**15)
    plain = [token for token in range(_FIRST_PLAIN_TOKEN, size) if token not in special]
    return torch.tensor(plain or range(size))
