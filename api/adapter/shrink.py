"""Turns a transformers config into a small one of the same structure, going by attribute names alone."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

from stagecut.adapter.private import layer_overrides

_WIDTH, _HEADS, _HEAD_SIZE, _VOCABULARY, _EXPERTS = 64, 4, 16, 256, 8
_PATCHES_ACROSS = 4
#: A per-layer list with more distinct values than this holds indices or scales, not kinds of layer.
_MOST_KINDS = 5
#: Up to here the kept layers are the first ones, so that rules which go by a layer's index still hold.
_LONGEST_PREFIX = 12

_LAYER_COUNT = re.compile(
    r"(\w+_)?(num_hidden_layers|(en|de)coder_layers)|n_layers?|num_layers|num_blocks|depth"
    r"|num_self_attends_per_block"
)
_LAYER_INDICES = re.compile(r"\w+_(layers|layer_ids|idxs|indexes|layers_indices)")
_LAYER_PERIOD = re.compile(
    r"\w*(layer_period|every_n_layers|layer_interval|layer_step|layer_freq|sparse_step|window_pattern)"
    r"|full_attention_interval|layer_group_size"
)
_LEADING_LAYERS = re.compile(r"first_k_dense_replace|num_dense_layers|moe_layer_start_index")
_STAGE_DEPTHS = re.compile(r"depths?|num_block_repeats|stage_numb_of_layers|block_sizes")
_HEAD_COUNT = re.compile(r"(\w+_)?(heads|n_head)(_per_layer)?")
_SHARED_HEADS = re.compile(r"\w*(key_value|kv|key)_heads|num_query_groups")
_HEAD_WIDTH = re.compile(r"\w*(head_?dim|head_size|d_head)|d_kv|dim_head|kv_channels")
_WIDE = re.compile(
    r"(?!pos_emb_width)"
    r"\w*(hidden_size|hidden_dim|intermediate_size|ffn_dim|embed_dim|embedding_(size|dim)|output_dim|_width)\w*"
    r"|d_model|d_ff|dff|d_inner|n_inner|n_embd|dim|dim_ff|emb_dim|mlp_dim|word_embed_proj_dim|\w*d_ssm"
    r"|projection_dim|projector_\w+_dim|feed_forward_size|d_latents|adapter_\w+_(dim|size)|\w+_bottleneck_size"
    r"|downsample_channels"
)
_VOCABULARY_SIZE = re.compile(r"(?!type_)(\w+_)?vocab(_size\w*)?")
_TOKEN = re.compile(r"\w+_token_(id|index)")
_EXPERT_COUNT = re.compile(r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num")
_LIMITS = {
    re.compile(r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"): 2,
    re.compile(r"(mamba_)?n_groups?|num_expert_group"): 2,
    re.compile(r"topk_group|cross_attn_k"): 1,
    re.compile(r"\w+_rank|\w*state_size|\w*d_state|num_latents|latent_query_num"): 16,
    re.compile(r"rotary_dim|sliding_window(_size)?|(mamba_)?chunk_size"): 8,
    re.compile(r"max_position_embeddings|n_positions|max_seq_len"): 512,
}
#: In a config that only joins its parts. A merged patch is four of the language model's width.
_PROJECTOR_WIDTHS = {
    "projector_hidden_size": _WIDTH,
    "projection_hidden_size": _WIDTH,
    "vision_hidden_size": _WIDTH,
    "merged_hidden_size": 4 * _WIDTH,
    "out_hidden_size": 4 * _WIDTH,
}
_RANDOM = re.compile(r"\w*(drop|jitter|noise)\w*|mask_(time|feature)_prob")


def shrink_config(config: Any, layers: int, expert_degree: int) -> Any:
    small = copy.deepcopy(config)
    parts = list(_nested(small))
    # A part may be sized to fit another, as a projector is to the language model.
    hidden_sizes = {size for part in parts if (size := _hidden_size(part))}
    tokens: dict[int, int] = {}
    for part in parts:
        # Written directly: setters check one value against others that are not changed yet.
        values = vars(part)
        values.pop("quantization_config", None)
        _shrink_vocabulary(values, tokens)
        stages = [name for name in values if _STAGE_DEPTHS.fullmatch(name) and _is_numbers(values[name])]
        for name in stages:
            values[name] = _shallow_stages(values[name], values.get("drop_path_rate"))
        if stages and type(values.get("num_filters")) is int:
            # It doubles at each stage.
            values["num_filters"] = min(values["num_filters"], 4)
        # An image pyramid's widths, strides and windows depend on each other; shallow, it is small.
        if not stages:
            _shrink_depth(values, layers)
        for name in ("out_hidden_size", "projection_dim") if stages else ():
            if type(values.get(name)) is int and values[name] in hidden_sizes:
                values[name] = min(values[name], _WIDTH)
        if stages and values.get("conv_kernel_size") and _is_numbers(values.get("hidden_sizes")):
            values["hidden_sizes"] = _each(values["hidden_sizes"], lambda width: min(width, _WIDTH))
        if not stages or "vocab_size" in values:
            hidden, whole = _hidden_size(part), dict(values)
            for own in (values, *layer_overrides(values).values()):
                # One layer's own values shrink as they would in a config of their own.
                merged = own if own is values else copy.deepcopy(whole | own)
                _shrink_widths(merged, hidden, hidden_sizes)
                _shrink_counts(merged, expert_degree)
                own.update({name: merged[name] for name in own})
    for part in parts:
        if any(vars(part).get("vision_config") is other for other in parts):
            _fit_encoders(part)
    return small


def _fit_encoders(config: Any) -> None:
    """Makes what a multimodal model says of its image encoder fit the small one."""
    values, vision = vars(config), vars(config.vision_config)
    side, patch, depth = (vision.get(name) for name in ("image_size", "patch_size", "num_hidden_layers"))
    if type(depth) is int and "vision_feature_layer" in values:
        within = _each(values["vision_feature_layer"], lambda layer: max(-depth - 1, min(layer, depth)))
        values["vision_feature_layer"] = within
    if "vision_output_dim" in vision and "intermediate_layers_indices" in vision:
        vision["vision_output_dim"] = vision["hidden_size"] * (len(vision["intermediate_layers_indices"]) + 1)
    if type(side) is not int or type(patch) is not int:
        return
    patches = (side // patch) ** 2
    for part in _nested(config):
        if type(vars(part).get("mm_tokens_per_image")) is int:
            part.mm_tokens_per_image = min(part.mm_tokens_per_image, patches)
    if values.get("image_grid_pinpoints"):
        values["image_grid_pinpoints"] = [[side, side]]
    if values.get("projector_patch_to_query_dict"):
        values["projector_patch_to_query_dict"] = {patches: values["max_value_projector_patch_to_query_dict"]}


def is_random_rate(name: str, value: Any) -> bool:
    """Whether an attribute of a config or module is a rate of dropout, layer drop or router noise."""
    return isinstance(value, float) and 0 < value <= 1 and bool(_RANDOM.fullmatch(name))


def special_tokens(config: Any) -> set[int]:
    return {
        token
        for part in _nested(config)
        for name, value in vars(part).items()
        if _TOKEN.fullmatch(name)
        for token in (value if _is_numbers(value) else [value])
        if isinstance(token, int)
    }


def _nested(config: Any) -> Iterator[Any]:
    from transformers import PreTrainedConfig

    yield config
    for value in list(vars(config).values()):
        if isinstance(value, PreTrainedConfig):
            yield from _nested(value)


def _hidden_size(config: Any) -> int | None:
    values = vars(config)
    names = (config.attribute_map.get("hidden_size"), "hidden_size", "d_model", "embed_dim")
    return next((values[name] for name in names if type(values.get(name)) is int), None)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(type(each) is int for each in value)


def _each(value: Any, change: Any) -> Any:
    """Changes a whole number, or each in a list of them."""
    if _is_numbers(value):
        return type(value)(change(each) for each in value)
    return change(value) if type(value) is int else value


def _shrink_vocabulary(values: dict[str, Any], tokens: dict[int, int]) -> None:
    def moved(token: int) -> int:
        return token if token < _VOCABULARY // 2 else tokens.setdefault(token, _VOCABULARY - 1 - len(tokens))

    sizes = [each for name, each in values.items() if _VOCABULARY_SIZE.fullmatch(name) and type(each) is int]
    for name, value in values.items():
        if _VOCABULARY_SIZE.fullmatch(name):
            values[name] = _each(value, lambda size: min(size, _VOCABULARY))
        elif _TOKEN.fullmatch(name) and max(sizes, default=_VOCABULARY) >= _VOCABULARY:
            values[name] = _each(value, moved)


def _shallow_stages(depths: Any, drop_rates: Any) -> Any:
    # With a rate for each stage, the n-th stage may read the rate of its own n-th layer.
    least = range(1, len(depths) + 1) if isinstance(drop_rates, list | tuple) else [0] * len(depths)
    return type(depths)(min(depth, max(2, each)) for depth, each in zip(depths, least, strict=True))


def _shrink_depth(values: dict[str, Any], layers: int) -> None:
    counts = {
        name: each for name, each in values.items() if _LAYER_COUNT.fullmatch(name) and type(each) is int
    }
    if not counts:
        return
    depth = counts.get("num_hidden_layers", max(counts.values()))
    lists = {name: each for name, each in values.items() if isinstance(each, list | tuple)}
    indices = {
        name: each
        for name, each in lists.items()
        if _LAYER_INDICES.fullmatch(name) and _is_numbers(each) and len(set(each)) == len(each)
    }
    per_layer = {
        name: each
        for name, each in lists.items()
        if len(each) == depth and name not in indices and not _TOKEN.fullmatch(name)
    }
    columns = [[repr(item) for item in each] for each in per_layer.values()]
    columns += [[str(layer in each) for layer in range(depth)] for each in indices.values()]
    columns = [column for column in columns if len(set(column)) <= _MOST_KINDS]
    first_of_kind: dict[tuple[str, ...], int] = {}
    for layer, kind in enumerate(zip(*columns, strict=True)):
        first_of_kind.setdefault(kind, layer)
    prefix = max([layers, *(layer + 1 for layer in first_of_kind.values() if layer < _LONGEST_PREFIX)])
    for name, value in values.items():
        if type(value) is int and _LAYER_PERIOD.fullmatch(name):
            prefix = max(prefix, value)
        elif type(value) is int and _LEADING_LAYERS.fullmatch(name):
            prefix = max(prefix, value + 1)
    # Hybrid layers may share their attention, which takes two of them.
    hybrids = [[at for at, kind in enumerate(each) if kind == "hybrid"][:2] for each in per_layer.values()]
    kept = sorted({*range(min(prefix, depth)), *first_of_kind.values()}.union(*hybrids))
    overrides = layer_overrides(values)
    renumbered = {kept.index(layer): own for layer, own in overrides.items() if layer in kept}
    overrides.clear()
    overrides.update(renumbered)
    for name, count in counts.items():
        values[name] = min(count, len(kept))
    for name, each in per_layer.items():
        values[name] = type(each)(each[layer] for layer in kept)
    for name, each in indices.items():
        values[name] = type(each)(kept.index(layer) for layer in each if layer in kept)
    if values.get("num_kv_shared_layers"):
        # The last layers reuse the keys of earlier ones, and the first of each kind has none to reuse.
        values["num_kv_shared_layers"] = len(kept) - 1 - kept.index(max(first_of_kind.values(), default=0))


def _shrink_widths(values: dict[str, Any], hidden: int | None, hidden_sizes: set[int]) -> None:
    for name, most in _PROJECTOR_WIDTHS.items() if hidden is None else ():
        if type(values.get(name)) is int:
            values[name] = min(values[name], most)
    if hidden is None or hidden <= _WIDTH:
        return
    before = dict(values)
    query_heads = max(
        (each for name, each in before.items() if _is_query_heads(name) and type(each) is int), default=0
    )
    attention_heads = before.get("num_attention_heads", query_heads)

    def narrowed(width: int) -> int:
        if width in hidden_sizes:
            return min(width, _WIDTH)
        return min(
            width, 4 * _WIDTH, max(_HEAD_SIZE, round(width * _WIDTH / hidden / _HEAD_SIZE) * _HEAD_SIZE)
        )

    for name, value in before.items():
        if _SHARED_HEADS.fullmatch(name):
            values[name] = _each(value, lambda count: _HEADS if count == attention_heads else min(count, 2))
        elif _HEAD_COUNT.fullmatch(name):
            values[name] = _each(value, lambda count: _HEADS if count > 0 else count)
        elif _HEAD_WIDTH.fullmatch(name):
            values[name] = _each(value, lambda size: min(size, _HEAD_SIZE))
        elif _WIDE.fullmatch(name):
            values[name] = _each(value, narrowed)
    _fit_latent_heads(values, before)
    if type(values.get("qk_head_dim")) is int and "qk_rope_head_dim" in values:
        values["qk_head_dim"] = values.get("qk_nope_head_dim", 0) + values["qk_rope_head_dim"]
    _fit_state_space_heads(values)
    _fit_rotary_tables(values.get("rope_parameters"), values.get("partial_rotary_factor") or 1.0)
    if type(values.get("image_size")) is int and type(values.get("patch_size")) is int:
        values["image_size"] = min(values["image_size"], _PATCHES_ACROSS * values["patch_size"])


def _is_query_heads(name: str) -> bool:
    return bool(_HEAD_COUNT.fullmatch(name)) and not _SHARED_HEADS.fullmatch(name)


def _fit_latent_heads(values: dict[str, Any], before: dict[str, Any]) -> None:
    """Where the rotated part of a head is given both as a size and as a share, the two must still agree."""
    head, rotated, plain = (before.get(f"{part}head_dim") for part in ("", "qk_rope_", "qk_nope_"))
    rope = before.get("rope_parameters") or {}
    shares = [each.get("partial_rotary_factor") for each in (rope, *rope.values()) if isinstance(each, dict)]
    if head and rotated and plain and rotated / head in shares:
        values["head_dim"] = values["qk_rope_head_dim"] * head // rotated
        if head == rotated + plain:
            values["qk_nope_head_dim"] = values["head_dim"] - values["qk_rope_head_dim"]


def _fit_state_space_heads(values: dict[str, Any]) -> None:
    """A state-space mixer's heads must fill its inner width exactly."""
    for prefix in ("mamba_", ""):
        expand = values.get(f"{prefix}expand")
        if type(expand) is int:
            inner = values.get(f"{prefix}d_ssm") or expand * _WIDTH
            head_size = values.get(f"{prefix}d_head")
            if prefix and not any(prefix in name and re.search("d_head|head_?dim", name) for name in values):
                # Any number of heads fits, and each may be a loop of its own.
                head_size = inner // 2
            for name in values:
                if (
                    _HEAD_COUNT.fullmatch(name)
                    and prefix in name
                    and "attention" not in name
                    and "key" not in name
                ):
                    values[name] = inner // (head_size if type(head_size) is int else _HEAD_SIZE)
            return


def _fit_rotary_tables(rope: Any, share: float) -> None:
    if not isinstance(rope, dict):
        return
    pairs = int(_HEAD_SIZE * rope.get("partial_rotary_factor", share)) // 2
    for name, value in rope.items():
        if name.endswith("_section") and _is_numbers(value):
            rope[name] = [(pairs + place) // len(value) for place in reversed(range(len(value)))]
        elif name.endswith("_factor") and isinstance(value, list):
            rope[name] = value[:pairs]
        _fit_rotary_tables(value, share)


def _shrink_counts(values: dict[str, Any], expert_degree: int) -> None:
    def fewer_experts(count: int) -> int:
        return min(count, math.lcm(_EXPERTS, math.gcd(count, expert_degree)))

    for name, value in values.items():
        if _EXPERT_COUNT.fullmatch(name):
            values[name] = _each(value, fewer_experts)
        for pattern, limit in _LIMITS.items():
            if pattern.fullmatch(name) and type(value) is int:
                values[name] = min(value, limit)
