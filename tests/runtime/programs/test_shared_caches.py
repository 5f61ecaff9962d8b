"""A table that one call fills and calls on other stages read, as rotary embeddings have."""

import itertools

import pytest
import torch
from torch import nn

from stagecut.passes import Recompute, TensorParallel
from tests.support.models import batch_for, tiny
from tests.support.plain import WIDTH, Stack, rows
from tests.support.research import Case, matches, net


def table(length, device, stretch=1):
    return (torch.arange(length, device=device)[:, None] * torch.ones(WIDTH, device=device) / stretch).cos()


class InAttribute(nn.Module):
    cached = None
    length = 0

    def forward(self, x):
        if self.length != len(x):
            self.length, self.cached = len(x), table(len(x), x.device)
        return x * self.cached


class InEmptyBuffer(InAttribute):
    cached = property(lambda self: self._buffers["held"], lambda self, value: setattr(self, "held", value))

    def __init__(self):
        super().__init__()
        self.register_buffer("held", None, persistent=False)


class InNewBuffer(nn.Module):
    """Its values depend on the longest row so far, as with dynamic scaling."""

    length = 0

    def forward(self, x):
        if self.length < len(x):
            self.length = len(x)
            self.register_buffer("cached", table(len(x), x.device, stretch=len(x)))
        return x * self.cached[: len(x)]


class InBufferOfOneShape(nn.Module):
    length = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.ones(WIDTH), persistent=False)

    def forward(self, x):
        if self.length < len(x):
            self.length, self.rates = len(x), torch.ones(WIDTH, device=x.device) / len(x)
        return x * self.rates


class InDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.cached = {}

    def forward(self, x):
        if len(x) not in self.cached:
            self.cached[len(x)] = table(len(x), x.device)
        return x * self.cached[len(x)]


def in_blocks(rotary):
    model = net(block=lambda self, x, result: self.rotary(result))
    for block in model.blocks:
        block.rotary = rotary
    return model


def between_blocks(rotary):
    def run(self, x):
        for block in self.blocks:
            x = self.rotary(block(x))
        return x

    return net(run, rotary=rotary)


def in_the_glue(rotary):
    return net(lambda self, x: Stack.run(self, self.rotary.forward(x)), rotary=rotary)


def before_blocks(rotary):
    def run(self, x):
        factor = self.rotary(torch.ones_like(x))
        for block in self.blocks:
            x = block(x) * factor
        return x

    return net(run, rotary=rotary)


def trains(kind, place, passes=(), stages=2, **options):
    """The third step has microbatches of two lengths."""

    def case():
        batches = [rows(count, step) for step, count in enumerate((4, 4, 7, 4))]
        return Case(place(kind()), batch=batches.__getitem__, passes=list(passes), lowerings=7)

    matches(case, stages, **options)


QUICK = [(InAttribute, between_blocks), (InEmptyBuffer, in_the_glue), (InNewBuffer, in_blocks)]
ALL = itertools.product(
    [InAttribute, InEmptyBuffer, InNewBuffer, InBufferOfOneShape, InDict],
    [in_blocks, between_blocks, in_the_glue, before_blocks],
)


@pytest.mark.parametrize(
    ("kind", "place"), [pytest.param(*each, marks=() if each in QUICK else pytest.mark.slow) for each in ALL]
)
def test_every_rank_fills_it(ranks, kind, place):
    ranks.run(2, trains, kind, place)


class WithABranchOnValues(InNewBuffer):
    def forward(self, x):
        return super().forward(x) if x.sum() > -1e9 else x


def test_a_leaf_goes_on_filling_its_own(ranks):
    ranks.run(2, trains, WithABranchOnValues, before_blocks)


def llama_with_dynamic_scaling():
    def case():
        scaling = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        model = tiny("llama", num_hidden_layers=2, max_position_embeddings=6, rope_parameters=scaling)
        batches = [batch_for("llama", rows=2, length=length) for length in (4, 9, 12, 4)]
        return Case(model, batch=batches.__getitem__, lowerings=6)

    matches(case, 2)


def test_a_librarys_table_that_grows_on_one_stage(ranks):
    ranks.run(2, llama_with_dynamic_scaling)


def test_in_one_process():
    trains(InEmptyBuffer, in_blocks)


@pytest.mark.slow
@pytest.mark.parametrize("other", [Recompute(), TensorParallel(2)])
def test_with_other_passes(other):
    trains(InNewBuffer, in_blocks, [other])


def test_blocks_that_each_make_it_longer():
    class Longest(InAttribute):
        def forward(self, x, length):
            if self.length < length:
                self.length, self.cached = length, table(length, x.device, stretch=length)
            return x * self.cached[1]

    def case():
        model, shared = net(block=lambda self, x, result: self.rotary(result, 2 + self.place)), Longest()
        for place, each in enumerate(model.blocks):
            each.place, each.rotary = place, shared
        return Case(model, lowerings=4)

    matches(case, 2, steps=2)
