"""The glue sets something for the length of the blocks, and may begin to do so after a warm-up."""

import contextlib
import contextvars
import functools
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


def swapped_class():
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    @contextlib.contextmanager
    def doubled(model):
        model.blocks[2].linear.__class__ = Doubled
        yield
        model.blocks[2].linear.__class__ = nn.Linear

    return after_a_warm_up(doubled)


def hooks_that_listen_inside_leaves():
    def run(self, x):
        seen = []
        with contextlib.ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(
                    block.linear.register_forward_hook(lambda _, args, output: seen.append(output))
                )
            return Stack.run(self, x) + sum(seen) / 10

    return Case(net(run, lambda self, x, result: result if result.isfinite().all() else x))


@pytest.mark.parametrize(
    "case",
    [
        attribute,
        context_variable,
        level_of_a_logger,
        forward_hook,
        patched_forward,
        swapped_class,
        hooks_that_listen_inside_leaves,
    ],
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


def hook_that_steers_a_leaf():
    def steered(model):
        return model.blocks[2].register_forward_hook(lambda module, args, output: output / 2)

    return after_a_warm_up(steered, lambda block: min(1.0, block.norm.weight.max().item()))


def backward_hook():
    def steered(model):
        return model.blocks[2].register_full_backward_pre_hook(lambda module, given: (given[0] / 2,))

    return after_a_warm_up(steered)


def saved_tensors_that_are_rounded():
    rounded = functools.partial(torch.round, decimals=1)
    return after_a_warm_up(lambda model: torch.autograd.graph.saved_tensors_hooks(rounded, torch.clone))


def attribute_of_a_weight():
    @contextlib.contextmanager
    def tagged(model):
        model.blocks[2].linear.weight.gain = 0.5
        yield

    return after_a_warm_up(tagged, lambda block: getattr(block.linear.weight, "gain", 1.0))


def attribute_of_an_activation():
    def run(self, x):
        if self.step:
            x.gain = 0.5
        return Stack.run(self, x)

    model = net(run, lambda self, x, result: result * getattr(x, "gain", 1.0), step=0)
    return Case(model, edit=lambda step: setattr(model, "step", step))


def memory_of_each_block():
    def block(self, x, result):
        remembered, self.memory = self.memory, result.detach()
        return result if remembered is None else result + remembered / 5

    def run(self, x):
        for each in self.blocks if self.step else ():
            each.memory = None
        return Stack.run(self, x)

    model = net(run, block, step=0)
    for each in model.blocks:
        each.memory = None
    return Case(model, edit=lambda step: setattr(model, "step", step))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (buffer, r"puts the buffer blocks\.2\.gain back"),
        (hook_on_all_modules, "on all modules"),
        (hook_that_steers_a_leaf, "shares state with a call that cannot be opened"),
        (backward_hook, "it has backward hooks"),
        (saved_tensors_that_are_rounded, "sets hooks on saved tensors"),
        (attribute_of_a_weight, "sets gain on a tensor"),
        (attribute_of_an_activation, "sets gain on a tensor"),
        (memory_of_each_block, "has begun to set memory"),
    ],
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


def counting(act):
    """Each block calls `act(block, result)` once it has counted the call."""

    def block(self, x, result):
        self.calls += 1
        return act(self, result)

    model = net(block=block)
    for place, each in enumerate(model.blocks):
        each.place, each.calls = place, 0
    return Case(model, lowerings=4)


def block_that_freezes_itself():
    def act(block, result):
        if block.calls == 4:
            block.linear.requires_grad_(False)
        return result

    return counting(act)


def late_function_that_reads_its_module():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, block):
            context.block = block
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.block.largest, None

    def act(block, result):
        block.largest = result.abs().max().item()
        return Scaled.apply(result, block) if block.calls > 2 else result

    return counting(act)


@pytest.mark.parametrize("case", [block_that_freezes_itself, late_function_that_reads_its_module])
def test_a_backward_pass_does_not_see_a_later_microbatchs_branch(case):
    matches(case, 2, steps=2)


def test_a_late_write_is_not_taken_for_that_of_another_object_with_its_name():
    shared = SimpleNamespace(calls=0)

    def act(block, result):
        if block.calls > 2 and block.place == 0:
            shared.calls = block.calls
        return result * (1 + shared.calls / 16)

    with pytest.raises(sc.StagecutError, match="The step changed calls"):
        matches(lambda: counting(act), 2, steps=2)
