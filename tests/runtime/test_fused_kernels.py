import inspect
import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from stagecut.passes import Recompute
from stagecut.runtime import causal_attention as attention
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


def heads(rows, count, length, by_position=True):
    values = torch.randn(rows, length, count, 8).transpose(1, 2)
    return (values if by_position else values.contiguous()).requires_grad_()


@settings(max_examples=20)
@given(
    rows=st.integers(1, 3),
    key_heads=st.integers(1, 5),
    group=st.integers(1, 3),
    length=st.integers(320, 400),
    scale=st.sampled_from([None, 0.1]),
    by_position=st.booleans(),
)
def test_causal_attention_is_torchs(rows, key_heads, group, length, scale, by_position):
    torch.manual_seed(0)
    inputs = [heads(rows, count, length, by_position) for count in (key_heads * group, key_heads, key_heads)]
    options = {"is_causal": True, "scale": scale, "enable_gqa": group > 1}
    actual = with_gradients(attention.causal_attention, inputs, **options)
    expected = with_gradients(functional.scaled_dot_product_attention, inputs, **options)
    assert_same(actual, expected)
    assert actual[0].transpose(1, 2).is_contiguous() == expected[0].transpose(1, 2).is_contiguous()


def test_causal_attention_declines_what_it_cannot_do():
    query = heads(1, 2, 320)
    assert attention.causal_attention(query, query, query, is_causal=True) is not None
    assert attention.causal_attention(query, query, query) is None
    assert attention.causal_attention(query, query, query, dropout_p=0.1, is_causal=True) is None
    assert attention.causal_attention(query, query, query, torch.zeros(320, 320), is_causal=True) is None
    for other in (heads(1, 2, 321), heads(1, 1, 320), query.double()):
        assert attention.causal_attention(query, other, other, is_causal=True) is None
    with sdpa_kernel(SDPBackend.MATH):
        assert attention.causal_attention(query, query, query, is_causal=True) is None
    with torch.autocast("cpu"):
        assert attention.causal_attention(query, query, query, is_causal=True) is None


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


def train_with_both_kernels(recomputing):
    model = tiny("llama", vocab_size=4096, max_position_embeddings=320)
    if recomputing == "by the model":
        model.gradient_checkpointing_enable()
    batch = batch_for("llama", rows=2, length=320)
    passes = passes_for(2)
    passes[2:2] = [Recompute()] * (recomputing == "by a pass")
    trial = Trial(model, passes, batch_for("llama"), schedule="zb1p")
    with (
        mock.patch.object(attention._Attention, "apply", wraps=attention._Attention.apply) as attended,
        mock.patch.object(entropy._CrossEntropy, "apply", wraps=entropy._CrossEntropy.apply) as scored,
    ):
        trial.step(batch)
    assert "hidden_states" in inspect.signature(model.model.layers[0].self_attn.forward).parameters
    return attended.call_count, scored.call_count


@pytest.mark.parametrize(("recomputing", "runs"), [(None, 1), ("by the model", 2), ("by a pass", 2)])
def test_a_step_uses_the_kernels(ranks, recomputing, runs):
    attended, scored = zip(*ranks.run(2, train_with_both_kernels, recomputing), strict=True)
    assert (sum(attended), scored) == (4 * 2 * runs, (0, 2))


class Attends(nn.Module):
    def __init__(self, around):
        super().__init__()
        self.linear, self.around = nn.Linear(8, 8), around

    def forward(self, x):
        def core(each):
            return functional.scaled_dot_product_attention(each, each, each, is_causal=True)

        return x + self.around(core, self.linear(x)[:, None])[:, 0]


@pytest.mark.parametrize(
    "around",
    [lambda core, x: checkpoint(core, x, use_reentrant=False), lambda core, x: torch.vmap(core)(x[None])[0]],
    ids=["checkpoint", "vmap"],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_attention_inside_a_transform_is_left_alone(around):
    batch = tuple(each[:, None].expand(-1, 320, -1) * torch.rand(320, 1) for each in rows())
    Trial(Stack(2, lambda: Attends(around)), passes_for(2), batch).step(batch)


def test_rotary_tables_are_made_once_a_step():
    model, batch = tiny("llama"), batch_for("llama")
    trial = Trial(model, passes_for(2), batch, microbatches=4)
    trial.step(batch)
    rotary = type(model.model.rotary_emb)
    with mock.patch.object(rotary, "forward", autospec=True, side_effect=rotary.forward) as forward:
        trial.pipe.train_step(batch)
    assert forward.call_count == 2
