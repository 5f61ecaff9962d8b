import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from stagecut.runtime import cross_entropy as entropy
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same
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


def with_gradients(function, inputs, **options):
    output = function(*inputs, **options)
    seed = torch.rand(output.shape, generator=torch.Generator().manual_seed(1)) / max(1, output.numel())
    trained = [each for each in inputs if each.requires_grad]
    return dict(enumerate([output, *torch.autograd.grad(output, trained, seed * math.sqrt(output.numel()))]))


@settings(max_examples=20)
@given(
    spread=st.sampled_from([1, 5, 100]),
    ignored=st.sampled_from([-100, 0]),
    ignored_rows=st.integers(0, 31),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_cross_entropy_is_torchs(spread, ignored, ignored_rows, reduction):
    torch.manual_seed(0)
    inputs = (spread * torch.randn(32, 1 << 15)).requires_grad_(), torch.randint(1 << 15, (32,))
    inputs[1][:ignored_rows] = ignored
    options = {"ignore_index": ignored, "reduction": reduction}
    actual = with_gradients(entropy.cross_entropy, inputs, **options)
    assert actual[0].grad_fn.name() == "_CrossEntropyBackward"
    assert_same(actual, with_gradients(functional.cross_entropy, inputs, **options))


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"reduction": "none"}, {"weight": True}])
def test_cross_entropy_keeps_other_options(options):
    torch.manual_seed(0)
    inputs = torch.randn(32, 1 << 15, requires_grad=True), torch.randint(1 << 15, (32,))
    options = {"weight": torch.rand(1 << 15)} if "weight" in options else options
    expected = with_gradients(functional.cross_entropy, inputs, **options)
    assert_same(with_gradients(entropy.cross_entropy, inputs, **options), expected)


def test_rotary_tables_are_made_once_a_step():
    model, batch = tiny("llama"), batch_for("llama")
    trial = Trial(model, passes_for(2), batch, microbatches=4)
    trial.step(batch)
    rotary = type(model.model.rotary_emb)
    with mock.patch.object(rotary, "forward", autospec=True, side_effect=rotary.forward) as forward:
        trial.pipe.train_step(batch)
    assert forward.call_count == 2
