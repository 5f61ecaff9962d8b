"""What a leaf does only on real values, after its caller has run, is refused."""

import os
import threading
import types

import numpy as np
import pytest
from torch import nn

import stagecut as sc
from tests.support.plain import WIDTH, Stack, rows
from tests.support.research import Case, compiled, net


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


@pytest.mark.parametrize(
    ("case", "message"),
    [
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
