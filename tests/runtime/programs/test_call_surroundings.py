"""A call finds the precision, modes and memory around it that it has in the plain model."""

import copy
import decimal
import math
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import Recompute
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, matches, net


def scaled_by(factor):
    return Case(net(forward=lambda self, x, y: Stack.forward(self, x, y) * factor(y)), lowerings=8)


def read_after_autocast():
    def factor(y):
        with torch.autocast("cpu", torch.bfloat16):
            gram = y @ y.T
        return gram.max().item() / 10

    return scaled_by(factor)


def read_inside_autocast():
    def factor(y):
        gram = y @ y.T
        with torch.autocast("cpu", torch.bfloat16):
            return gram.max().item() / 10

    return scaled_by(factor)


def signed_zero():
    return scaled_by(lambda y: 2 + math.copysign(1, (y[0, 0] * 0.01).round().item()))


def meta_device():
    return scaled_by(lambda y: 1 + (torch.empty(3, device="meta").device.type == "meta"))


def parts_of_selected_values():
    return scaled_by(lambda y: sum(each.sum() for each in torch.unsafe_split(y[y > 0], 3)) / 8)


def size_from_an_array():
    def run(self, x):
        x = Stack.run(self, x)
        return x / x[:, mask].size(1)

    mask = np.arange(WIDTH) % 2 == 1
    return Case(net(run), edit=lambda step: mask.put(2 * step, True), lowerings=5)


def inference_mode():
    def run(self, x):
        with torch.inference_mode():
            target = Stack.run(self, x)
        return Stack.run(self, x) - target.clone()

    return Case(net(run, lambda self, x, result: result / (1 + torch.is_inference_mode_enabled())))


def decimal_context():
    def run(self, x):
        with decimal.localcontext(prec=1):
            return Stack.run(self, x)

    return Case(net(run, lambda self, x, result: result * float(decimal.Decimal(8) / 9)))


def block_that_asks_for_a_leaf():
    return Case(net(block=lambda self, x, result: result / (1 + x.is_leaf)))


def views_of_one_array():
    def run(self, x):
        table[:] *= 0.9
        return Stack.run(self, x)

    table, model = np.ones(4), net(run, lambda self, x, result: result * float(self.row[0]))
    for index, block in enumerate(model.blocks):
        block.row = table[index : index + 1]
    return Case(model, lowerings=3)


def results_that_are_views():
    class Halves(nn.Module):
        def forward(self, x):
            whole = x * (2 if x.max() < 1e4 else 1)
            return whole, whole[:, :4]

    def run(self, x):
        whole, half = self.halves(x)
        x = Stack.run(self, x)
        return x + whole.mul_(0.5) + half.mean()

    return Case(net(run, halves=Halves()))


def blocks_that_differ_in_a_dicts_attribute():
    class Settings(dict):
        halves = False

    class Layer(Block):
        def forward(self, x, skip):
            if self.settings.halves:
                skip.mul_(0.5)
            return super().forward(x)

    class Net(Stack):
        def run(self, x):
            skip = torch.ones_like(x)
            for block in self.blocks:
                x = block(x, skip)
            return x + skip

    model = Net(block=Layer)
    for block in model.blocks:
        block.settings = Settings()
    model.blocks[1].settings.halves = True
    return Case(model)


def deep_copy():
    def run(self, x):
        x = Stack.run(self, x)
        self.snapshot = copy.deepcopy({"hidden": x.detach()})
        return x

    model = net(run)
    return Case(model, state=lambda: model.snapshot)


@pytest.mark.parametrize(
    "case",
    [
        read_after_autocast,
        read_inside_autocast,
        signed_zero,
        meta_device,
        size_from_an_array,
        inference_mode,
        decimal_context,
        block_that_asks_for_a_leaf,
        views_of_one_array,
        blocks_that_differ_in_a_dicts_attribute,
        deep_copy,
        parts_of_selected_values,
    ],
)
def test_right(case):
    matches(case, 2, steps=2)


def test_results_that_are_views_stay_together():
    with pytest.raises(sc.StagecutError, match="in place"):
        compiled(results_that_are_views(), 4)
    matches(results_that_are_views, 1, steps=1)


def indices_into_a_given_tensor():
    return scaled_by(lambda y: len(torch.nonzero(y > 0, out=torch.empty(0, 2, dtype=torch.long))) / 8)


