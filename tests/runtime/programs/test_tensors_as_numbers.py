"""A call takes a tensor where it could take a number. Fake tensors cannot run it, but it writes or draws."""

import functools

import pytest
import torch
import torch.nn.functional as F

import stagecut as sc
from tests.support.oracle import assert_same, gradients
from tests.support.plain import WIDTH, Stack, rows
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


MASKS = {
    "slice": lambda labels, row, length: labels.__setitem__((row, slice(length)), -100),
    "view": lambda labels, row, length: labels[row, :length].fill_(-100),
    "item of a view": lambda labels, row, length: labels[row][length].fill_(-100),
    "item beside another": lambda labels, row, length: (
        labels[row][length].fill_(-100),
        labels[row, 1].fill_(-100),
    ),
}


def labels_masked_up_to_a_length(mask):
    def forward(self, x, labels, lengths):
        labels = labels.clone()
        for row, length in enumerate(lengths):
            mask(labels, row, length)
        logits = self.head(self.run(self.embed(x)))[:, None] * torch.arange(1, 5)[:, None]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def batch(step):
        labels = torch.arange(16).view(4, 4) % WIDTH
        return rows(seed=step)[0], labels, torch.tensor([0, 1, 3, 2]).roll(step)

    return Case(net(forward=forward), batch=batch, lowerings=8)


@pytest.mark.parametrize("build", [table_that_a_loop_fills, activation_masked_up_to_a_length])
def test_a_write_to_a_new_tensor_happens(build):
    matches(build, 2, steps=3)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_targets_are_counted_after_the_write(mask):
    case, plain = (labels_masked_up_to_a_length(mask) for _ in range(2))
    pipe = sc.Pipeline(compiled(case, 2), microbatches=2)
    for step in range(3):
        (expected := plain.model(*case.batch(step))).backward()
        torch.testing.assert_close(pipe.train_step(case.batch(step)), expected)
        assert_same(pipe.full_gradients(), gradients(plain.model))


@torch.library.custom_op("stagecut_tests::noise", mutates_args=())
def noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


noise.register_fake(torch.empty_like)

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


@torch.library.custom_op("stagecut_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


def test_an_operator_without_a_fake_kernel_may_have_any_shape():
    def block(self, x, result):
        return result * len(positives(x.detach())) / WIDTH

    matches(lambda: Case(net(block=block)), 2, steps=3)
