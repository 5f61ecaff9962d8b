"""A branch on values that only raises an error prevents no cut.

PYTEST_DONT_REWRITE: the models need Python's own `assert`.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, Normal, kl_divergence

import stagecut as sc
from tests.support.plain import Stack, rows
from tests.support.research import Case, compiled, matches, net

HERE = r"test_assertions\.py:\d+"


def checked_activations():
    def run(self, x):
        for block in self.blocks:
            x = block(x)
            assert torch.isfinite(x).all(), f"{x} is not finite"
            if x.isnan().any() or x.abs().max() > 1e6:
                raise ValueError("too large")
        return x

    return Case(net(run))


def validated_distributions():
    def forward(self, x, y):
        hidden = self.run(self.embed(x))
        posterior = Normal(self.head(hidden), F.softplus(hidden))
        penalty = (
            kl_divergence(posterior, Normal(0.0, 1.0)).mean() - Categorical(logits=hidden).entropy().mean()
        )
        return 0.1 * penalty - posterior.log_prob(y).mean()

    return Case(net(forward=forward))


def all_match(stages):
    matches(checked_activations, stages, steps=2)
    matches(validated_distributions, stages, steps=2)


@pytest.mark.parametrize("stages", [1, 2])
def test_on_one_process(stages):
    all_match(stages)


def test_on_two_ranks(ranks):
    ranks.run(2, all_match, 2)


@pytest.mark.parametrize(
    ("stages", "error", "text"), [(1, AssertionError, "finite"), (2, sc.StagecutError, HERE)]
)
def test_a_failed_assertion_ends_the_step(stages, error, text):
    pipe, (x, y) = sc.Pipeline(compiled(checked_activations(), stages), microbatches=2), rows()
    pipe.train_step((x, y))
    with pytest.raises(error, match=text):
        pipe.train_step((x * torch.nan, y))


def with_a_fallback(self, x):
    try:
        assert x.abs().max() < 1
    except AssertionError:
        x = x.tanh()
    return Stack.run(self, x)


def with_a_message(self, x):
    if x.abs().max() > 1e6:
        print("too large")
        raise ValueError
    return Stack.run(self, x)


@pytest.mark.parametrize("run", [with_a_fallback, with_a_message])
def test_a_branch_that_does_more_stays_whole(run):
    with pytest.raises(sc.StagecutError, match=f"reads a tensor's value .*{HERE}"):
        compiled(Case(net(run)), 2)
