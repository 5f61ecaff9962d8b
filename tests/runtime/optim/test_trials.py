"""Optimizers that take one rank's weights for the whole model."""

import pytest
import torch
import torch.distributed as dist

import stagecut as sc
from tests.support.oracle import assert_same, reference_step, split
from tests.support.research import Case, compiled, net


class Normed(torch.optim.Optimizer):
    """Divides by each weight's norm or by that of all, which it may sum over the ranks."""

    def __init__(self, params, lr=0.05, by_all=False, exchanges=False, noise=0.0):
        super().__init__(params, {"lr": lr})
        self.by_all, self.exchanges, self.noise = by_all, exchanges, noise

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        total = sum(each.grad.square().sum() for each in group["params"])
        if self.exchanges:
            dist.all_reduce(total)
        for each in group["params"]:
            each -= group["lr"] * each.grad / (total.sqrt() if self.by_all else each.grad.norm())
            if self.noise:
                each += self.noise * torch.randn_like(each)


def stepped(options):
    case = Case(net())
    pipe = sc.Pipeline(compiled(case, 2), microbatches=2)
    pipe.train_step(case.batch(0))
    Normed(pipe.parameters(), **options).step()
    return pipe


def trains(options):
    pipe, reference = stepped(options), net()
    reference_step(reference, split(Case(reference).batch(0), 2))
    Normed(reference.parameters(), by_all=options.get("by_all")).step()
    assert_same(pipe.full_state_dict(), reference.state_dict())


def is_refused(options):
    with pytest.raises(sc.StagecutError, match="Normed sizes each weight's step by the gradients of all"):
        stepped(options)


@pytest.mark.parametrize("options", [{"by_all": True}, {"by_all": True, "noise": 0.1}])
def test_a_norm_of_all_gradients_is_refused_across_stages(ranks, options):
    ranks.run(2, is_refused, options)


@pytest.mark.parametrize("options", [{}, {"by_all": True, "exchanges": True}])
def test_a_norm_of_each_gradient_or_of_all_ranks_works(ranks, options):
    ranks.run(2, trains, options)


def test_one_process_has_all_gradients():
    trains({"by_all": True})
