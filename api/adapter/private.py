"""The private names of transformers and datasets that stagecut needs."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

#: The method that initialises one module of a model.
INITIALISER = "_init_weights"


def forget_initialisation(module: nn.Module) -> None:
    vars(module).pop("_is_hf_initialized", None)


def came_from_a_file(parameter: nn.Parameter) -> bool:
    """Whether `from_pretrained` read it, and did not draw it because the files lack it."""
    return bool(vars(parameter).get("_is_hf_initialized"))


def has_loaded_adapter(model: nn.Module) -> bool:
    """Whether `add_adapter` or `load_adapter` was called on it."""
    return bool(vars(model).get("_hf_peft_config_loaded"))


def keep_kernels(model: nn.Module) -> None:
    """`train` and `eval` would choose hub kernels again, which removes the forwards that passes installed."""
    for module in model.modules():
        if vars(module).get("_use_kernels"):
            vars(module)["_use_kernels"] = False


def unsaved_keys(model: Any) -> Iterable[str]:
    return model._keys_to_ignore_on_save or ()


def may_be_missing(model: Any) -> Iterable[str]:
    """Patterns of the weights that its files need not have."""
    return model._keys_to_ignore_on_load_missing or ()


def may_be_unexpected(model: Any) -> Iterable[str]:
    """Patterns of the tensors in its files that it does not need."""
    return model._keys_to_ignore_on_load_unexpected or ()


def always_fp32(model: Any) -> Iterable[str]:
    """Patterns of the modules that stay in fp32 when the rest is bf16."""
    return getattr(model, "_keep_in_fp32_modules_strict", None) or ()


def layer_overrides(config_values: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """What `per_layer_config` gave: the values in which a layer differs from the config, by its index."""
    return getattr(config_values.get("_heterogeneity_spec"), "per_layer_overrides", {})


def attention_of(config: Any) -> str:
    """The attention implementation of a built model's text layers."""
    return config.get_text_config()._attn_implementation or ""


def flash_attention() -> Callable[..., Any]:
    """The function through which every model reaches a flash kernel."""
    from transformers.modeling_flash_attention_utils import _flash_attention_forward

    return _flash_attention_forward


def model_class(auto_class: Any, config: Any) -> Any:
    """What an auto class would build for the config, or None."""
    return auto_class._model_mapping.get(type(config), None)


def model_class_names(auto_class: Any, model_type: str) -> set[str]:
    """By name, since looking up a class imports it."""
    names = auto_class._model_mapping._model_mapping.get(model_type)
    return {names} if isinstance(names, str) else set(names or ())


def fingerprint_of(dataset: Any) -> str:
    """Changes with a data set's contents."""
    return str(dataset._fingerprint)
