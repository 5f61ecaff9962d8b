"""Containers that a call keeps beyond its end, and tensors that it reaches in more than one way."""

import collections
import copy
import types

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from tests.runtime.programs.test_containers import each_block_given, with_blocks
from tests.support.plain import WIDTH, Block, Stack
from tests.support.research import Case, compiled, matches, net


def growing_features(block):
    def run(self, x):
        features = [x]
        for each in self.blocks:
            features.append(each(features[-1], features))
        return features[-1]

    return with_blocks(block, run)


def hook_that_counts_the_features():
    def block(self, x, features):
        x = Block.forward(self, x)
        x.register_hook(lambda gradient: gradient / len(features))
        return x

    return growing_features(block)


def checkpoint_that_reads_the_last_feature():
    return growing_features(
        lambda self, x, features: checkpoint(
            lambda x: Block.forward(self, x) * features[-1].tanh(), x, use_reentrant=False
        )
    )


def checkpoint_that_is_handed_the_last_feature():
    return growing_features(
        lambda self, x, features: checkpoint(
            lambda x, last: Block.forward(self, x) * last.tanh(), x, features[-1], use_reentrant=False
        )
    )


class Shrink(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, features):
        ctx.features = features
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / len(ctx.features), None


def function_that_counts_the_features():
    return growing_features(lambda self, x, features: Shrink.apply(Block.forward(self, x), features))


def block_that_keeps_its_first_settings():
    def block(self, x, settings):
        return Block.forward(self, x) * vars(self).setdefault("settings", settings)["gain"]

    def run(self, x):
        for each in self.blocks:
            x = each(x, self.options)
        return x

    case = with_blocks(block, run)
    case.model.options, case.lowerings = {"gain": 1.0}, 4
    case.edit = lambda step: case.model.options.update(gain=1 - 0.1 * step)
    return case


def leaf_that_returns_its_state():
    def block(self, x):
        x = Block.forward(self, x) * self.state["gain"]
        return x / 2 if x.abs().max() > 100 else x, self.state

    def run(self, x):
        for each in self.blocks:
            x, state = each(x)
            state["gain"] = state["gain"] * 0.9
        return x

    case = with_blocks(block, run)
    for each in case.model.blocks:
        each.state = {"gain": torch.ones(())}
    return case


def block_that_reads_and_replaces_the_last_result():
    shared = types.SimpleNamespace(last=None)

    def block(self, x):
        shared.last = Block.forward(self, x) + (0.1 * shared.last.detach() if self.has_one_before else 0)
        return shared.last

    case = with_blocks(block, Stack.run)
    for place, each in enumerate(case.model.blocks):
        each.has_one_before = place > 0
    return case


def argument_in_a_deque():
    return each_block_given(lambda x: [collections.deque([x], maxlen=2)], sum)


def argument_in_a_mapping_proxy():
    return each_block_given(lambda x: [types.MappingProxyType({"x": x})], lambda table: table["x"])


def argument_in_an_array():
    def make(x):
        array = np.empty(1, dtype=object)
        array[0] = x
        return [array]

    return each_block_given(make, lambda array: array[0])


CASES = [
    hook_that_counts_the_features,
    checkpoint_that_is_handed_the_last_feature,
    block_that_keeps_its_first_settings,
    block_that_reads_and_replaces_the_last_result,
    argument_in_a_deque,
    argument_in_a_mapping_proxy,
]


@pytest.mark.parametrize("case", [*CASES, argument_in_an_array])
def test_right_in_one_process(case):
    matches(case, 2, steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_right_on_ranks(case, ranks):
    ranks.run(2, matches, case, 2, 2)


@pytest.mark.parametrize(
    "case",
    [checkpoint_that_reads_the_last_feature, function_that_counts_the_features, leaf_that_returns_its_state],
)
def test_right_as_one_leaf_and_refused_with_cuts(case):
    matches(case, 1, steps=2)
    with pytest.raises(sc.StagecutError, match=r"changes a \w+ that .* has kept \(.*test_kept_containers"):
        matches(case, 2)


def uses_a_kept_tensor_in_the_loop():
    def run(self, x):
        self.last = x.detach().mean(0)
        return Stack.run(self, x)

    case = Case(net(run, last=None))
    pipe = sc.Pipeline(compiled(case, 2), microbatches=2)
    pipe.train_step(case.batch(0))
    expected = net().embed(case.batch(0)[0][2:]).mean(0)
    for copied in (torch.clone, torch.tensor, copy.deepcopy, lambda each: torch.as_tensor(each, dtype=float)):
        total = torch.zeros(WIDTH)
        if pipe.stage == 0:
            torch.testing.assert_close(total.add_(copied(case.model.last)), expected)
        else:
            with pytest.raises(sc.StagecutError, match="only the stage that computes it"):
                total.add_(copied(case.model.last))


def test_no_copy_of_a_tensor_that_another_stage_kept_adds_nothing_in_silence(ranks):
    ranks.run(2, uses_a_kept_tensor_in_the_loop)
