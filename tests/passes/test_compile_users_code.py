"""The user's code in a block gives the same through `torch.compile`."""

import collections
import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagecut.passes import CompileBlocks, Recompute
from tests.support.plain import WIDTH, Block, Stack
from tests.support.research import Case, compiled, error, matches, net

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


def result_that_is_another_with_its_gradient_reversed():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def run(self, x):
        for block in self.blocks:
            first, second = block(x)
            x = first + second.sin()
        return x

    return Case(net(run, lambda self, x, result: (result, Reverse.apply(result))))


def result_that_only_an_untaken_branch_uses():
    class Mix(nn.Module):
        def forward(self, x, probe):
            return x + probe if x.sum() > 1e9 else x

    def run(self, x):
        for block in self.blocks:
            x = self.mix(*block(x))
        return x

    model = net(run, lambda self, x, result: (result, self.probe(x)), mix=Mix())
    for each in model.blocks:
        each.probe = nn.Linear(WIDTH, WIDTH)
    return Case(model)


def running_variance_that_is_read_and_updated():
    def block(self, x, result):
        scaled = (result * (self.variance + 1).rsqrt()).sin()
        self.variance.data.lerp_(result.detach().square().mean(0), 0.3)
        return scaled

    model = net(block=block)
    for each in model.blocks:
        each.register_buffer("variance", torch.ones(WIDTH))
    return Case(model)


def buffer_in_a_list_that_the_glue_moves_on():
    def run(self, x):
        for block in self.blocks:
            x = block(x)
            self.shift.data.add_(0.3)
        return x

    model = net(run, lambda self, x, result: (result + self.shifts[0]).sin())
    model.register_buffer("shift", torch.zeros(WIDTH))
    for each in model.blocks:
        each.shifts = [model.shift]
    return Case(model)


def mask_that_is_filled_again_for_each_block():
    class Masked(Block):
        def forward(self, x, mask):
            return (super().forward(x) + mask).sin()

    class Net(Stack):
        def run(self, x):
            mask = torch.zeros(WIDTH)
            for index, block in enumerate(self.blocks):
                mask[index] = 1.0
                x = block(x, mask)
            return x

    return Case(Net(block=Masked))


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


def reentrant_checkpoint_on_frozen_inputs():
    class Checkpointed(Block):
        def forward(self, x):
            return x + checkpoint(self.linear, x, use_reentrant=True)

    model = Stack(block=Checkpointed)
    model.embed.requires_grad_(False)
    return Case(model)


@pytest.mark.parametrize(
    ("build", "compiles"),
    [
        (results_that_the_loss_does_not_use, Recompute(selective=True)),
        (result_that_only_the_models_output_has, CompileBlocks(backend="aot_eager")),
        (hook_on_a_result_that_leads_to_another, CompileBlocks(backend="aot_eager")),
        (result_that_is_another_with_its_gradient_reversed, CompileBlocks(backend="aot_eager")),
        (result_that_only_an_untaken_branch_uses, CompileBlocks(backend="aot_eager")),
        (reentrant_checkpoint_on_frozen_inputs, CompileBlocks(backend="aot_eager")),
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


def test_a_recomputed_block_hooks_its_weight_once():
    def block(self, x, result):
        if not hasattr(self, "is_hooked"):
            self.is_hooked = bool(self.linear.weight.register_hook(lambda gradient: gradient * 2))
        return result.sin()

    matches(lambda: Case(net(block=block), passes=[Recompute()]), 1, steps=2)


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        running_variance_that_is_read_and_updated,
        buffer_in_a_list_that_the_glue_moves_on,
        mask_that_is_filled_again_for_each_block,
    ],
)
def test_a_recomputed_block_sees_the_values_that_it_first_saw(build, selective):
    matches(lambda: replace(build(), passes=[Recompute(selective=selective)]), 1, steps=2)


def test_statistics_and_tallies_leave_a_block_compiled():
    def block(self, x, result):
        self.calls += 1
        return self.statistics(result)

    model = net(block=block)
    for each in model.blocks:
        each.statistics = nn.BatchNorm1d(WIDTH)
        each.register_buffer("calls", torch.zeros(()))
    plan = str(compiled(Case(model, passes=[CompileBlocks(backend="eager")]), 1).plan)
    assert "goes without" not in plan
    changing = replace(running_variance_that_is_read_and_updated(), passes=[CompileBlocks(backend="eager")])
    assert "blocks.3 goes without torch.compile" in str(compiled(changing, 1).plan)
