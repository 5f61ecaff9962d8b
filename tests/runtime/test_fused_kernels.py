import math

import pytest
import torch
from torch import nn

from tests.support.layouts import Trial, passes_for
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
    Trial(model, passes_for(2), rows()).train(rows())
    assert model.blocks[3](rows()[0]).grad_fn.name() == kernel
