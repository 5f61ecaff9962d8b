"""Models made of random pieces of stateful Python are right, or refused for a reason that the docs give."""

import contextlib
import functools
import random
import types

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stagecut as sc
from stagecut.passes import Recompute
from tests.support import written_models
from tests.support.plain import WIDTH
from tests.support.research import Case, error, matches, net, prediction

# Each piece is a function of the shared `world`, the module that it runs in, and a tensor.


def reads_a_setting(world, module, x):
    return x * world.settings["gain"][0]


def reads_its_module(world, module, x):
    return x / module.temperature


def branches_on_a_flag(world, module, x):
    return x.tanh() if world.flag else x


def counts(world, module, x):
    world.calls += 1
    return x * (1 + 1 / world.calls)


def counts_in_its_module(world, module, x):
    module.calls += 1
    return x + 1 / module.calls


def counts_in_a_buffer(world, module, x):
    module.steps += 1
    return x + 1 / module.steps


def averages_in_a_buffer(world, module, x):
    module.mean = (module.mean + x.detach().mean(0)) / 2
    return x - module.mean


def uses_a_cache(world, module, x):
    return x * world.ramp(x.shape[1])


def draws(world, module, x):
    return x * (1 + world.generator.random() / 4)


def draws_an_array(world, module, x):
    return x + torch.from_numpy(world.numpy.random(WIDTH, np.float32))


def hooks_a_tensor(world, module, x):
    keep, gain = (x.detach() > 0).float(), world.settings["gain"][0]
    x = x * 1
    x.register_hook(lambda gradient: gradient * (keep + gain) / 2)
    return x


def keeps_a_tensor(world, module, x):
    module.last = x.detach()
    return x


def remembers(world, module, x):
    module.past.append(x.detach().mean())
    return x + module.past[max(0, len(module.past) - 2)]


def branches_on_values(world, module, x):
    return x * 1.5 if x.sum() > 0 else x


def draws_globally(world, module, x):
    return x * random.uniform(0.9, 1.1)


def counts_in_a_long_list(world, module, x):
    world.counts[0][0] += 1
    return x + 1 / world.counts[0][0]


def logs_a_number(world, module, x):
    world.numbers.append(x.mean().item())
    return x


def empties_the_log(world, module, x):
    count = len(world.numbers)
    world.numbers.clear()
    return x + count / 8


NEED_VALUES = (remembers, branches_on_values, logs_a_number)
PIECES = [
    reads_a_setting, reads_its_module, branches_on_a_flag, counts, counts_in_its_module, counts_in_a_buffer,
    averages_in_a_buffer, uses_a_cache, draws, draws_an_array, hooks_a_tensor, keeps_a_tensor,
    draws_globally, counts_in_a_long_list, empties_the_log, *NEED_VALUES,
]  # fmt: skip
PLACES = ("first", "middle", "blocks", "hook", "loss")
EDITS = [
    lambda world, model, step: world.settings["gain"].__setitem__(0, 1 + step / 8),
    lambda world, model, step: setattr(model, "temperature", 1 + step / 4),
    lambda world, model, step: setattr(model.blocks[1], "temperature", 1 + step / 4),
    lambda world, model, step: setattr(world, "flag", step == 1),
    lambda world, model, step: step == 2 and setattr(model.blocks[0], "dropout", nn.Softsign()),
]


def build(pieces, edits, recompute):
    world = types.SimpleNamespace(settings={"gain": [1.0]}, flag=False, calls=0)
    world.numbers, world.counts = [], [[0], *[None] * 5000]
    world.generator, world.numpy = random.Random(0), np.random.default_rng(0)
    world.ramp = functools.lru_cache(lambda width: torch.linspace(0.5, 1.5, width))

    def at(place, module, x):
        for piece, where in pieces:
            x = piece(world, module, x) if where == place else x
        return x

    def run(self, x):
        return self.blocks[1](at("middle", self, self.blocks[0](at("first", self, x))))

    model = net(run, lambda self, x, result: at("blocks", self, result), prediction)
    del model.blocks[2:]
    for module in (model, model.head, *model.blocks):
        module.temperature, module.calls, module.past = 1.0, 0, []
        module.register_buffer("steps", torch.zeros(()))
        module.register_buffer("mean", torch.zeros(WIDTH))
    if any(place == "hook" for _, place in pieces):
        model.head.register_forward_hook(lambda module, args, output: at("hook", module, output))
    own = types.SimpleNamespace(
        temperature=1.0, calls=0, past=[], steps=torch.zeros(()), mean=torch.zeros(WIDTH)
    )
    return Case(
        model,
        loss=lambda output, microbatch: error(at("loss", own, output), microbatch),
        edit=lambda step: [EDITS[each](world, model, step) for each in edits],
        passes=[Recompute()] * recompute,
        lowerings=12,
    )


def right_or_refused(pieces, edits, recompute, stages):
    try:
        matches(lambda: build(pieces, edits, recompute), stages, steps=3)
    except sc.StagecutError:
        is_cut = stages > 1 or recompute
        keeps_state = any(piece in (averages_in_a_buffer, counts_in_a_buffer) for piece, _ in pieces)
        if not (is_cut and (keeps_state or any(piece in NEED_VALUES for piece, _ in pieces))):
            raise


MODELS = (
    st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from(PLACES)), min_size=1, max_size=4),
    st.sets(st.integers(0, len(EDITS) - 1)),
    st.booleans(),
)


@settings(max_examples=20)
@given(*MODELS, st.integers(1, 2))
def test_on_one_process(pieces, edits, recompute, stages):
    right_or_refused(pieces, edits, recompute, stages)


@settings(max_examples=20)
@given(*MODELS)
def test_on_two_ranks(ranks, pieces, edits, recompute):
    ranks.run(2, right_or_refused, pieces, edits, recompute, 2)


STATEMENTS = st.builds(
    written_models.Statement,
    st.sampled_from(written_models.PLACES),
    st.sampled_from(written_models.CONDITIONS),
    st.integers(0, 12),
)
SOURCES = st.builds(
    written_models.source_of,
    st.sampled_from(sorted(written_models.KINDS)),
    st.sampled_from(written_models.HOMES),
    st.lists(STATEMENTS, min_size=2, max_size=3),
)


@settings(max_examples=25)
@given(SOURCES, st.integers(1, 2))
def test_statements_that_share_state(source, stages):
    with contextlib.suppress(sc.StagecutError):
        matches(lambda: written_models.case_of(source), stages)
