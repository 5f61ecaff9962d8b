"""What a leaf does only on real values, after its caller has run, is right or refused."""

import os
import threading
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import Recompute
from tests.support.plain import WIDTH, Stack, rows
from tests.support.research import Case, compiled, matches, net


def with_leaf(late, run):
    """`late(leaf, x, *arguments)` runs in the branch that lowering does not take, and may give the result."""

    class Leaf(nn.Module):
        def forward(self, x, *arguments):
            result = late(self, x, *arguments) if x.abs().max().item() > 0.1 else None
            return x * 1 if result is None else result

    model = net(run, leaf=Leaf())
    model.leaf.activation = nn.Identity()
    return Case(model)


def callback():
    def run(self, x):
        terms = []
        return Stack.run(self, self.leaf(x, terms.append)) + sum(terms)

    return with_leaf(lambda leaf, x, add: add(x.mean()), run)


def array():
    def run(self, x):
        gains = np.ones(WIDTH)
        return Stack.run(self, self.leaf(x, gains)) * gains.mean()

    return with_leaf(lambda leaf, x, gains: gains.fill(0.5), run)


def toggle():
    def late(leaf, x):
        state.sign = -state.sign

    state = types.SimpleNamespace(sign=1)
    return with_leaf(late, lambda self, x: Stack.run(self, self.leaf(x)) * state.sign)


def event():
    def run(self, x):
        return Stack.run(self, self.leaf(x)) * (1 + flag.is_set())

    flag = threading.Event()
    return with_leaf(lambda leaf, x: flag.set(), run)


def child():
    def late(leaf, x):
        leaf.activation = nn.Tanh()

    return with_leaf(late, lambda self, x: self.leaf.activation(Stack.run(self, self.leaf(x))))


def scanned_attribute():
    def late(leaf, x):
        leaf.extra_loss = x.mean()

    def run(self, x):
        x = Stack.run(self, self.leaf(x))
        return x + sum(each for name, each in vars(self.leaf).items() if name.endswith("_loss"))

    return with_leaf(late, run)


def view():
    def run(self, x):
        other, result = self.leaf(x), Stack.run(self, x * 1)
        return other.mul_(2) + result + x

    return with_leaf(lambda leaf, x: x.view_as(x), run)


def setting_copied_to_a_layer():
    def block(self, x, result):
        if x.abs().max().item() > 0.1:
            settings.negative_slope += 0.01
            self.activation.negative_slope = settings.negative_slope
        return self.activation(result)

    settings, model = types.SimpleNamespace(negative_slope=0.1), net(block=block)
    for each in model.blocks:
        each.activation = nn.LeakyReLU()
    return Case(model)


def stack_between_blocks():
    def block(self, x, result):
        if x.abs().max().item() > 0.1:
            return result + skips.pop() if self.is_late else (skips.append(result) or result)
        return result

    skips, model = [], net(block=block)
    for number, each in enumerate(model.blocks):
        each.is_late = number > 1
    return Case(model)


def class_of_the_result():
    class Halt(NamedTuple):
        x: torch.Tensor

    class Leaf(nn.Module):
        def forward(self, x):
            return Halt(x * 1) if x.abs().max().item() > 0.1 else (x * 1,)

    def run(self, x):
        result = self.leaf(x)
        return Stack.run(self, result[0] * isinstance(result, Halt))

    return Case(net(run, leaf=Leaf()))


def number_from_a_function():
    class Normalise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone(), x.abs().max().item()

        @staticmethod
        def backward(ctx, gradient, _):
            return gradient

    return Case(net(lambda self, x: Stack.run(self, torch.mul(*Normalise.apply(x)))))


def entry_for_the_next_block():
    def block(self, x, result):
        if x.abs().max().item() > 0.1:
            shifts.setdefault(self.next, 1)
        return result / 2 ** shifts.get(self.number, 0)

    shifts, model = {}, net(block=block)
    for number, each in enumerate(model.blocks):
        each.number, each.next = number, number + 1
    return Case(model)


def setting_read_through_a_list():
    def block(self, x, result):
        if x.abs().max().item() > 0.1 and self.is_first:
            settings.damping = 0.1
        self.recent.append(settings.damping)
        return result * self.recent[-1]

    settings, model = types.SimpleNamespace(damping=1.0), net(block=block)
    for number, each in enumerate(model.blocks):
        each.is_first, each.recent = number == 0, []
    return Case(model)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (class_of_the_result, "leaf returned other Python values"),
        (number_from_a_function, "Normalise returns Python values that tensors may decide"),
        (entry_for_the_next_block, "changed shifts in code that lowering did not see"),
        (setting_read_through_a_list, "changed damping in code that lowering did not see"),
        (callback, "leaf changed one of its arguments"),
        (array, "leaf changed one of its arguments"),
        (toggle, "changed sign during the step"),
        (event, "changed flag during the step"),
        (child, "changed activation during the step"),
        (scanned_attribute, "changed extra_loss during the step"),
        (view, "leaf returned its own argument"),
        (setting_copied_to_a_layer, "changed negative_slope in code that lowering did not see"),
        (stack_between_blocks, "changed skips in code that lowering did not see"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        sc.Pipeline(compiled(case(), 2), microbatches=2).train_step(rows())


def test_a_late_environment_variable_is_refused(monkeypatch):
    def block(self, x, result):
        if x.abs().max().item() > 0.1:
            os.environ["HALVED"] = "1"
        return result

    monkeypatch.setenv("HALVED", "")
    model = net(lambda self, x: Stack.run(self, x) / (1 + bool(os.getenv("HALVED"))), block)
    with pytest.raises(sc.StagecutError, match="changed a setting of the process"):
        sc.Pipeline(compiled(Case(model), 2), microbatches=2).train_step(rows())


def recomputed_blocks_that_begin_to_write():
    def block(self, x, result):
        if x.abs().max().item() > 0.1:
            self.state.gain.mul_(0.9)
        return self.statistics(result) * self.state.gain.clone()

    def edit(step):
        for each in model.blocks:
            each.statistics.track_running_stats = step > 0

    model = net(block=block)
    for each in model.blocks:
        each.state, each.statistics = (
            types.SimpleNamespace(gain=torch.ones(())),
            nn.BatchNorm1d(WIDTH, eps=1.0),
        )
    return Case(model, edit=edit, passes=[Recompute()], lowerings=4)


def test_recompute_does_not_repeat_a_late_write():
    matches(recomputed_blocks_that_begin_to_write, 2, steps=2)
