"""The user's code could tell that a large layer's backward is split, or its weight gradient put off."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagecut.compiler.model.overrides import MIN_DEFERRED_ELEMENTS
from tests.support.plain import WIDTH
from tests.support.research import Case, matches, net

HIDDEN = MIN_DEFERRED_ELEMENTS // WIDTH


def through_both(self, x):
    return self.down(self.up(x).tanh())


def wide(run=through_both):
    """The second block also has two large layers, which `run` calls."""
    model = net(block=lambda self, x, result: result + run(self, result) if self.up else result)
    for each in model.blocks:
        each.up = None
    block = model.blocks[1]
    block.up, block.down, block.calls = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH), 0
    with torch.no_grad():
        for each in (block.up.weight, block.up.bias, block.down.weight):
            each /= 30
    return Case(model, lowerings=4)


def halved(*gradients):
    return tuple(None if each is None else each / 2 for each in gradients)


def class_that_changes():
    class Halved(nn.Linear):
        def forward(self, x):
            return super().forward(x) / 2

    case = wide()
    case.edit = lambda step: step and setattr(case.model.blocks[1].down, "__class__", Halved)
    return case


def function_mode():
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result / 2 if func is F.linear else result

    def run(self, x):
        with Halving():
            return through_both(self, x)

    return wide(run)


def hook_on_a_node():
    def run(self, x):
        result = through_both(self, x)
        result.grad_fn.register_hook(lambda made, given: halved(*made))
        return result

    return wide(run)


def old_backward_hook():
    case = wide()
    case.model.blocks[1].down.register_backward_hook(lambda module, made, given: halved(*made))
    return case


def weight_that_is_rounded_for_a_call():
    def run(self, x):
        weight, exact = self.down.weight, self.down.weight.data
        weight.data = exact.sign() / HIDDEN
        result = through_both(self, x)
        weight.data = exact
        return result

    return wide(run)


def hook_that_clips_its_block():
    def clip(block, *gradients):
        nn.utils.clip_grad_norm_(block.parameters(), 0.01)

    case = wide()
    case.model.blocks[1].register_full_backward_hook(clip)
    return case


def hook_on_an_accumulator():
    case = wide()
    case.model.node = torch.autograd.graph.get_gradient_edge(case.model.blocks[1].down.weight).node
    case.model.node.register_prehook(lambda gradients: halved(*gradients))
    return case


def hook_on_every_other_call():
    def run(self, x):
        self.calls += 1
        if self.calls % 2 == 0:
            self.handle = self.down.weight.register_hook(lambda gradient: gradient / 2)
        elif self.calls > 1:
            self.handle.remove()
        return through_both(self, x)

    return wide(run)


def test_a_step_says_that_it_goes_without_the_split():
    with pytest.warns(UserWarning, match="without the plan's split backward"):
        matches(hook_that_clips_its_block, 1, steps=1)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook", "ignore:This step goes without")
@pytest.mark.parametrize(
    "case",
    [
        class_that_changes,
        function_mode,
        hook_on_a_node,
        hook_on_an_accumulator,
        old_backward_hook,
        weight_that_is_rounded_for_a_call,
        hook_that_clips_its_block,
        hook_on_every_other_call,
    ],
)
def test_right(case):
    matches(case, 2, steps=2, schedule="zb1p")


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (F, "linear")])
def test_a_patch_of_torch_is_not_passed_over(monkeypatch, owner, name):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: original(*args) / 2)
    matches(wide, 1, steps=1)
