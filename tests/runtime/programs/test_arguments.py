"""A block finds in its arguments what it finds in the plain model."""

import dataclasses
from collections import defaultdict

import pytest
import torch

from tests.support.plain import WIDTH, Block, Stack
from tests.support.research import Case, matches, net


def handing(arguments, factor):
    """Each block gets `arguments(x, step)`, and scales its result by `factor` of those."""

    class Layer(Block):
        def forward(self, x, *given):
            return super().forward(x) * factor(*given)

    class Net(Stack):
        step = 0

        def run(self, x):
            for block in self.blocks:
                x = block(x, *arguments(x, self.step))
            return x

    model = Net(block=Layer)
    return Case(model, edit=lambda step: setattr(model, "step", step), lowerings=3)


def one_list_twice():
    return handing(lambda x, step: [[x]] * 2, lambda first, second: first.append(1) or 1 / len(second))


def sentinel():
    default = (1.0, 2.0)
    return handing(lambda x, step: [default], lambda given: 0.9 if given is default else 1.0)


def inherited_slots():
    @dataclasses.dataclass(slots=True)
    class Base:
        gain: float

    @dataclasses.dataclass(slots=True)
    class Context(Base):
        hidden: torch.Tensor

    return handing(lambda x, step: [Context(0.7, x)], lambda given: given.gain + given.hidden.tanh() / 10)


def field_that_equality_ignores():
    @dataclasses.dataclass(slots=True)
    class Settings:
        gain: float = dataclasses.field(compare=False)

    return handing(lambda x, step: [Settings(1 / (1 + step))], lambda given: given.gain)


def another_default():
    return handing(
        lambda x, step: [defaultdict(lambda: 1 / (1 + step))], lambda given: given.default_factory()
    )


def equal_key_of_another_type():
    return handing(
        lambda x, step: [{1.0 if step else 1: 0}], lambda given: 1 / (1 + isinstance(min(given), float))
    )


def input_as_the_last_keyword():
    def run(self, x):
        return Stack.run(self, x) + torch.full_like(fill_value=x.detach().mean(), input=torch.ones(WIDTH))

    return Case(net(run))


@pytest.mark.parametrize(
    "case",
    [
        one_list_twice,
        sentinel,
        inherited_slots,
        field_that_equality_ignores,
        another_default,
        equal_key_of_another_type,
        input_as_the_last_keyword,
    ],
)
def test_right(case):
    matches(case, 2, steps=2)
