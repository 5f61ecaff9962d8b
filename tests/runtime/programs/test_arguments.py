"""A block finds in its arguments what it finds in the plain model."""

import contextlib
import dataclasses
from collections import defaultdict

import pytest
import torch

import stagecut as sc
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, matches, net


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


def with_gaps(result):
    return torch.cat([result, result], 1)[:, :WIDTH]


def strides_of_a_slice():
    return Case(net(block=lambda self, x, result: with_gaps(result * WIDTH / x.stride(0))))


def view_that_a_slice_lacks():
    def block(self, x, result):
        with contextlib.suppress(RuntimeError):
            result = result + x.view(-1).mean()
        return with_gaps(result)

    return Case(net(block=block))


def history():
    return Case(
        net(block=lambda self, x, result: result * (0.5 if "Mul" in type(x.grad_fn).__name__ else 1.0))
    )


@pytest.mark.parametrize("case", [strides_of_a_slice, view_that_a_slice_lacks, history])
def test_no_cut_hides_what_a_block_asks_of_its_argument(case, ranks):
    ranks.run(2, matches, case, 2, 1)


def test_a_write_in_place_that_begins_behind_a_cut_is_refused():
    def build():
        model = net(block=lambda self, x, result: result)
        for block in model.blocks:
            block.norm = torch.nn.Hardtanh()
        return Case(
            model, edit=lambda step: [setattr(each.norm, "inplace", step > 0) for each in model.blocks]
        )

    case = build()
    pipe = sc.Pipeline(compiled(case, 2), microbatches=2)
    pipe.train_step(rows())
    case.edit(1)
    with pytest.raises(sc.StagecutError, match="begun to write in place"):
        pipe.train_step(rows())


def test_an_attribute_of_a_tensor_in_the_batch_is_refused():
    def forward(self, x, y, gain):
        return Stack.forward(self, x, y) * getattr(gain, "weight", 1.0)

    (gain := torch.ones(())).weight = 0.5
    with pytest.raises(sc.StagecutError, match="has the attribute weight"):
        matches(lambda: Case(net(forward=forward), batch=lambda step: (*rows(), gain)), 1)


def test_each_microbatch_has_its_own_copy_of_a_value_that_repeats():
    def forward(self, x, y, gain, options):
        return Stack.forward(self, x, y) * gain.mul_(0.5) * options.pop("gain", 1.0)

    case = Case(
        net(forward=forward), batch=lambda step: (*rows(), torch.tensor(3.0), {"gain": 0.2, "tags": []})
    )
    pipe = sc.Pipeline(compiled(case, 2), microbatches=2)
    torch.testing.assert_close(pipe.train_step(case.batch(0)), Stack()(*rows()).detach() * 0.3)
