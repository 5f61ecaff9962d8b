"""The architectures that the sweep covers, and a small model of each."""

import copy
import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stagecut.testing import shrink_config, turn_off_dropout

LENGTH = 16
#: The name of each task's table of architectures in transformers, and its auto class.
TASKS = {
    "causal": ("CAUSAL_LM", "AutoModelForCausalLM"),
    "masked": ("MASKED_LM", "AutoModelForMaskedLM"),
    "seq2seq": ("SEQ_TO_SEQ_CAUSAL_LM", "AutoModelForSeq2SeqLM"),
    "image": ("IMAGE_CLASSIFICATION", "AutoModelForImageClassification"),
    "image-text": ("IMAGE_TEXT_TO_TEXT", "AutoModelForImageTextToText"),
}
EXPERTS = "experts"
#: Where to look for an MoE architecture, in turn.
_HEADS = TASKS | {
    "token": ("TOKEN_CLASSIFICATION", "AutoModelForTokenClassification"),
    "backbone": ("BACKBONE", "AutoBackbone"),
}
_DEFINES_EXPERTS = re.compile(r"^class \w*(Experts|MoE|Moe)\(", re.MULTILINE)
_MAX_PARAMETERS, _IMAGE_SIZE, _LONGEST_WITH_IMAGES = 100_000_000, 64, 512
#: A smaller image leaves its last stage one token, and BatchNorms over two values blow rounding up.
_LARGER_IMAGES = {"levit": 128}
_USUAL_VALUES = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "vocab_size": 256,
    "default_language": "en_XX",
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
_GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 512,
}
#: What one architecture's text config leaves out, by its model type.
_OWN_VALUES: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config.rope_theta": 1e4, "attn_config.clip_qkv": 8.0, "ffn_config.moe_top_k": 2},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] + ["sparse"] * 31},
    "diffusion_gemma_text": _GEMMA_EXPERTS,
    "paddleocr_vl_text": {"rope_parameters": _ROPE},
    "step3p5": {"sliding_window": 512},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
}
_WITHOUT_ENCODER = ("gemma4", "gemma4_unified", "diffusion_gemma")
#: What turns the experts on where the default config has none.
_WITH_EXPERTS: dict[str, dict[str, Any]] = {
    "doge": {"is_moe": True, "num_experts": 4},
    "gemma4_text": _GEMMA_EXPERTS,
    "flex_olmo": {"num_experts": 8},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2},
    "vitpose_backbone": {
        "num_experts": 4,
        "part_features": 16,
        "_out_features": ["stage2"],
        "_out_indices": [2],
    },
}


def architectures() -> list[str]:
    dense = [f"{task}/{kind}" for task in TASKS for kind in sorted(_classes(task))]
    return dense + [f"{EXPERTS}/{kind}" for kind in sorted(_moe_tasks())]


def repeats_another(name: str) -> bool:
    """Whether it is an `experts` architecture that another task builds with the same experts."""
    task, kind = name.split("/")
    return task == EXPERTS and _moe_tasks()[kind] in TASKS and kind not in _WITH_EXPERTS


def _classes(task: str) -> dict[str, Any]:
    from transformers.models.auto import modeling_auto

    return getattr(modeling_auto, f"MODEL_FOR_{_HEADS[task][0]}_MAPPING_NAMES")  # type: ignore[no-any-return]


