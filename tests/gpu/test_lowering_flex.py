"""A `BlockMask` is made by each stage, and holds each microbatch's own padding or packing."""

import pytest
import torch

from tests import emulated_cuda
from tests.gpu.test_lowering import later_step, microbatch, negate_twice
from tests.support.layouts import passes_for
from tests.support.models import tiny
from tests.support.on_gpu import GpuTrial

#: A graph that torch.compile made, and a backward with no line outside torch.
IN_TORCH = ("<eval_with_key>", "torch, on autograd's thread")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("kinds", "extra"), [(["right", "packed"], []), (["right"], [negate_twice])])
def test_flex_attention_is_cut_and_lowered_once_for_a_shape(kinds, extra):
    options = {"num_hidden_layers": 2, "head_dim": 16, "attn_implementation": "flex_attention"}
    model = tiny("llama", use_cache=False, **options)
    # The emulated device runs no generated kernel, so torch's own graphs run unfused, with their syncs.
    with torch.compiler.set_stance(force_backend="eager" if emulated_cuda.is_active() else None):
        trial = GpuTrial(model, microbatch(kinds[0], 0), passes_for(2, extra=extra))
        assert len(trial.pipe.plan.to_dict()["transfers"][0]["tensors"]) == 1
        for kind in kinds:
            sources = later_step(trial, kind).sync_sources
            assert {each for each in sources if not each.startswith(IN_TORCH)} == set()
