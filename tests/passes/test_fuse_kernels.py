import math
from unittest import mock

import pytest
import torch
from torch import nn

from stagecut.passes import FuseKernels
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import Block, Stack, rows


class Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class AlmostGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(("activation", "kernel"), [(Gelu, "GeluBackward0"), (AlmostGelu, "MulBackward0")])
def test_only_the_real_gelu_is_fused(activation, kernel):
    model = Stack(block=lambda: nn.Sequential(Block(), activation()))
    Trial(model, passes_for(2, extra=[FuseKernels()]), rows()).train(rows())
    assert model.blocks[3](rows()[0]).grad_fn.name() == kernel


def test_rotary_tables_are_made_once_a_step():
    model, batch = tiny("llama"), batch_for("llama")
    trial = Trial(model, passes_for(2), batch, microbatches=4)
    trial.step(batch)
    rotary = type(model.model.rotary_emb)
    with mock.patch.object(rotary, "forward", autospec=True, side_effect=rotary.forward) as forward:
        trial.pipe.train_step(batch)
    # The rehearsal calls it too, on tensors without values.
    assert sum(not call.args[1].is_meta for call in forward.call_args_list) == 2
