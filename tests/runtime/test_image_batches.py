"""Splitting a processor's batch, in which the images of all rows are joined."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from stagecut.adapter.images import lengths_by_row
from stagecut.runtime.batches import split_batch
from tests.support.images import IMAGE_TOKEN, batch_for

CONFIG = SimpleNamespace(image_token_id=IMAGE_TOKEN)
SIZES = st.tuples(st.integers(1, 2), st.integers(1, 3))


@given(st.lists(st.lists(SIZES, max_size=2), min_size=1, max_size=5), st.integers(1, 6), st.booleans())
def test_each_microbatch_gets_the_images_of_its_rows(rows, count, has_grids):
    kind = "qwen2_vl" if has_grids else "llava"
    batch = dict(reversed(batch_for(kind, rows).items()))
    parts, start = split_batch(batch, count, lengths_by_row(CONFIG, batch)), 0
    assert len(parts) == min(count, len(rows))
    for part in parts:
        end = start + len(part["input_ids"])
        alone = batch_for(kind, rows[start:end])
        assert {key: each.shape for key, each in part.items()} == {
            key: each.shape for key, each in alone.items()
        }
        start = end
    for key, whole in batch.items():
        assert torch.equal(torch.cat([part[key] for part in parts if key in part]), whole)


def test_a_padded_stack_of_images_for_each_row_splits_by_rows():
    batch = batch_for("llava", [[(2, 2), (2, 2)], []]) | {"pixel_values": torch.zeros(2, 2, 3, 4, 4)}
    assert lengths_by_row(CONFIG, batch) == {}
    tiled = batch | {"image_sizes": torch.ones(2, 2)}
    assert lengths_by_row(CONFIG, tiled) == {"pixel_values": [2, 0], "image_sizes": [2, 0]}


def test_images_and_videos_are_dealt_out_apart():
    batch = {
        "input_ids": torch.tensor([[7, 7, 0], [8, 7, 0]]),
        "pixel_values": torch.zeros(12, 1),
        "image_grid_thw": torch.tensor([[1, 2, 4], [1, 2, 2]]),
        "pixel_values_videos": torch.zeros(4, 1),
        "video_grid_thw": torch.tensor([[1, 2, 2]]),
    }
    found = lengths_by_row(SimpleNamespace(image_token_id=7, video_token_id=8), batch)
    assert list(found.values()) == [[8, 4], [1, 1], [0, 4], [0, 1]]
