"""Reads a checkpoint under the names and conversions that `from_pretrained` would apply."""

import copy
import re
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from stagecut.adapter.private import may_be_missing, may_be_unexpected
from stagecut.compiler.errors import StagecutError
from stagecut.compiler.graph.nodes import join_path
from stagecut.runtime.weights.files import WeightFiles, read_json
from stagecut.runtime.weights.meta_model import MetaModel
from stagecut.runtime.weights.source import Checkpoint
from stagecut.runtime.weights.stored import Stored, convert

# What peft puts between a layer's path and its original weights.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
# Tables that old checkpoints hold and that models now compute.
_OLD_BUFFERS = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.attn\.(masked_)?bias$")


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of an optional library, which is not imported for this."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_pretrained(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def outermost_pretrained(module: nn.Module, path: str = "") -> list[tuple[str, Any]]:
    if is_pretrained(module):
        return [(path, module)]
    return [
        each
        for name, child in module.named_children()
        for each in outermost_pretrained(child, join_path(path, name))
    ]


def matching(patterns: Iterable[str] | None, names: Iterable[str]) -> set[str]:
    expressions = [re.compile(pattern) for pattern in patterns or ()]
    return {name for name in names if any(expression.search(name) for expression in expressions)}


def open_checkpoint(model: nn.Module, files: WeightFiles) -> Checkpoint:
    """Keys are `state_dict` names, or what transformers reads for the one model of its own in `model`."""
    config = files.path / "config.json"
    if config.exists() and read_json(config).get("quantization_config"):
        raise StagecutError(
            f"{files.path} is a quantised checkpoint, which cannot be trained. Use one in fp32, bf16 or fp16."
        )
    if len(outermost_pretrained(model)) != 1:
        return Checkpoint(files, files.tensors)

    # Conversions look at the model's shapes when they run, by which time the model has been split.
    meta_model = MetaModel(model)
    [(path, inner)] = outermost_pretrained(meta_model.root)
    prefix = f"{path}." if path else ""
    own_names = {
        name: _WRAPPERS.sub("", f".{name.removeprefix(prefix)}")[1:]
        for name, site in meta_model.sites.items()
        if name.startswith(prefix) and site.persistent
    }
    converted, broken = convert_keys(inner, own_names.values(), files.tensors)
    found = {name: converted[own] for name, own in own_names.items() if own in converted}
    if path:
        tensors = {**found, **files.tensors}
    else:
        used = {key for each in found.values() for key in each.keys}
        tensors = {**{key: each for key, each in files.tensors.items() if key not in used}, **found}

    optional = matching(may_be_missing(inner), own_names.values())
    return Checkpoint(
        files,
        tensors,
        broken={name: broken[own] for name, own in own_names.items() if own in broken},
        optional={name for name, own in own_names.items() if own in optional},
        ignored=matching([*may_be_unexpected(inner), *_OLD_BUFFERS], files.tensors),
    )


def convert_keys(
    model: Any, names: Iterable[str], stored: Mapping[str, Stored]
) -> tuple[dict[str, Stored], dict[str, str]]:
    """A checkpoint's tensors under a transformers model's own names, and why others cannot be made."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known = dict.fromkeys(names, True)

    found: dict[str, Stored] = {}
    broken: dict[str, str] = {}
    sources: dict[str, dict[str, str]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if name in known and pattern is None:
            found.setdefault(name, stored[key])
        elif name in known:
            sources.setdefault(name, {})[key] = pattern

    for name, patterns in sources.items():
        conversion = partial(_run_converter, by_pattern[next(iter(patterns.values()))], model, name, patterns)
        try:
            found.update(convert(conversion, {key: stored[key] for key in patterns}))
        except (RuntimeError, ValueError, KeyError, IndexError):
            shapes = sorted({stored[key].shape for key in patterns})
            parts = f"{len(patterns)} parts of shapes {', '.join(str(list(shape)) for shape in shapes)}"
            broken[name] = f"its {parts} in the checkpoint do not fit together"
    return found, broken


def _run_converter(
    converter: Any, model: Any, name: str, patterns: Mapping[str, str], tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for key, pattern in patterns.items():
        converter.add_tensor(name, key, pattern, tensors.pop(key))
    results = converter.convert(name, model=model, config=model.config)
    return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}
