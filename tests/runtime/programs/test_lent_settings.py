"""The glue sets something for the length of the blocks, and may begin to do so after a warm-up."""

import contextlib
import contextvars
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import stagecut as sc
from tests.support.plain import WIDTH, Stack
from tests.support.research import Case, compiled, matches, net


def after_a_warm_up(scope, factor=lambda block: 1.0):
    """From the second step on, the blocks run within `scope(model)`."""

    def run(self, x):
        with scope(self) if self.step else contextlib.nullcontext():
            return Stack.run(self, x)

    model = net(run, lambda self, x, result: result * factor(self), step=0)
    return Case(model, edit=lambda step: setattr(model, "step", step), lowerings=5)


def attribute():
    settings = SimpleNamespace(gain=1.0)

    @contextlib.contextmanager
    def halved(model):
        settings.gain = 0.5
        yield
        settings.gain = 1.0

    return after_a_warm_up(halved, lambda block: settings.gain)


def context_variable():
    gain = contextvars.ContextVar("gain", default=1.0)

    @contextlib.contextmanager
    def halved(model):
        token = gain.set(0.5)
        yield
        gain.reset(token)

    return after_a_warm_up(halved, lambda block: gain.get())


def level_of_a_logger():
    log = logging.Logger("blocks", logging.ERROR)

    @contextlib.contextmanager
    def verbose(model):
        log.setLevel(logging.DEBUG)
        yield
        log.setLevel(logging.ERROR)

    return after_a_warm_up(verbose, lambda block: log.getEffectiveLevel() / logging.ERROR)


def forward_hook():
    def steered(model):
        return model.blocks[2].linear.register_forward_hook(lambda module, args, output: output / 2)

    return after_a_warm_up(steered)


def patched_forward():
    return after_a_warm_up(lambda model: mock.patch.object(model.blocks[2].linear, "forward", torch.tanh))


@pytest.mark.parametrize(
    "case", [attribute, context_variable, level_of_a_logger, forward_hook, patched_forward]
)
def test_right(case):
    matches(case, 2, steps=2)


def buffer():
    @contextlib.contextmanager
    def lent(model):
        own, model.blocks[2].gain = model.blocks[2].gain, model.half_gain
        yield
        model.blocks[2].gain = own

    case = after_a_warm_up(lent, lambda block: block.gain)
    case.model.register_buffer("half_gain", torch.full((WIDTH,), 0.5))
    for block in case.model.blocks:
        block.register_buffer("gain", torch.ones(WIDTH))
    return case


def hook_on_all_modules():
    def halve(module, args, output):
        return output / 2 if isinstance(module, nn.Linear) else None

    return after_a_warm_up(lambda model: nn.modules.module.register_module_forward_hook(halve))


@pytest.mark.parametrize(
    ("case", "message"),
    [(buffer, r"puts the buffer blocks\.2\.gain back"), (hook_on_all_modules, "on all modules")],
)
def test_refused(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        matches(case, 2, steps=2)


def hooks_that_pile_up_on_a_weight():
    def run(self, x):
        self.blocks[0].linear.weight.register_hook(lambda gradient: gradient * 0.9)
        return Stack.run(self, x)

    return Case(net(run), lowerings=4)


def rehook(module, weight, x):
    if getattr(module, "handle", None):
        module.handle.remove()
    spread = x.detach().std()
    module.handle = weight.register_hook(lambda gradient: gradient * spread)
    return x


def hook_that_a_block_swaps():
    return Case(net(block=lambda self, x, result: rehook(self, self.linear.weight, result)), lowerings=4)


@pytest.mark.parametrize("case", [hooks_that_pile_up_on_a_weight, hook_that_a_block_swaps])
def test_a_backward_pass_has_the_weight_hooks_of_its_own_forward_pass(case):
    matches(case, 2, steps=2)


def test_glue_that_swaps_a_weights_hook_stays_whole():
    model = net(lambda self, x: Stack.run(self, rehook(self, self.embed.weight, x)))
    with pytest.raises(sc.StagecutError, match=r"sets and removes hooks on embed\.weight"):
        compiled(Case(model), 2)
