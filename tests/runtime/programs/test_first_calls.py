"""What only a first call changes is no cache if other code needs it, and what it makes is state too."""

import functools
import random
import uuid
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from tests.support.plain import Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction


def scaled(factor, **options):
    """Each block knows its `place`, and scales its result by `factor(block)`."""
    model = net(block=lambda self, x, result: result * factor(self), **options)
    for place, block in enumerate(model.blocks):
        block.place, block.gain = place, 1 / (place + 2)
    return Case(model, lowerings=6)


def first_writer_wins():
    table = {}
    return scaled(lambda block: table.setdefault("gain", block.gain))


def first_writer_of_an_array():
    table = {}
    return scaled(lambda block: torch.from_numpy(table.setdefault("gain", np.full(8, block.gain, "f"))))


def first_writer_of_a_seed():
    table = {}

    def factor(block):
        block.last = block.norm.weight.detach() * 2
        return torch.rand(8, generator=torch.Generator().manual_seed(table.setdefault("seed", block.place)))

    return scaled(factor)


def first_writer_in_a_cached_dict():
    table = functools.cache(dict)
    return scaled(lambda block: table().setdefault("gain", block.gain))


def items_that_each_block_takes_once():
    free = [0.7, 0.8, 0.9, 1.0]

    def factor(block):
        if not hasattr(block, "taken"):
            block.taken = free.pop()
        return block.taken

    return scaled(factor)


def order_of_first_calls():
    seen = []

    def factor(block):
        if block.place not in seen:
            seen.append(block.place)
        return 1 / (1 + seen.index(block.place))

    return scaled(factor)


def flag_that_the_last_block_sets():
    shared = SimpleNamespace(warm=False)

    def factor(block):
        gain = 1.0 if shared.warm else 0.5
        if block.place == 3:
            shared.warm = True
        return gain

    return scaled(factor)


def flag_that_the_glue_read_before():
    shared = SimpleNamespace(warm=False)

    def factor(block):
        shared.warm = True
        return 1.0

    return scaled(factor, run=lambda self, x: (1.0 if shared.warm else 0.5) * Stack.run(self, x))


def rows_that_a_hook_publishes():
    shared = SimpleNamespace(rows=1)
    case = scaled(lambda block: 1 / shared.rows)
    case.model.embed.register_forward_pre_hook(lambda _, args: setattr(shared, "rows", len(args[0])))
    case.batch = lambda step: rows(4 + 2 * step, step)
    return case


def number_for_the_loss():
    shared = SimpleNamespace(divisor=1)

    def factor(block):
        if block.place == 0:
            shared.divisor = 2
        return 1.0

    case = scaled(factor, forward=prediction)
    case.loss = lambda output, microbatch: error(output, microbatch) / shared.divisor
    return case


def setting_that_was_equal_at_first():
    shared = SimpleNamespace(gain=0.5)

    def factor(block):
        if block.place == 0:
            shared.gain = block.gain
        return shared.gain

    case = scaled(factor)
    case.edit = lambda step: setattr(case.model.blocks[0], "gain", 0.5 + step / 10)
    return case


def lazy_generator():
    shared = SimpleNamespace(generator=None)

    def factor(block):
        shared.generator = shared.generator or np.random.default_rng(0)
        return shared.generator.random()

    return scaled(factor)


def cached_generator():
    generator = functools.cache(lambda: random.Random(0))
    return scaled(lambda block: generator().random())


def lazy_counter():
    counters = defaultdict(lambda: [0])

    def factor(block):
        counters["calls"][0] += 1
        return 1 / counters["calls"][0]

    return scaled(factor)


def lazy_counter_that_a_hook_reads():
    def block(self, x, result):
        if not hasattr(self, "tally"):
            self.tally = SimpleNamespace(calls=0)
        tally = self.tally
        tally.calls += 1
        result.register_hook(lambda gradient: gradient / tally.calls)
        return result

    return Case(net(block=block))


def generator_with_a_counter():
    class Schedule(random.Random):
        calls = 0

        def keep(self):
            self.calls += 1
            return 1 - self.random() / self.calls

    schedule = Schedule(1)
    model = net(lambda self, x: Stack.run(self, x) * schedule.keep())
    return Case(model, state=lambda: schedule.calls, lowerings=4)


def constants_for_their_own_hooks():
    def hooked(module, result):
        module.share = 0.5
        result.register_hook(lambda gradient: gradient * module.share)
        return result

    return Case(
        net(lambda self, x: hooked(self, Stack.run(self, x)), lambda self, x, result: hooked(self, result)),
        lowerings=4,
    )


def operator_in_leaves():
    @torch.library.custom_op(f"stagecut_tests::sign_{uuid.uuid4().hex}", mutates_args=())
    def sign(x: torch.Tensor) -> torch.Tensor:
        return x.sign()

    return Case(net(block=lambda self, x, result: result * sign(x.detach()) if x.isfinite().all() else x))


def true_cache_in_leaves():
    """A cut could not part blocks that cannot be opened, if they shared state."""
    slopes = {}

    def block(self, x, result):
        if x.shape not in slopes:
            slopes[x.shape] = [2**-place for place in range(x.shape[1])]
        return result * torch.tensor(slopes[x.shape])

    model = net(block=block)
    for each in model.blocks:
        each.register_full_backward_hook(lambda *_: None)
    return Case(model)


@pytest.mark.parametrize(
    "case",
    [
        first_writer_wins,
        first_writer_of_an_array,
        first_writer_of_a_seed,
        first_writer_in_a_cached_dict,
        items_that_each_block_takes_once,
        order_of_first_calls,
        flag_that_the_last_block_sets,
        flag_that_the_glue_read_before,
        rows_that_a_hook_publishes,
        number_for_the_loss,
        setting_that_was_equal_at_first,
        lazy_generator,
        cached_generator,
        lazy_counter,
        lazy_counter_that_a_hook_reads,
        generator_with_a_counter,
        constants_for_their_own_hooks,
        operator_in_leaves,
        true_cache_in_leaves,
    ],
)
def test_right_on_ranks(case, ranks):
    ranks.run(2, matches, case, 2, 2)


def checkpointed(self, x):
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def flag_under_checkpoint():
    def factor(block):
        gain, block.gain = block.gain, 1.0
        return torch.tensor(gain)

    return scaled(factor, run=checkpointed)


def test_a_cache_under_checkpoint_can_be_cut():
    def block(self, x, result):
        if not hasattr(self, "gain"):
            self.gain = x.shape[1] ** -0.5
        return result * self.gain

    matches(lambda: Case(net(checkpointed, block), lowerings=4), 2, steps=2)


def test_a_first_call_under_checkpoint_stays_whole():
    with pytest.raises(sc.StagecutError, match="checkpoint changes gain a second time"):
        compiled(flag_under_checkpoint(), 2)
    matches(flag_under_checkpoint, 1, steps=2)


def test_a_caches_statistics_are_refused():
    gain = functools.cache(lambda: 0.5)
    model = net(lambda self, x: Stack.run(self, x) * gain() / (1 + gain.cache_info().hits))
    with pytest.raises(sc.StagecutError, match="a cache's statistics"):
        compiled(Case(model), 1)


def test_a_value_that_another_blocks_backward_pass_reads_is_no_cache():
    shared = SimpleNamespace(gain=1.0)

    def block(self, x, result):
        if self is model.blocks[-1]:
            shared.gain = 0.5
        else:
            result.register_hook(lambda gradient: gradient * shared.gain)
        return result

    model = net(block=block)
    with pytest.raises(sc.StagecutError, match="gain, which the backward pass reads"):
        compiled(Case(model), 2)
