"""The user's code in a block gives the same through `torch.compile`."""

import collections
import random

import pytest
import torch
from torch import nn

from stagecut.passes import CompileBlocks, Recompute
from tests.support.plain import WIDTH, Block, Stack
from tests.support.research import Case, error, matches, net

Pair = collections.namedtuple("Pair", "hidden probe")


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


def result_that_only_the_models_output_has():
    def forward(self, x, y):
        x, probes = self.embed(x), []
        for block in self.blocks:
            x, probe = block(x)
            probes.append(probe)
        return self.head(x), probes

    model = net(block=lambda self, x, result: Pair(result, self.probe(x)), forward=forward)
    for each in model.blocks:
        each.probe = nn.Linear(WIDTH, 2)
    return Case(model, lambda output, microbatch: error(output[0], microbatch))


def hook_on_a_result_that_leads_to_another():
    def run(self, x):
        for block in self.blocks:
            first, second = block(x)
            first.register_hook(lambda gradient: gradient / 2)
            x = first + second
        return x

    return Case(net(run, lambda self, x, result: (result, result.sin())))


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
        (result_that_only_the_models_output_has, CompileBlocks(backend="aot_eager")),
        (hook_on_a_result_that_leads_to_another, CompileBlocks(backend="aot_eager")),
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
