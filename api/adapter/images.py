"""Where a transformers model keeps its encoders, and which rows of a batch its images belong to."""

import itertools
from typing import Any

import torch

#: For images and videos: the config's placeholder token, and the batch's pixels and grids of patches.
_MEDIA = (
    ("image_token_id", "pixel_values", "image_grid_thw"),
    ("video_token_id", "pixel_values_videos", "video_grid_thw"),
)
PIXELS = tuple(pixels for _, pixels, _ in _MEDIA)


def encoder_paths(models: list[tuple[str, Any]]) -> tuple[str, ...]:
    """`models` are the transformers models in a model, by path."""
    configs = [
        getattr(each.config, key, None) for _, each in models for key in ("vision_config", "audio_config")
    ]
    kinds = set(map(type, configs))
    return tuple(path for path, each in models if type(each.config) in kinds)


def lengths_by_row(config: Any, batch: dict[str, Any]) -> dict[str, list[int]]:
    """A processor joins the images of all rows. The placeholder tokens show how many each row has."""
    tensors = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor) and value.ndim}
    tokens = tensors.get("input_ids")
    found: dict[str, list[int]] = {}
    for attribute, pixels, grids in _MEDIA:
        placeholder = getattr(config, attribute, None)
        if tokens is None or tokens.ndim != 2 or not isinstance(placeholder, int) or pixels not in tensors:
            continue
        is_placeholder = (tokens == placeholder).cpu()
        if grids in tensors:
            sizes = tensors[grids].prod(-1).tolist()
        elif len(tensors[pixels]) == len(tokens) and _is_by_row(is_placeholder, tensors[pixels], tensors):
            continue
        else:
            runs = [
                sum(run)
                for row in is_placeholder.tolist()
                for is_run, run in itertools.groupby(row)
                if is_run
            ]
            sizes = runs if len(runs) == len(tensors[pixels]) else [1] * len(tensors[pixels])
        if rows := _sizes_by_row(sizes, is_placeholder.sum(1).tolist()):
            by_length = {sum(sizes): list(map(sum, rows))} if grids in tensors else {}
            by_length[len(sizes)] = list(map(len, rows))
            keys = [key for key in tensors if _pixels_of(key) == pixels and len(tensors[key]) in by_length]
            found |= {key: by_length[len(tensors[key])] for key in keys}
    return found


def _is_by_row(is_placeholder: torch.Tensor, pixels: torch.Tensor, batch: dict[str, Any]) -> bool:
    """With as many entries as rows: each row has one image, or its own padded stack of them."""
    return bool(is_placeholder.any(1).all()) or (pixels.ndim > 4 and "image_sizes" not in batch)


def _pixels_of(key: str) -> str | None:
    if "video" in key or key == "second_per_grid_ts":
        return "pixel_values_videos"
    return "pixel_values" if "pixel_" in key or key.startswith("image_") else None


def _sizes_by_row(sizes: list[int], placeholders: list[int]) -> list[list[int]] | None:
    """Deals out images whose tokens are in proportion to `sizes`. None if a row would end inside one."""
    total, tokens = sum(sizes), sum(placeholders)
    counts = {end * tokens: count for count, end in enumerate([0, *itertools.accumulate(sizes)])}
    ends = [end * total for end in [0, *itertools.accumulate(placeholders)]]
    if not (tokens and total) or not counts.keys() >= set(ends):
        return None
    return [sizes[counts[start] : counts[end]] for start, end in itertools.pairwise(ends)]
