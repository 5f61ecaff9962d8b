"""A call takes a tensor where it could take a number. Fake tensors cannot run it, but it writes or draws."""

import functools

import pytest
import torch
import torch.nn.functional as F

import stagecut as sc
from tests.support.plain import WIDTH, Stack
from tests.support.research import Case, compiled, matches, net


def with_a_bank(write, in_a_block):
    def remember(self, x):
        x = x + self.bank.mean(0) * self.spread
        with torch.no_grad():
            write(self, x.detach())
            self.pointer.add_(2).remainder_(6)
        return x

    if in_a_block:
        model = net(block=lambda self, x, result: remember(self, result))
    else:
        model = net(lambda self, x: remember(self, Stack.run(self, x)))
    for each in model.blocks if in_a_block else [model]:
        each.register_buffer("bank", torch.zeros(6, WIDTH))
        each.register_buffer("spread", torch.ones(WIDTH))
        each.register_buffer("pointer", torch.tensor(0))
    return Case(model)


def assigned(self, x):
    self.bank[self.pointer] = x[0]


def assigned_as_a_slice(self, x):
    self.bank[self.pointer : self.pointer + 2] = x


def copied_into_a_view(self, x):
    self.bank[self.pointer].copy_(x[0])


def added_to_a_row(self, x):
    self.bank[self.pointer] += x[0]


def narrowed(self, x):
    self.bank.narrow(0, self.pointer, 2).copy_(x)


def added_with_a_factor(self, x):
    self.bank.add_(x[0], alpha=self.pointer + 1)


def normalized(self, x):
    F.batch_norm(x, self.bank[0], self.spread, training=True, momentum=1 / (self.pointer + 2))


WRITES = [assigned, copied_into_a_view, added_to_a_row, narrowed, added_with_a_factor, normalized]


@pytest.mark.parametrize("in_a_block", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_happens(write, in_a_block):
    matches(functools.partial(with_a_bank, write, in_a_block), 2, steps=3)


def test_a_slice_whose_length_follows_from_values_needs_a_leaf():
    matches(functools.partial(with_a_bank, assigned_as_a_slice, True), 2, steps=3)
    matches(functools.partial(with_a_bank, assigned_as_a_slice, False), 1, steps=3)
    with pytest.raises(sc.StagecutError, match=r"needs real tensors.*test_tensors_as_numbers.py"):
        compiled(with_a_bank(assigned_as_a_slice, False), 2)


def on_two_ranks():
    for write in (assigned, copied_into_a_view):
        for in_a_block in (False, True):
            matches(functools.partial(with_a_bank, write, in_a_block), 2, steps=2)


def test_a_write_reaches_every_rank(ranks):
    ranks.run(2, on_two_ranks)


def table_that_a_loop_fills():
    @functools.cache
    def table():
        result = torch.eye(WIDTH)
        for at in torch.arange(WIDTH - 1):
            result[at, at + 1] = 0.5
        return result

    return Case(net(lambda self, x: Stack.run(self, x) @ table()))


def activation_masked_up_to_a_length():
    def run(self, x):
        x = Stack.run(self, x) * 1
        x[:, : (x[0] > 0).sum()] = 0
        return x

    return Case(net(run))


@pytest.mark.parametrize("build", [table_that_a_loop_fills, activation_masked_up_to_a_length])
def test_a_write_to_a_new_tensor_happens(build):
    matches(build, 2, steps=3)


@torch.library.custom_op("stagecut_tests::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


noise.register_fake(torch.empty_like)


@torch.library.custom_op("stagecut_tests::gates", mutates_args=())
def gates(like: torch.Tensor) -> torch.Tensor:
    return F.gumbel_softmax(like)


gates.register_fake(torch.empty_like)

DRAWS = {
    "randint": lambda: torch.randint(0, torch.tensor(3) + torch.ones((), dtype=torch.long), (WIDTH,)),
    "normal": lambda: torch.empty(WIDTH).normal_(0, torch.ones(2).sum()),
    "dropout": lambda: F.dropout(torch.ones(WIDTH), torch.ones(2).sum() / 4),
    "binomial": lambda: torch.distributions.Binomial(4, torch.full((WIDTH,), 0.5)).sample(),
    "custom": lambda: noise(torch.ones(WIDTH)),
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_is_no_constant(draw):
    matches(lambda: Case(net(lambda self, x: Stack.run(self, x) * draw())), 1, steps=3)


@pytest.mark.parametrize(
    "draw", [lambda self: F.dropout(torch.ones(WIDTH), self.rate), lambda self: gates(torch.ones(WIDTH))]
)
def test_both_sides_of_a_cut_have_the_same_draw(draw):
    def run(self, x):
        drawn = draw(self)
        noisy = x.detach() * 0 + drawn
        return Stack.run(self, x + noisy * 0) + (noisy - drawn)

    def build():
        model = net(run, rate=torch.nn.Buffer(torch.tensor(0.0)))
        return Case(model, edit=lambda step: model.rate.fill_(step / 4))

    matches(build, 2, steps=3)


def test_a_row_that_a_tensor_selects_crosses_a_cut():
    def forward(self, x, y):
        row = self.table[y[0].argmax()]
        return F.mse_loss(self.head(self.run(self.embed(x) + row) * row), y)

    matches(lambda: Case(net(forward=forward, table=torch.nn.Parameter(torch.eye(WIDTH) + 1))), 2, steps=2)


def test_a_tensor_made_of_numbers_has_no_gradient():
    def run(self, x):
        level = torch.tensor([x.mean(), x.std()]).sum()
        return Stack.run(self, x + level if level.requires_grad else x)

    matches(lambda: Case(net(run)), 2, steps=1)


@torch.library.custom_op("stagecut_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


def test_an_operator_without_a_fake_kernel_may_have_any_shape():
    def block(self, x, result):
        return result * len(positives(x.detach())) / WIDTH

    matches(lambda: Case(net(block=block)), 2, steps=3)
