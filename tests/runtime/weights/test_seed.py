"""Filling a model from its own initialiser, against the same model built in memory."""

import itertools
import math
import random

import pytest
import torch
import transformers
from torch import nn

from stagecut.compiler.errors import StagecutError
from stagecut.runtime.weights import initialiser
from tests.runtime.weights.test_weights import (
    assert_same,
    filled,
    infos,
    middle,
    on_meta,
    read,
    source_for,
    tensors_of,
)
from tests.support.models import DENSE, MOE, tiny


def assert_initialised_like(values, build):
    """Elements that two real builds agree on are equal; the others have the same spread."""
    builds = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        builds.append(tensors_of(build()))
    assert values.keys() == builds[0].keys()
    for name, value in values.items():
        one, other = builds[0][name], builds[1][name]
        fixed = one == other
        assert torch.equal(value[fixed], one[fixed]), name
        if (count := int((~fixed).sum())) > 8:
            spread = torch.cat([one[~fixed], other[~fixed]]).std()
            assert abs(math.log(value[~fixed].std() / spread)) < 4 / math.sqrt(count), name
            assert abs(value[~fixed].mean() - one[~fixed].mean()) < 7 * spread / math.sqrt(count), name


@pytest.mark.parametrize("name", DENSE + MOE)
def test_a_seed_initialises_as_the_model_does(name):
    model = on_meta(tiny, name)
    values = filled(model, seed=0)
    assert_initialised_like(values, lambda: type(model)(model.config))
    drawn = [tuple(each.flatten()[-4:].tolist()) for key, each in values.items() if key in infos(model)]
    drawn = [tail for tail in drawn if len(set(tail)) > 1]
    assert len(set(drawn)) == len(drawn)


def test_range_padding_row_and_residual_scale():
    values = filled(
        on_meta(tiny, "llama", initializer_range=0.5, pad_token_id=3, tie_word_embeddings=True), seed=0
    )
    table = values["model.embed_tokens.weight"]
    assert table.std().item() == pytest.approx(0.5, rel=0.1)
    assert table.any(dim=1).tolist() == [row != 3 for row in range(64)]
    assert (values["model.norm.weight"] == 1).all()
    values = filled(on_meta(tiny, "gpt2", n_embd=64), seed=0)
    assert values["transformer.h.1.mlp.c_proj.weight"].std().item() == pytest.approx(0.02 / 8**0.5, rel=0.03)


@pytest.mark.parametrize("name", ["t5", "mixtral", "vit"])
def test_values_depend_on_the_seed_alone(name):
    model = on_meta(tiny, name)
    states = torch.get_rng_state(), random.getstate()
    values = filled(model, seed=5)
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1] == random.getstate()
    assert all(each.is_meta for each in tensors_of(model).values())

    torch.manual_seed(99)
    source, other = source_for(model, seed=5), source_for(model, seed=6)
    for info in list(infos(model).values())[::-3]:
        assert_same(read(source, info, middle(info.shape)), values[info.name][middle(info.shape).slices])
        assert torch.equal(read(other, info), values[info.name]) == (values[info.name].unique().numel() == 1)


class Rescaled(nn.Module):
    """One method that goes over the whole model, after its layers' own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
        self.mirror = nn.Linear(32, 32)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32)
        self.gain = nn.Parameter(torch.empty(32))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self):
        for depth, layer in enumerate(self.layers, 1):
            layer.weight.mul_(1 / depth)
            nn.init.trunc_normal_(layer.bias, mean=3, a=2.5, b=4)
        self.mirror.weight.copy_(self.layers[2].weight.T)
        self.mirror.bias.data = torch.arange(32.0)
        self.gain = nn.Parameter(torch.full((32,), 0.25))


def test_a_parent_that_rewrites_its_children_costs_one_tensor_at_a_time(monkeypatch):
    made, unset = [], initialiser._unset
    monkeypatch.setattr(initialiser, "_unset", lambda slot: made.append(slot.name) or unset(slot))
    model = on_meta(Rescaled)
    values = filled(model, seed=0)
    assert sorted(made) == sorted([*values, "layers.2.weight"])
    assert_initialised_like(values, Rescaled)
    assert_same(values["mirror.weight"], values["layers.2.weight"].T)
    for one, other in itertools.combinations(range(4), 2):
        assert not (values[f"layers.{one}.bias"] == values[f"layers.{other}.bias"]).any()


class Scale(nn.Module):
    def __init__(self, width, start):
        super().__init__()
        self.width, self.start = width, start
        self.scale = nn.Parameter(torch.full((width,), start))
        self.noise = nn.Parameter(torch.randn(width))
        self.register_buffer("mask", torch.ones(width, width).tril(), persistent=False)


def test_values_set_only_in_a_constructor():
    def build():
        return nn.Sequential(Scale(64, 0.1), Scale(64, 0.3))

    values = filled(on_meta(build), seed=0)
    assert_initialised_like(values, build)
    assert not torch.equal(values["0.noise"], values["1.noise"])


def test_a_transformers_model_with_weight_norm_and_batch_norm():
    config = transformers.Wav2Vec2ConformerConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8,),
        conv_stride=(2,),
        conv_kernel=(3,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    model = on_meta(transformers.Wav2Vec2ConformerModel, config)
    assert_initialised_like(filled(model, seed=0), lambda: transformers.Wav2Vec2ConformerModel(config))


class Forgetful(nn.Module):
    """Its argument is not kept, so the constructor cannot be run again."""

    def __init__(self, start=1.0):
        super().__init__()
        self.never = nn.Parameter(torch.full((4,), start))
        self.scaled = nn.Parameter(torch.full((4,), start))
        self.one_row = nn.Parameter(torch.full((4, 4), start))
        self.fine = nn.Parameter(torch.empty(4))

    def reset_parameters(self):
        self.scaled.mul_(2)
        self.one_row[0].zero_()
        self.fine.zero_()


def test_what_no_initialiser_sets_is_refused_by_name():
    with pytest.raises(StagecutError, match=r"3 tensor\(s\).*: never, scaled, one_row\..*reset_parameters"):
        source_for(on_meta(Forgetful, 0.5), seed=0)


class Broken(nn.Linear):
    def reset_parameters(self):
        if not self.weight.is_meta:
            nn.init.zeros_(self.weight)
            raise ValueError("no gain")


class HalfTwice(nn.Linear):
    def reset_parameters(self):
        for _ in range(2):
            nn.init.zeros_(self.weight[:1])


def test_a_failing_or_partial_initialiser_never_leaves_junk():
    with pytest.raises(StagecutError, match=r"reset_parameters\(\) raised ValueError: no gain"):
        source_for(on_meta(Broken, 2, 2), seed=0)
    with pytest.raises(StagecutError, match="leaves part of weight unset"):
        filled(on_meta(HalfTwice, 2, 2, bias=False), seed=0)


def test_real_tensors_of_a_partly_meta_model_keep_their_values():
    model = nn.Sequential(on_meta(nn.Linear, 4, 4), nn.Linear(4, 4))
    before = model[1].weight.detach().clone()
    assert_same(filled(model, seed=0)["1.weight"], before)
    assert_same(model[1].weight.detach(), before)


def test_a_meta_tensor_that_is_only_an_attribute_is_refused():
    model = on_meta(nn.Linear, 4, 4)
    model.mask = torch.ones(4, device="meta")
    with pytest.raises(StagecutError, match=r"plain attributes: mask\. .*register_buffer"):
        source_for(model, seed=0)
