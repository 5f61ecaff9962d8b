"""Weight gradients that are added in place and put off, in bf16 and at every ZeRO level."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from stagecut.compiler.schedules import Kind
from stagecut.runtime.backward.products import MatrixProduct
from stagecut.runtime.sharding import whole_weights
from stagecut.runtime.step.executor import Execution
from tests.support import plain
from tests.support.layouts import Trial, passes_for
from tests.support.oracle import assert_same, gradients, reference_step, split

#: Square weights of this width are large enough to be put off.
WIDTH, BLOCKS, MICROBATCHES = 363, 4, 3
LEVELS = [0, 1, 2, 3]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.linear = nn.Parameter(torch.rand(WIDTH)), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.linear(x * self.gain).tanh()


class Latents(Block):
    """Its product has a weight for an operand, which level 3 frees before the W action."""

    def __init__(self):
        super().__init__()
        self.latents = nn.Parameter(torch.randn(2, WIDTH))

    def forward(self, x):
        return x * self.gain + self.linear(self.latents[1:]).tanh()


class Stacked(Block):
    """Autograd makes the gradient of its large weight, so that cannot wait."""

    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        return super().forward(x) + x @ self.stack[0] @ self.stack[1]


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.05)
        self.blocks = nn.ModuleList(block() for _ in range(BLOCKS))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).float().flatten(0, 1), tokens.roll(1, 1).flatten())


def batch(seed=0, rows=MICROBATCHES):
    return (torch.randint(WIDTH, (rows, 5), generator=torch.Generator().manual_seed(seed)),)


def trial_of(model, stages, **options):
    return Trial(model, passes_for(stages), batch(rows=1), microbatches=MICROBATCHES, **options)


def products_by_action(step):
    """The kind of action in which each of the step's in-place products ran."""
    kinds, running, begin, add = [], [], Execution._begin, MatrixProduct.add_to
    with (
        mock.patch.object(Execution, "_begin", lambda *args: (running.append(args[1].kind), begin(*args))),
        mock.patch.object(MatrixProduct, "add_to", lambda *args: (kinds.append(running[-1]), add(*args))),
    ):
        step()
    return kinds


def trains_in_fp32(stages, schedule):
    for zero in LEVELS:
        trial = trial_of(Net(), stages, zero=zero, schedule=schedule)
        trial.train(batch(), batch(1, rows=MICROBATCHES), steps=1)
        kinds = products_by_action(lambda trial=trial: trial.step(batch(2), batch(3)))
        assert set(kinds) == {Kind.WEIGHT_GRAD}


@pytest.mark.parametrize(("stages", "schedule"), [(1, "zb1p"), (2, "zb1p"), (2, "zbv")])
def test_every_level_puts_its_products_off(ranks, stages, schedule):
    ranks.run(2 * stages, trains_in_fp32, stages, schedule)


def trains_in_bf16():
    reference, results = Net().bfloat16(), []
    for parameter in reference.parameters():
        parameter.grad_dtype = torch.float32
    reference_step(reference, [part for seed in (0, 1) for part in split(batch(seed), MICROBATCHES)])
    for schedule, kind in (("1f1b", Kind.BACKWARD), ("zb1p", Kind.WEIGHT_GRAD)):
        for zero in LEVELS:
            pipe = trial_of(Net(), 1, zero=zero, schedule=schedule, precision="bf16").pipe
            kinds = products_by_action(lambda pipe=pipe: pipe.train_step(batch(pipe.data_rank)))
            assert kinds == [kind] * (BLOCKS + 1) * MICROBATCHES
            results.append(pipe.full_gradients())
            assert_same(results[-1], results[0])
    for name, expected in gradients(reference).items():
        # Autograd rounds each product to bf16 before it adds it, and we do not.
        assert (results[0][name] - expected).norm() <= 2**-8 * expected.norm(), name


def test_bf16_gives_the_same_sums_at_every_level(ranks):
    ranks.run(2, trains_in_bf16)


def trains_on_a_weight_as_operand():
    trial_of(Net(Latents), 1, zero=3, schedule="zb1p").train(batch(), batch(1), steps=1)


def test_a_product_of_gathered_weights_is_not_put_off(ranks):
    ranks.run(2, trains_on_a_weight_as_operand)


def keeps_one_block_of_whole_gradients():
    for zero in (2, 3):
        trial, whole, add = trial_of(Net(Stacked), 1, zero=zero, schedule="zb1p"), [], MatrixProduct.add_to

        def count_and_add(product, weight, model=trial.model, whole=whole, add=add):
            add(product, weight)
            large = [each for block in model.blocks for each in (block.stack, block.linear.weight)]
            whole.append(sum(each.grad is not None for each in large))

        with mock.patch.object(MatrixProduct, "add_to", count_and_add):
            trial.step(batch(), batch(1))
        assert max(whole) == 1


def test_whole_gradients_do_not_pile_up_before_the_w_action(ranks):
    ranks.run(2, keeps_one_block_of_whole_gradients)


def trains_with_unequal_microbatches():
    for zero in LEVELS:
        trial = trial_of(Net(), 2, zero=zero, schedule="zbv")
        for counts in ((3, 1), (0, 2)):
            parts = [sc.Microbatches(batch(seed + count, 1) for seed in range(count)) for count in counts]
            trial.train(*parts, steps=1)


def test_replicas_may_have_fewer_microbatches_or_none(ranks):
    ranks.run(4, trains_with_unequal_microbatches)


class Borrowing(Net):
    """A longer batch reads the last block's weight before the first block runs."""

    def forward(self, tokens):
        early = self.blocks[-1].gain.square().mean() if tokens.shape[1] > 5 else 0
        return early + super().forward(tokens)


class Peeking(Block):
    """It branches on its input, and reads a weight of a module that runs later."""

    def forward(self, x):
        return super().forward(x) * (self.others[0].gain if x.isfinite().all() else 1)


def reads_fresh_weights():
    trial = trial_of(Borrowing(), 1, zero=1)
    trial.train(batch(), batch(1), steps=1)
    trial.train(*[(batch(seed)[0].repeat(1, 2),) for seed in (0, 1)], steps=2)
    model = Net(Peeking)
    for block in model.blocks:
        block.others = [model.blocks[-1]]
    trial_of(copy.deepcopy(model), 1, zero=1).train(batch(), batch(1))


def test_a_weight_that_is_read_sooner_than_planned_has_been_gathered(ranks):
    ranks.run(2, reads_fresh_weights)


class Detour(plain.Stack):
    """A larger microbatch reads one more weight."""

    def run(self, x):
        return super().run(x + self.head.bias if len(x) > 1 else x)


def one_replica_leaves_the_plan():
    model = Detour(block=plain.MoEBlock)
    with mock.patch.object(whole_weights, "_STAGING_BYTES", 0):
        trial = Trial(model, passes_for(1, 2), plain.rows(1), zero=1, timeout=20)
        trial.step(plain.rows(2), plain.rows(4))


def test_a_replica_that_needs_all_weights_at_once_does_not_hang_the_experts_exchange(ranks):
    ranks.run(2, one_replica_leaves_the_plan)
