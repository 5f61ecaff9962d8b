"""The folders that transformers', diffusers' and peft's own `save_pretrained` would write."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import networkx as nx
import torch
from torch import nn

from stagecut.adapter.private import has_loaded_adapter, unsaved_keys
from stagecut.adapter.weights import convert_keys, is_instance, is_pretrained
from stagecut.runtime.weights.export import WEIGHT_FILES, Format, Tensors
from stagecut.runtime.weights.meta_model import MetaModel
from stagecut.runtime.weights.stored import Stored

_ADAPTER_FILE = "adapter_model.safetensors"
# `from_pretrained` applies an adapter that it finds beside the weights.
_STALE = re.compile(rf"{WEIGHT_FILES.pattern}|adapter_model\.safetensors|adapter_config\.json")
_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"
_DIFFUSERS_STALE = re.compile(rf"(diffusion_pytorch_)?{WEIGHT_FILES.pattern}")


def folder_formats(
    model: Any, metas: Tensors, aliases: Mapping[str, Sequence[str]]
) -> dict[str, Callable[[], Format]]:
    """By subfolder. `metas` has a meta tensor for each parameter and persistent buffer, a tied one once."""
    if not (is_instance(model, "peft.peft_model", "PeftModel") or has_loaded_adapter(model)):
        return {"": partial(_model_format, model, metas, aliases)}
    main = "default" if len(model.peft_config) > 1 else next(iter(model.peft_config))
    return {
        "" if adapter == main else adapter: partial(_adapter_format, model, adapter, metas, aliases)
        for adapter in sorted(model.peft_config)
    }


def _model_format(model: nn.Module, metas: Tensors, aliases: Mapping[str, Sequence[str]]) -> Format:
    if is_pretrained(model):
        return _pretrained_format(model, metas, aliases)
    if is_instance(model, "diffusers.models.modeling_utils", "ModelMixin"):
        return _diffusers_format(model, metas, aliases)
    return Format([[name] for name in metas])


def _diffusers_format(model: Any, metas: Tensors, aliases: Mapping[str, Sequence[str]]) -> Format:
    """Its `from_pretrained` ties nothing, and so needs every name of a weight."""
    encode = partial(_under_names, aliases)
    return Format([[name] for name in metas], encode, model.save_config, _DIFFUSERS_FILE, _DIFFUSERS_STALE)


def _under_names(names: Mapping[str, Sequence[str]], tensors: Tensors) -> Tensors:
    return {
        path: tensor.clone() if number else tensor
        for name, tensor in tensors.items()
        for number, path in enumerate(names[name])
    }


def _pretrained_format(model: Any, metas: Tensors, aliases: Mapping[str, Sequence[str]]) -> Format:
    from transformers.core_model_loading import revert_weight_conversion

    # `from_pretrained` ties only the weights that the model declares; any other copy has to be in the file.
    followers = model.all_tied_weights_keys
    skipped = unsaved_keys(model)
    saved_as = {}
    for name in metas:
        paths = [path for path in aliases[name] if path not in followers] or [name]
        if paths := [path for path in paths if path not in skipped]:
            saved_as[name] = paths

    own_names = partial(_under_names, saved_as)
    meta_model = MetaModel(model)
    for name, meta in metas.items():
        for path in aliases[name]:
            if path in meta_model.sites:
                meta_model.sites[path].put(meta)

    def published_names(tensors: Tensors) -> Tensors:
        return revert_weight_conversion(meta_model.root, own_names(tensors))

    describe = partial(
        _describe, model, next((each.dtype for each in metas.values() if each.is_floating_point()), None)
    )
    wanted = {name: metas[name] for name in saved_as}
    groups = _conversion_groups(meta_model.root, own_names(wanted), published_names(wanted), saved_as)
    if groups is None:
        return Format([[name] for name in saved_as], own_names, describe, stale=_STALE)
    return Format(groups, published_names, describe, stale=_STALE)


def _conversion_groups(
    model: Any, own: Tensors, published: Tensors, saved_as: Mapping[str, Sequence[str]]
) -> list[list[str]] | None:
    """Weights that share published keys, as query, key and value may. None if they would not load back."""
    stored = {
        key: Stored(tuple(each.shape), each.dtype, (key,), lambda region, out: None)
        for key, each in published.items()
    }
    loaded, _ = convert_keys(model, own, stored)
    if any(path not in loaded or loaded[path].shape != each.shape for path, each in own.items()):
        return None
    together: Any = nx.utils.UnionFind()
    for name, paths in saved_as.items():
        together.union(name, *(("key", key) for path in paths for key in loaded[path].keys))
    groups: dict[object, list[str]] = {}
    for name in saved_as:
        groups.setdefault(together[name], []).append(name)
    return list(groups.values())


def _describe(model: Any, dtype: torch.dtype | None, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    if model.is_remote_code():
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # Its `save_pretrained` refuses settings that loading accepts, such as a temperature without sampling.
        model.generation_config.to_json_file(folder / "generation_config.json")


def _adapter_format(model: Any, adapter: str, metas: Tensors, aliases: Mapping[str, Sequence[str]]) -> Format:
    from peft import get_peft_model_state_dict

    prefix = "base_model.model." if is_pretrained(model) else ""

    def select(tensors: Tensors, embeddings: bool | str) -> Tensors:
        state = {path: tensor for name, tensor in {**metas, **tensors}.items() for path in aliases[name]}
        return get_peft_model_state_dict(model, state, adapter, save_embedding_layers=embeddings)

    # peft adds the embeddings if they were resized or adapted, and may ask the hub to find that out.
    saved_metas = select({}, "auto")
    has_embeddings = len(saved_metas) > len(select({}, False))

    def encode(tensors: Tensors) -> Tensors:
        return {prefix + key: tensor.clone() for key, tensor in select(tensors, has_embeddings).items()}

    def describe(folder: Path) -> None:
        saved = copy.deepcopy(model.peft_config[adapter])
        saved.inference_mode = True
        # Without a task, `AutoPeftModel` finds the base's class by this.
        kind = type(model if is_pretrained(model) else model.get_base_model())
        mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        saved.save_pretrained(folder, auto_mapping_dict=None if saved.task_type else mapping)

    chosen = {id(meta) for meta in saved_metas.values()}
    names = [name for name, meta in metas.items() if id(meta) in chosen]
    return Format([names], encode, describe, _ADAPTER_FILE, re.compile(re.escape(_ADAPTER_FILE)))
