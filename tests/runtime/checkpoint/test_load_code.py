"""The model has code of its own for `state_dict` and `load_state_dict`."""

import pytest
import torch
from torch import nn

import stagecut as sc
from tests.support.plain import Stack
from tests.support.research import Case, compiled, net


class Scale(nn.Module):
    """It takes its scale from the first batch, unless it has been loaded."""

    def __init__(self):
        super().__init__()
        self.is_set = False
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("inverse", torch.ones(()), persistent=False)
        self.register_load_state_dict_post_hook(lambda module, _: module.invert())

    def invert(self):
        self.inverse.copy_(1 / self.scale)

    def forward(self, x):
        if not self.is_set:
            self.scale.copy_(x.detach().std())
            self.invert()
            self.is_set = True
        return x * self.inverse.clone()

    def _load_from_state_dict(self, *args):
        self.is_set = True
        super()._load_from_state_dict(*args)


def pipeline(**options):
    case = Case(net(lambda self, x: self.scaled(Stack.run(self, x)), scaled=Scale()))
    return case, sc.Pipeline(compiled(case, options.pop("stages", 1)), microbatches=2, **options)


def resumes(folder, options):
    (case, saved), (_, loaded) = pipeline(**options), pipeline(**options)
    saved.train_step(case.batch(0))
    saved.save(folder)
    loaded.load(folder)
    assert loaded.train_step(case.batch(1)) == saved.train_step(case.batch(1))


@pytest.mark.parametrize("options", [{"stages": 2}, {"zero": 3}])
def test_it_runs_after_a_load(ranks, tmp_path, options):
    ranks.run(2, resumes, tmp_path, options)


@pytest.mark.parametrize("owner", ["head", ""])
def test_code_that_converts_weights_leaves_the_loaded_ones_as_they_are(tmp_path, owner):
    def convert(module, state, *_):
        state["head.weight"] = state["head.weight"].T.clone()
        for each in state.values():
            each.mul_(2)

    case, pipe = pipeline()
    case.model.get_submodule(owner).register_load_state_dict_pre_hook(convert)
    before = pipe.full_state_dict()
    pipe.save(tmp_path)
    pipe.load(tmp_path)
    torch.testing.assert_close(pipe.full_state_dict(), before, rtol=0, atol=0)


def test_the_whole_state_dict_may_have_an_entry_that_is_computed_from_a_weight():
    case, pipe = pipeline()
    case.model.head.register_state_dict_post_hook(lambda head, state, *_: state.update(up=head.bias + 1))
    assert torch.equal(pipe.full_state_dict()["up"], case.model.head.bias + 1)


def test_code_that_cannot_run_is_not_passed_over_silently(tmp_path):
    case, pipe = pipeline()
    pipe.save(tmp_path)
    hook = case.model.register_load_state_dict_pre_hook(lambda module, state, *_: state.pop("steps"))
    with hook, pytest.warns(UserWarning, match=r"are loaded, but .*steps"):
        pipe.load(tmp_path)
    type(case.model).load_state_dict = lambda self, state: None
    with pytest.warns(UserWarning, match=r"Net\.load_state_dict does not run"):
        pipe.load(tmp_path)


def version_moves(folder):
    model = net()
    pipe = sc.Pipeline(compiled(Case(model), 1), zero=3)
    pipe.save(folder)
    before = model.head.weight._version
    pipe.load(folder)
    assert model.head.weight._version > before


def test_a_cache_by_a_weights_version_can_tell_a_load(ranks, tmp_path):
    ranks.run(2, version_moves, tmp_path)


def test_it_runs_for_the_first_weights_too(tmp_path):
    case, saved = pipeline()
    saved.train_step(case.batch(0))
    saved.save_pretrained(tmp_path)
    assert pipeline(weights=tmp_path)[1].train_step(case.batch(1)) == saved.train_step(case.batch(1))
