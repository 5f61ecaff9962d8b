"""A batch that a model trains on, found by trying the forms that its forward's arguments suggest."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from stagecut.testing import example_batch
from tools.sweep_models import LENGTH

ROWS = 4
_IGNORED, _PLAIN_TOKENS, _PATCHES_ACROSS = -100, (4, 100), 4

Batch = dict[str, torch.Tensor]


class Inputs(NamedTuple):
    batch: Batch
    #: Whether `compile` can guess such a batch, and so gets no example.
    is_guessable: bool


def halves(batch: Batch) -> list[Batch]:
    """A tensor with one row has the images side by side."""
    parts = {key: value.tensor_split(2, -1 if len(value) == 1 else 0) for key, value in batch.items()}
    return [{key: both[index] for key, both in parts.items()} for index in (0, 1)]


def stand_in_loss(output: Any, batch: Batch) -> torch.Tensor:
    """For a model that takes no labels."""
    first: torch.Tensor = tree_leaves(output)[0]
    return first.square().mean()


def loss_of(model: Any, batch: Batch) -> Any:
    caches = "use_cache" in _arguments(model.forward) or "use_cache" in vars(model.config)
    output = model(
        **{key: value.clone() for key, value in batch.items()}, **({"use_cache": False} if caches else {})
    )
    return output.loss if "labels" in batch else stand_in_loss(output, batch)


def find_inputs(model: Any, with_images: bool) -> Inputs:
    """The first batch that the untouched model runs on. If there is none, the first failure is raised."""
    failures: list[Exception] = []
    for attempt in (_with_images,) if with_images else (_guessed, _unusual, _with_images):
        with _noting(failures):
            for batch in attempt(model, failures):
                batch |= {
                    key: value.to(model.dtype) for key, value in batch.items() if value.is_floating_point()
                }
                with _noting(failures), torch.no_grad():
                    if not loss_of(copy.deepcopy(model), batch).isfinite().all():
                        raise ArithmeticError("its loss is not finite")
                    return Inputs(batch, attempt is _guessed)
    raise failures[0] if failures else LookupError("its inputs have a form of their own")


@contextlib.contextmanager
def _noting(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(error)


def _arguments(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _uneven(batch: Batch, start: int = 0) -> Batch:
    """The last two rows get far fewer targets, so that a miscount shows in every gradient."""
    if "labels" in batch and batch["labels"].ndim > 1:
        batch["labels"][:, :start] = _IGNORED
        batch["labels"][2:, start + 3 :] = _IGNORED
    return batch


def _guessed(model: Any, _: list[Exception]) -> Iterator[Batch]:
    batch = example_batch(model, rows=ROWS, length=LENGTH, padded=True)
    # A decoder that is given nothing may start from random tokens, which each rank would draw for itself.
    if "labels" in batch or "decoder_input_ids" not in _arguments(model.forward):
        yield _uneven(batch)


def _unusual(model: Any, _: list[Exception]) -> Iterator[Batch]:
    """Inputs that are not tokens alone or one plain image."""
    config, accepted = model.config, _arguments(model.forward)
    torch.manual_seed(0)
    tokens, classes = torch.randint(*_PLAIN_TOKENS, (ROWS, LENGTH)), torch.arange(ROWS) % 2
    if hasattr(config, "num_codebooks"):
        yield _uneven({"labels": torch.randint(*_PLAIN_TOKENS, (ROWS, LENGTH, config.num_codebooks))})
    if "input_features" in accepted and hasattr(config, "audio_length_per_tok"):
        sound = torch.randn(ROWS, config.audio_config.num_mel_bins, LENGTH * config.audio_length_per_tok)
        yield _uneven({"input_ids": tokens, "labels": tokens.clone(), "input_features": sound})
    if "input_ids" in accepted:
        yield _uneven({"input_ids": tokens, "labels": tokens.clone()})
        yield {"input_ids": tokens} | (
            {"decoder_input_ids": tokens} if "decoder_input_ids" in accepted else {}
        )
    elif "pixel_values" in accepted:
        for images in _images(model):
            yield images | ({"labels": classes} if "labels" in accepted else {})


def _with_images(model: Any, failures: list[Exception]) -> Iterator[Batch]:
    """Rows of an image and text. A batch counts only if the loss has a gradient for the pixels."""
    for images in _images(model):
        with _noting(failures):
            batch, trial = _text_around(model, _image_tokens(model, images)) | images, copy.deepcopy(model)
            name = next(iter(images))
            pixels = images[name].clone().requires_grad_()
            (gradient,) = torch.autograd.grad(
                loss_of(trial, batch | {name: pixels}), pixels, allow_unused=True
            )
            if gradient is None or not gradient.any():
                raise LookupError("its loss does not depend on the images")
            yield batch


def _images(model: Any) -> Iterator[Batch]:
    """One image for each row, in each form that the model might take, the likeliest first."""
    config, accepted = model.config, _arguments(model.forward)
    vision = getattr(config, "vision_config", None) or getattr(config, "vq_config", None) or config

    def setting(default: int, *names: str) -> int:
        found = [getattr(each, name, None) for each in (vision, config) for name in names]
        value = next(filter(None, found), default)
        return int(value[0] if isinstance(value, list | tuple) else value)

    patch, channels = setting(16, "model_patch_size", "patch_size"), setting(3, "num_channels", "in_channels")
    side, frames = setting(_PATCHES_ACROSS * patch, "image_size"), setting(1, "temporal_patch_size")
    across, flat = _PATCHES_ACROSS, channels * patch * patch
    patches = across * across
    others = {
        "image_grid_thw": [1, across, across],
        "image_grid_hw": [across, across],
        "spatial_shapes": [across, across],
        "image_sizes": [side, side],
        "target_sizes": [across, across],
        "image_merge_sizes": 1,
    }
    extras = {key: torch.tensor([value] * ROWS) for key, value in others.items() if key in accepted}
    if (
        "image_sizes" in extras
        and hasattr(config, "image_seq_length")
        and not hasattr(config, "image_grid_pinpoints")
    ):
        del extras["image_sizes"]  # Its encoder takes one size.
    if getattr(config, "num_experts", 1) > 1 and "dataset_index" in accepted:
        extras["dataset_index"] = torch.arange(ROWS) % config.num_experts
    if accepted & {"image_grid_thw", "image_grid_hw"}:
        cells, merged = ROWS * patches, patch * setting(1, "spatial_merge_size")
        shapes = [(cells, flat * frames), (cells, channels, patch, patch), (cells, flat), (cells, flat * 2)]
        shapes.append((cells, frames, merged, merged, channels))
    elif "flattened_patches" in accepted:
        shapes = [(ROWS, patches, 2 + vision.patch_embed_hidden_size)]
    elif "target_sizes" in accepted:
        shapes = [(1, channels, patch, ROWS * patches * patch)]
    elif "spatial_shapes" in accepted:
        shapes = [(ROWS, patches, flat)]
        extras["pixel_attention_mask"] = torch.ones(ROWS, patches, dtype=torch.long)
    elif "image_position_ids" in accepted:
        across = 2 * setting(1, "pooling_kernel_size")
        shapes = [(ROWS, across * across, flat)]
        extras["image_position_ids"] = torch.cartesian_prod(*[torch.arange(across)] * 2).repeat(ROWS, 1, 1)
    elif "aspect_ratio_ids" in accepted:
        tiles = vision.max_num_tiles
        shapes = [(ROWS, 1, tiles, channels, side, side)]
        extras["aspect_ratio_ids"] = torch.ones(ROWS, 1, dtype=torch.long)
        extras["aspect_ratio_mask"] = (torch.arange(tiles) == 0).long().repeat(ROWS, 1, 1)
    else:
        size = getattr(vision, "image_size", None)
        image = (channels, *(size if isinstance(size, list | tuple) else (side, side)))
        shapes = [*((ROWS, *tiles, *image) for tiles in ((), (1,), (2,))), (ROWS, patches, flat)]
        if "pixel_attention_mask" in _required(model):
            extras["pixel_attention_mask"] = torch.ones(ROWS, 1, dtype=torch.bool)
    name = next(
        filter(accepted.__contains__, ("pixel_values", "pixel_values_images", "flattened_patches")), None
    )
    generator = torch.Generator().manual_seed(0)
    if "high_res_pixel_values" in accepted:
        side = config.high_res_vision_config.image_size
        extras["high_res_pixel_values"] = torch.randn(ROWS, channels, side, side, generator=generator)
    for shape in shapes if name else ():
        pixels = torch.randn(shape, generator=generator).to(model.dtype)
        if name == "flattened_patches":  # Each starts with its row and column.
            pixels[..., :2] = torch.cartesian_prod(*[torch.arange(1, across + 1)] * 2)
        yield {str(name): pixels} | extras


def _encoder(model: Any) -> Any:
    owners = (model.base_model, model)
    return next((each.get_image_features for each in owners if hasattr(each, "get_image_features")), None)


def _required(model: Any) -> set[str]:
    """The arguments without which it cannot encode an image."""
    parameters = inspect.signature(_encoder(model)).parameters if _encoder(model) else {}
    return {name for name, each in parameters.items() if each.default is each.empty}


def _image_tokens(model: Any, images: Batch) -> int:
    """How many tokens stand for one image."""
    if count := vars(model.config).get("num_query_tokens") or vars(model.config).get("latent_query_num"):
        return int(count)
    if (encode := _encoder(model)) is None:
        return 0
    with torch.no_grad():
        pixels, *others = images
        output = encode(images[pixels], **{key: images[key] for key in others if key in _arguments(encode)})
    features = getattr(output, "pooler_output", None)
    features = tree_leaves(output)[:1] if features is None else tree_leaves(features)
    return int(sum(each.shape[:-1].numel() for each in features)) // ROWS


def _text_around(model: nn.Module, image_tokens: int) -> Batch:
    config: Any = model.config
    accepted, start = _arguments(model.forward), 2
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(*_PLAIN_TOKENS, (ROWS, image_tokens + LENGTH), generator=generator)
    names = ("image_token_id", "image_token_index", "video_token_index")
    placeholder = next((token for name in names if (token := getattr(config, name, None)) is not None), None)
    is_image = torch.zeros_like(tokens)
    if (opening := getattr(config, "vision_start_token_id", None)) and "mm_token_type_ids" not in accepted:
        tokens[:, start - 1] = opening
    if placeholder is not None or "image_embeds_position_mask" in accepted:
        is_image[:, start : start + image_tokens] = 1
    if placeholder is not None:
        tokens[tokens == placeholder] = _PLAIN_TOKENS[1]
        tokens = tokens.masked_fill(is_image.bool(), placeholder)
    padding = torch.arange(tokens.shape[1]).flip(0) < torch.arange(ROWS)[:, None]
    batch = {
        "input_ids": tokens,
        "attention_mask": (~padding).long(),
        "labels": tokens.masked_fill(padding, _IGNORED),
    }
    marks = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids", "image_embeds_position_mask")
    batch |= dict.fromkeys(marks, is_image)
    if "flattened_patches" in accepted and "input_ids" not in accepted:
        del batch["attention_mask"]  # It is the patches'.
    batch |= {"qformer_input_ids": tokens[:, -4:], "image_attention_mask": torch.ones_like(tokens)[..., None]}
    return _uneven({key: value for key, value in batch.items() if key in accepted}, start + image_tokens)
