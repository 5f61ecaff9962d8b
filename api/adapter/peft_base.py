"""Which weights of a model with a peft adapter come from its base model's own files."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from stagecut.adapter.private import came_from_a_file
from stagecut.adapter.weights import outermost_pretrained
from stagecut.compiler.graph.nodes import is_under
from stagecut.compiler.model.placement import ParameterInfo

#: The others, such as PiSSA and LoftQ, rewrite the base, perhaps at random.
_PLAIN_STARTS = (True, False, "gaussian")


def base_weights(model: nn.Module, parameters: Mapping[str, ParameterInfo]) -> list[str]:
    """Empty without an adapter. What is often new and random is left out, frozen or not.

    The model must still have the parameters that it was loaded with.
    """
    configs = {path: each.peft_config for path, each in model.named_modules() if _has_adapter(each)}
    adapters = [pair for each in configs.values() for pair in each.items()]
    if not adapters or any(
        getattr(each, "init_lora_weights", True) not in _PLAIN_STARTS for _, each in adapters
    ):
        return []
    # peft keeps an adapter's weights under its name, and a new head beside the copy of it that trains.
    added = {"original_module", *(name for name, _ in adapters)}
    parts = [module for _, module in outermost_pretrained(model)]
    new = {id(each) for module in parts for each in (*_resized(module), *_drawn(module))}
    return [
        name
        for name, info in parameters.items()
        if any(is_under(name, path) for path in configs)
        and added.isdisjoint(name.split("."))
        and id(model.get_parameter(name)) not in new
        and info.dtype.itemsize <= 4  # A fingerprint sees no more.
    ]


def _has_adapter(module: nn.Module) -> bool:
    return isinstance(vars(module).get("peft_config"), dict)


def _drawn(model: nn.Module) -> list[nn.Parameter]:
    """What `from_pretrained` did not find in the files, such as a pooler."""
    was_loaded = any(map(came_from_a_file, model.parameters()))
    return [each for each in model.parameters() if was_loaded and not came_from_a_file(each)]


def _resized(model: Any) -> list[nn.Parameter]:
    """The embeddings and the head, if the vocabulary is not that of the model's files."""
    try:
        stored, _ = type(model.config).get_config_dict(model.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return []
    size = (stored.get("text_config") or stored).get("vocab_size")
    if size in (None, getattr(model.config.get_text_config(), "vocab_size", None)):
        return []
    modules = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    return [each for module in modules for each in module.parameters()]
