"""Tiny vision-language models, and batches whose rows have any number of images."""

import torch
import transformers

IMAGE_TOKEN, VIDEO_TOKEN = 60, 61
_PATCH, _SIDE, _IGNORED = 2, 4, -100
_TEXT = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_VISION = {
    "qwen2_5_vl": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "out_hidden_size": 16,
        "num_heads": 2,
        "window_size": 4 * _PATCH,
        "fullatt_block_indexes": [1],
    },
    "qwen2_vl": {"embed_dim": 16, "hidden_size": 16, "mlp_ratio": 1, "num_heads": 2},
    "llava": {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": _SIDE},
}


def tiny(kind, layers=4, vision_layers=2):
    text, vision = _TEXT | {"num_hidden_layers": layers}, _VISION[kind] | {"patch_size": _PATCH}
    tokens = {"image_token_id": IMAGE_TOKEN}
    if kind == "llava":
        vision |= {"num_hidden_layers": vision_layers}
    else:
        text, vision = text | _ROPE, vision | {"depth": vision_layers}
        tokens["video_token_id"] = VIDEO_TOKEN
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **tokens)
    torch.manual_seed(0)
    return transformers.AutoModelForImageTextToText.from_config(config).train()


def batch_for(kind, rows, length=24, seed=0):
    """As a processor makes it. A row is a list of its images' sizes, in tokens down and across."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, IMAGE_TOKEN, (len(rows), length), generator=generator)
    for index, row in enumerate(rows):
        start = 1 + (seed + index) % 3
        for height, width in row:
            tokens[index, start : start + height * width] = IMAGE_TOKEN
            start += height * width + 1
    is_image = tokens == IMAGE_TOKEN
    mask = torch.arange(length) < length - (seed + torch.arange(len(rows))[:, None]) % 3
    labels = tokens.masked_fill(is_image | ~mask, _IGNORED)
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
    sizes = [size for row in rows for size in row]
    if kind == "llava":
        images = {"pixel_values": torch.randn(len(sizes), 3, _SIDE, _SIDE, generator=generator)}
    else:
        batch["mm_token_type_ids"] = is_image.long()
        pixels = torch.randn(4 * int(is_image.sum()), 3 * 2 * _PATCH**2, generator=generator)
        grids = torch.tensor([[1, 2 * height, 2 * width] for height, width in sizes])
        images = {"pixel_values": pixels, "image_grid_thw": grids}
    return batch | images if sizes else batch
