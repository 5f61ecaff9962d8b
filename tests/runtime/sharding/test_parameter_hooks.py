"""A hook on a parameter runs, or is refused, whichever tensor the modules compute with."""

import pytest
import torch

import stagecut as sc
from tests.support.layouts import Trial, passes_for
from tests.support.plain import Stack, rows


def triple(gradient):
    return 3 * gradient


def train_with_hooks(zero):
    model = Stack()
    early = model.head.weight.register_hook(triple)
    trial = Trial(model, passes_for(1), rows(), zero=zero)
    handles = [early, trial.reference.head.weight.register_hook(triple)]
    handles += [each.embed.weight.register_hook(triple) for each in (model, trial.reference)]
    trial.train(rows(), rows(seed=1), steps=1)
    for handle in handles:
        handle.remove()
    trial.step(rows(), rows(seed=1))


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_hooks_from_before_and_after_the_pipeline_run_until_removed(ranks, zero):
    ranks.run(2, train_with_hooks, zero)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_meta_parameter_runs_once_it_is_filled(register):
    with torch.device("meta"):
        model = Stack()
    calls = []
    getattr(model.head.weight, register)(calls.append)
    sc.Pipeline(sc.compile(model, example=rows()), seed=0, microbatches=2).train_step(rows())
    assert len(calls) == 2


def refuse_a_post_accumulate_hook(options):
    model = Stack()
    model.head.weight.register_post_accumulate_grad_hook(print)
    pipe = sc.Pipeline(sc.compile(model, passes_for(1), example=rows()), **options)
    with pytest.raises(sc.StagecutError, match=r"head\.weight has a post-accumulate hook"):
        pipe.train_step(rows())


def test_a_post_accumulate_hook_that_would_never_run_is_refused(ranks):
    refuse_a_post_accumulate_hook({"precision": "bf16"})
    ranks.run(2, refuse_a_post_accumulate_hook, {"zero": 1})
