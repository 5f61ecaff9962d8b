"""Modules that a pass replaces, with `weights=`, checkpoints and export."""

import warnings

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import stagecut as sc
from tests.runtime.weights.test_weights import on_meta, scrambled
from tests.support.layouts import passes_for
from tests.support.models import WIDTH, batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step
from tests.support.plain import Stack, rows


class Scaled(nn.Module):
    """Its own weight takes the name that a wrapped layer's had."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = inner, nn.Parameter(torch.linspace(0.5, 1.5, WIDTH, device="cpu"))

    def forward(self, x):
        return self.inner(x) * self.weight


def shallow(name):
    return tiny(name, num_hidden_layers=2, tie_word_embeddings=True)


def start(model, name, path, make=Scaled, stages=1, **options):
    passes = passes_for(stages, extra=[lambda ir: ir.replace_modules(path, make)])
    return sc.Pipeline(sc.compile(model, passes, example=batch_for(name)), microbatches=1, **options)


def load_train_save_and_export(name, path, folder):
    reference, batch = scrambled(shallow(name)), batch_for(name)
    reference.set_submodule(path, Scaled(reference.get_submodule(path)))

    def step(pipe):
        pipe.train_step(batch)
        reference.zero_grad()
        reference_step(reference, [batch])
        assert_same(pipe.full_gradients(), gradients(reference))

    with pytest.warns(UserWarning, match=f"lacks 1 tensor.*: {path}.weight"):
        pipe = start(on_meta(shallow, name), name, path, zero=3, weights=folder / "start")
    step(pipe)
    optimizer, expected = (torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (pipe, reference))
    optimizer.step()
    expected.step()
    pipe.save(folder / "checkpoint", optimizer)
    with pytest.warns(UserWarning, match=f"from_pretrained.*{path}.inner"):
        pipe.save_pretrained(folder / "end")
    step(start(on_meta(shallow, name), name, path, stages=2, weights=folder / "end"))

    resumed = start(shallow(name), name, path, stages=2)
    optimizer = torch.optim.SGD(resumed.parameters(), 0.1, 0.9)
    resumed.load(folder / "checkpoint", optimizer)
    step(resumed)
    optimizer.step()
    expected.step()
    assert_same(resumed.full_state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("llama", "model.layers.0.self_attn.q_proj"),
        ("llama", "model.embed_tokens"),
        ("mixtral", "model.layers.1.mlp"),
    ],
)
def test_a_wrapped_module_keeps_its_weights_from_folder_to_folder(name, path, ranks, tmp_path):
    scrambled(shallow(name)).save_pretrained(tmp_path / "start")
    ranks.run(2, load_train_save_and_export, name, path, tmp_path)


def test_layers_that_a_pass_renumbers_keep_their_own_weights(tmp_path):
    def build():
        return Stack(2, lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))

    def prepend(ir):
        ir.replace_modules("blocks.0", lambda old: nn.Sequential(nn.Identity(), *old))

    original = build()
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    program = sc.compile(on_meta(build), passes_for(1, extra=[prepend]), example=rows())
    pipe = sc.Pipeline(program, weights=tmp_path)
    pipe.train_step(rows())
    original.blocks[0] = nn.Sequential(nn.Identity(), *original.blocks[0])
    reference_step(original, [rows()])
    assert_same(pipe.full_gradients(), gradients(original))


def test_a_replacement_with_the_same_names_loads_and_exports_as_the_original(tmp_path):
    original, batch = scrambled(shallow("llama")), batch_for("llama")
    original.save_pretrained(tmp_path / "start")

    def make(old):
        return nn.RMSNorm(WIDTH, old.variance_epsilon)

    with warnings.catch_warnings(action="error", category=UserWarning):
        pipe = start(on_meta(shallow, "llama"), "llama", "*norm", make, weights=tmp_path / "start")
        pipe.save_pretrained(tmp_path / "end")
    pipe.train_step(batch)
    reference_step(original, [batch])
    assert_same(pipe.full_gradients(), gradients(original))
    assert_same(type(original).from_pretrained(tmp_path / "end").state_dict(), original.state_dict())