@functools.cache
def _moe_tasks() -> dict[str, str | None]:
    """One model type, with its task, from each package of transformers whose source defines experts."""
    import transformers
    from transformers.models.auto.configuration_auto import model_type_to_module_name

    sources = (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    packages = {source.parent.name for source in sources if _DEFINES_EXPERTS.search(source.read_text())}
    found: dict[str, tuple[str, str | None]] = {}
    for task in _HEADS:
        # A language model alone is smaller than one with encoders, and has the longer name.
        for kind in sorted(_classes(task), key=lambda kind: not kind.endswith("_text")):
            found.setdefault(model_type_to_module_name(kind), (kind, task))
    return dict(found.get(package, (package, None)) for package in packages)


def build(name: str, dtype: torch.dtype = torch.float32) -> nn.Module:
    import transformers

    asked, kind = name.split("/")
    task = _moe_tasks()[kind] if asked == EXPERTS else asked
    if task is None:
        raise LookupError("no auto class builds it")
    lacks_encoder = task == "image-text" and kind in _WITHOUT_ENCODER
    config = transformers.AutoConfig.for_model(kind, **({"vision_config": {}} if lacks_encoder else {}))
    make = getattr(transformers, _HEADS[task][1]).from_config
    if task == "causal" and {"text_encoder", "decoder"} <= set(config.sub_configs):
        config, make = config.decoder, getattr(transformers, _classes(task)[kind])._from_config
    _fill_blanks(config, task)
    if asked == EXPERTS:
        _set(config.get_text_config(), _WITH_EXPERTS)
    config = shrink_config(config, layers=2, expert_degree=2 if asked == EXPERTS else 1)
    _shrink_inputs(config, task)
    with torch.device("meta"):
        size = sum(each.numel() for each in make(copy.deepcopy(config)).parameters())
    if size > _MAX_PARAMETERS:
        raise MemoryError(f"{size:,} parameters after shrinking")
    torch.manual_seed(0)
    model: nn.Module = make(config, dtype=torch.float32).train()
    turn_off_dropout(model)
    for parameter in model.parameters():
        # A gate that starts at zero would hide whatever is behind it.
        if parameter.is_floating_point() and not parameter.any():
            nn.init.normal_(parameter, std=0.02)
    if dtype != torch.float32:
        model.set_experts_implementation("eager")  # type: ignore[operator]
    return model.to(dtype)


def _set(config: Any, table: dict[str, dict[str, Any]]) -> None:
    for path, value in table.get(config.model_type, {}).items():
        *parents, name = path.split(".")
        vars(functools.reduce(getattr, parents, config))[name] = copy.deepcopy(value)


def _fill_blanks(config: Any, task: str) -> None:
    """Default configs leave out what every published one sets."""
    values, config.architectures = vars(config.get_text_config()), config.architectures or []
    if task == "causal" and "is_decoder" in values:
        values["is_decoder"] = True
    for name, value in _USUAL_VALUES.items():
        if values.get(name, value) is None:
            values[name] = value
    if values.get("num_key_value_heads", 0) is None:
        values["num_key_value_heads"] = values.get("num_attention_heads")
    if values.get("head_dim", 0) is None and values.get("num_attention_heads") and values.get("hidden_size"):
        values["head_dim"] = values["hidden_size"] // values["num_attention_heads"]
    for name in (
        ("pad_token_id", "decoder_start_token_id") if config.is_encoder_decoder or task == "seq2seq" else ()
    ):
        if getattr(config, name, None) is None:
            setattr(config, name, 0)
    _set(config.get_text_config(), _OWN_VALUES)
    if task == "image-text":
        _join_encoder(config)


def _join_encoder(config: Any) -> None:
    """A default image encoder is often not sized for the default language model."""
    text, vision = config.get_text_config(), vars(getattr(config, "vision_config", None) or config)
    if (
        "out_hidden_size" in vision
        and "hidden_size" in vars(text)
        and "projector_hidden_size" not in vars(config)
    ):
        vision["out_hidden_size"] = text.hidden_size
    for name in ("image_token_index", "image_token_id", "video_token_index"):
        if vars(config).get(name, 0) is None:
            vars(config)[name] = 1000 + ("video" in name)
    if "position_id_per_seconds" in vars(config):
        vars(config).setdefault("vision_start_token_id", 1002)
    rope = vars(text).get("rope_parameters") or {}
    if "rope_type" in rope and "mrope_section" in (text.ignore_keys_at_rope_validation or ()):
        rope.setdefault("mrope_section", _ROPE["mrope_section"])


def _shrink_inputs(config: Any, task: str) -> None:
    # compile guesses an example as long as this, and a recurrent layer is traced token by token.
    text, limit = config.get_text_config(), "max_position_embeddings"
    has_images = task == "image-text" or "num_image_with_embedding" in vars(config)
    # A model with latents predicts every position that it has.
    length = _LONGEST_WITH_IMAGES if has_images else LENGTH if "num_latents" in vars(text) else 2 * LENGTH
    vars(text)[text.attribute_map.get(limit, limit)] = length
    if "axial_pos_shape" in vars(text):
        text.axial_pos_embds = False  # They fix the length of every training batch.
    if task == "image" and not any("window" in key or key == "vision_config" for key in vars(config)):
        side = getattr(config, "image_size", _IMAGE_SIZE)
        largest = _LARGER_IMAGES.get(config.model_type, _IMAGE_SIZE)
        config.image_size = min(side, largest) if isinstance(side, int) else [min(side[0], largest)] * 2