def weight_written_under_autocast():
    def run(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            first = self.extra(x)
            self.extra.bias.data.mul_(0.5)
            x = self.extra(x) + first
        return Stack.run(self, x.float())

    torch.manual_seed(0)
    return Case(net(run, extra=nn.Linear(WIDTH, WIDTH)))


def address():
    return Case(net(lambda self, x: Stack.run(self, x) / (1 + (x.data_ptr() > 0))))


def operator_that_counts():
    state = types.SimpleNamespace(calls=0)

    @torch.library.custom_op(f"surroundings::counting{id(state)}", mutates_args=())
    def counting(x: torch.Tensor) -> torch.Tensor:
        state.calls += 1
        return x * (1 + state.calls % 3 / 10)

    counting.register_fake(torch.empty_like)
    counting.register_autograd(lambda ctx, gradient: gradient)
    return Case(net(block=lambda self, x, result: counting(result)))


def generator_attached_to_a_leaf():
    def block(self, x, result):
        return result * self.noise.uniform(0.9, 1) if self.noise and x.max() < 1e4 else result

    model = net(lambda self, x: Stack.run(self, x) * self.noise.random(), block, noise=random.Random(0))
    for each in model.blocks:
        each.noise = None
    return Case(
        model, edit=lambda step: setattr(model.blocks[3], "noise", model.noise if step else None), lowerings=3
    )


def results_that_become_one():
    class Pair(nn.Module):
        def forward(self, x):
            first = x * 2
            return (first, first) if x.abs().max().item() > 0.1 else (first, first + 1)

    def run(self, x):
        first, second = self.pair(x)
        return Stack.run(self, x) + first.mul_(0.5) + second

    return Case(net(run, pair=Pair()))


def slices_between_blocks():
    def block(self, x, result):
        return torch.cat([result, result], 1).div(1 + x.is_contiguous())[:, :WIDTH]

    return Case(net(block=block))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (indices_into_a_given_tensor, "depends on values, in place"),
        (weight_written_under_autocast, "written to under autocast"),
        (address, "takes a tensor's address"),
        (operator_that_counts, "changed calls"),
        (generator_attached_to_a_leaf, "shares noise"),
        (results_that_become_one, "laid its results out"),
        (slices_between_blocks, "gaps in memory count"),
    ],
)
def test_what_cannot_be_cut_is_right_on_one_stage(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        matches(case, 4, steps=2)
    matches(case, 1, steps=2)


def late_write_through_data():
    def block(self, x, result):
        if x.abs().max().item() > 0.1:
            self.linear.bias.data.mul_(0.5)
        return result

    return Case(net(block=block))


def write_to_a_cast_argument():
    class Adder(nn.Linear):
        def forward(self, total, x):
            total += super().forward(x)

    def run(self, x):
        total = torch.zeros(x.shape, dtype=torch.float32)
        self.adder(total, x)
        return Stack.run(self, x) + total

    return Case(net(run, adder=Adder(WIDTH, WIDTH)))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (late_write_through_data, r"wrote to its parameter blocks\.0"),
        (write_to_a_cast_argument, "a cast copy"),
    ],
)
def test_a_write_to_a_bf16_copy_is_refused(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        sc.Pipeline(compiled(case(), 1), microbatches=2, precision="bf16").train_step(rows())


def switched_under_zero_3():
    def forward(self, x, y):
        self.head.requires_grad_(False)
        loss = Stack.forward(self, x, y)
        self.head.requires_grad_(True)
        return loss

    with pytest.raises(sc.StagecutError, match="switches requires_grad of head"):
        sc.Pipeline(compiled(Case(net(forward=forward)), 1), microbatches=2, zero=3).train_step(rows())


def test_a_switch_of_requires_grad_is_refused_under_zero_3(ranks):
    ranks.run(2, switched_under_zero_3)


def test_a_pass_that_looks_into_a_leaf_names_the_users_line():
    case = address()
    case.passes = [Recompute()]
    with pytest.raises(
        sc.StagecutError, match=r"blocks\.0 is inside the model.* address .*test_call_surroundings"
    ):
        compiled(case, 1)


def test_a_block_is_not_recomputed_from_an_input_that_has_changed():
    def run(self, x):
        result = Stack.run(self, x := x.tanh())
        x.data.mul_(0.5)
        return result

    with pytest.raises(sc.StagecutError, match=r"blocks\.0 cannot run again"):
        compiled(Case(net(run), passes=[Recompute()]), 1)
