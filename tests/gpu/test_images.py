"""A vision-language model whose encoder and positions read sizes from tensors on the device."""

import pytest

from tests.support.flash import flash_kernels
from tests.support.images import batch_for, tiny
from tests.support.layouts import passes_for
from tests.support.on_gpu import GpuTrial

KIND, SQUARE, WIDE = "qwen2_5_vl", (2, 2), (2, 3)


def with_images(attention):
    model = tiny(KIND, layers=2)
    model.config._attn_implementation = attention
    with flash_kernels():
        first, text = batch_for(KIND, [[SQUARE], [WIDE]]), batch_for(KIND, [[], []])
        trial = GpuTrial(model, first, passes_for(2, cuts=["model.visual.blocks.1"]))
        trial.step(first, text)
        counts = trial.step(batch_for(KIND, [[], [SQUARE, WIDE]], seed=1), text)
        assert counts.lowerings == 0


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_images_in_other_places_are_not_lowered(gpus, attention):
    gpus.run(2, with_images, attention)
