"""The user's code in a block gives the same through `torch.compile`."""

import random

import pytest
import torch
from torch import nn

from stagecut.passes import CompileBlocks, Recompute
from tests.support.plain import WIDTH, Block, Stack
from tests.support.research import Case, matches, net


def first_results(self, x):
    for block in self.blocks:
        x, others = block(x)
        self.shown = others["entropy"].detach()
    return x


def results_that_the_loss_does_not_use():
    def block(self, x, result):
        odds = (result * 200).softmax(-1)
        return result, {"probe": self.probe(x), "entropy": -(odds * odds.log()).sum(-1)}

    model = net(first_results, block)
    for each in model.blocks:
        each.probe = nn.Linear(WIDTH, 2)
    return Case(model, lowerings=3)


def branch_on_values():
    return Case(net(block=lambda self, x, result: result if x.mean() > 0 else x * 2))


def generator_of_its_own():
    model = net(block=lambda self, x, result: result * self.noise.uniform(0.5, 1))
    for seed, each in enumerate(model.blocks):
        each.noise = random.Random(seed)
    return Case(model)


def region_without_autocast():
    class Exact(Block):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    class Net(Stack):
        def run(self, x):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return super().run(x)

    return Case(Net(block=Exact))


@pytest.mark.parametrize(
    ("build", "compiles"),
    [
        (results_that_the_loss_does_not_use, Recompute(selective=True)),
        (branch_on_values, CompileBlocks(backend="eager")),
        (generator_of_its_own, CompileBlocks(backend="eager")),
        (region_without_autocast, CompileBlocks(backend="aot_eager")),
    ],
)
def test_right(build, compiles):
    def case():
        (built := build()).passes = [compiles]
        return built

    matches(case, 2, steps=2)
