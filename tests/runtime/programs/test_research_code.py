"""Python state in a model is followed, or refused with its line. It is never frozen or left fake."""

import itertools
import queue
import random
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import stagecut as sc
from tests.support import research_cases as cases
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction
from tests.support.research_cases import ONE_STAGE, RIGHT


@pytest.mark.parametrize("case", [*RIGHT, *ONE_STAGE])
def test_one_stage(case):
    matches(case, 1)


@pytest.mark.parametrize("case", RIGHT)
def test_two_ranks(ranks, case):
    ranks.run(2, matches, case, 2)


def is_refused(case):
    with pytest.raises(sc.StagecutError, match=re.escape(ONE_STAGE[case])) as refusal:
        matches(case, 2)
    assert re.search(r"research_cases\.py:\d+", str(refusal.value))


@pytest.mark.parametrize("case", ONE_STAGE)
def test_what_cannot_be_cut_is_refused_with_its_line(ranks, case):
    ranks.run(2, is_refused, case)


def sharded(case, **options):
    ours, reference = case(), case()
    trial = Trial(ours.model, passes_for(1), rows(2), ours.loss, **options)
    trial.reference, trial.loss = reference.model, reference.loss
    for step in range(3):
        ours.edit(step), reference.edit(step)
        trial.step(rows(seed=step), rows(seed=9 + step))


def penalty(starts, logs=False):
    model, factor = net(forward=prediction), [0.0]

    def loss(output, microbatch):
        result = error(output, microbatch)
        if logs:
            result.item()
        if factor[0] < starts:
            return result
        return result + factor[0] * sum(each.square().sum() for each in model.parameters()) / 100

    return Case(model, loss, lambda step: factor.__setitem__(0, float(step)))


def penalties_under_zero():
    sharded(cases.loss_that_sums_aux, zero=3)
    sharded(lambda: penalty(starts=0), zero=3)
    for zero, schedule in ((2, "1f1b"), (3, "1f1b"), (3, "zb1p")):
        sharded(lambda: penalty(starts=1), zero=zero, schedule=schedule, microbatches=2)
    with pytest.raises(sc.StagecutError, match="from the start, with a factor of zero"):
        sharded(lambda: penalty(starts=1, logs=True), zero=3)


def test_a_loss_that_reads_the_model_under_zero(ranks):
    ranks.run(2, penalties_under_zero)


@pytest.mark.parametrize("stages", [1, 99])
@pytest.mark.parametrize(
    "case",
    [
        cases.lru_cache_in_a_block,
        cases.table_on_the_class,
        cases.hook_that_logs_numbers,
        cases.outputs_kept_for_the_user,
        cases.counter_that_blocks_share,
        cases.tensor_in_a_closure,
        cases.mixup_from_its_own_generator,
    ],
)
def test_compile_leaves_no_trace_even_if_it_fails(case, stages):
    ours, reference = case(), case()
    try:
        compiled(ours, stages)
    except sc.StagecutError:
        assert stages == 99
    actual, expected = ours.model(*rows()), reference.model(*rows())
    assert type(actual) is torch.Tensor
    torch.testing.assert_close((actual, ours.state()), (expected, reference.state()))


def test_a_fake_tensor_that_a_library_keeps_is_useless():
    library = eval("lambda x: kept.append(x)", {"kept": (kept := []), "__name__": "threading"})
    compiled(Case(net(lambda self, x: library(x) or Stack.run(self, x))), 2)
    with pytest.raises(sc.StagecutError, match=r"without values.*linear\.py:\d+"):
        kept[0] + 1


def cache_is_refused():
    from transformers import DynamicCache

    pipe, cache = Trial(tiny("llama"), passes_for(2)).pipe, DynamicCache()
    with pytest.raises(sc.StagecutError, match="past_key_values"):
        pipe({"input_ids": batch_for("llama")["input_ids"], "past_key_values": cache})
    assert cache.get_seq_length() == 0


def test_a_cache_in_the_batch_is_refused_and_left_empty(ranks):
    cache_is_refused()
    ranks.run(2, cache_is_refused)


def test_draws_of_another_thread_are_not_the_models():
    def run(self, x):
        thread = threading.Thread(target=elsewhere)
        thread.start(), thread.join()
        return Stack.run(self, x)

    elsewhere = eval("lambda: random.random()", {"random": random, "__name__": "threading"})
    assert "random" not in str(compiled(Case(net(run)), 2).plan)


def test_what_another_thread_does_meanwhile_is_not_undone():
    class Trainer:
        def __init__(self):
            self.scale, self.fetched, self.batches = 0.5, 0, []

        def fetch(self):
            self.fetched += 1
            self.batches.append(self.fetched)

    def block(self, x, result):
        scale = trainer.scale
        pool.submit(trainer.fetch).result()
        return result * scale

    trainer = Trainer()
    with ThreadPoolExecutor(1) as pool:
        compiled(Case(net(block=block)), 2)
    assert trainer.fetched > 0
    assert trainer.batches == list(range(1, trainer.fetched + 1))


def draws_differently():
    forward = cases.mixup(lambda self, count: (np.random.default_rng().random(), [1, 0]))
    pipe = sc.Pipeline(compiled(Case(net(forward=forward)), 2), microbatches=2)
    with pytest.raises(sc.StagecutError, match="seed the generators"):
        pipe.train_step(rows())


def test_stages_that_draw_different_numbers_are_refused(ranks):
    ranks.run(2, draws_differently)


def test_an_unseeded_generator_draws_for_each_microbatch():
    def forward(self, x, y):
        return Stack.forward(self, x, y) * 0 + np.random.default_rng().random()

    pipe = sc.Pipeline(compiled(Case(net(forward=forward)), 2))
    outputs = pipe(sc.Microbatches([rows()] * 3))
    assert len({each.item() for each in outputs}) == 3


def inject_lora(model):
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(target_modules=["linear"]), model)


EDITS = {
    "head": lambda model: setattr(model, "head", nn.Linear(WIDTH, WIDTH)),
    "blocks.4": lambda model: model.blocks.append(Block()),
    "head.bias": lambda model: setattr(model.head, "bias", nn.Parameter(torch.ones(WIDTH))),
    "blocks.0.linear": inject_lora,
}


def edit_is_refused(name):
    trial = Trial(Stack(), passes_for(2), rows(2)).train(rows(), steps=1)
    EDITS[name](trial.model)
    with pytest.raises(sc.StagecutError, match=f"{name} was (added|replaced).*before `compile`"):
        trial.pipe.train_step(rows())


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_weights_is_refused(ranks, name):
    edit_is_refused(name)
    ranks.run(2, edit_is_refused, name)


def test_a_refused_step_changes_nothing():
    case = cases.counter_in_a_dict()
    pipe = sc.Pipeline(compiled(case, 2))
    with pytest.raises(sc.StagecutError):
        pipe.train_step(sc.Microbatches([rows(), (torch.ones(2, 3), torch.ones(2, 3))]))
    assert case.state() == {"calls": 0}


@pytest.mark.parametrize(
    "source", [lambda: (each for each in range(1, 99)), lambda: itertools.cycle(each for each in (1, 2))]
)
def test_an_iterator_that_cannot_be_put_back_is_refused(source):
    model = net(lambda self, x: Stack.run(self, x * next(self.scales)), scales=source())
    with pytest.raises(sc.StagecutError, match=r"iterator `scales` \(.*test_research_code\.py:\d+"):
        compiled(Case(model), 1)


def test_taking_from_a_queue_is_refused():
    model = net(lambda self, x: Stack.run(self, x * self.scales.get_nowait()), scales=queue.Queue())
    model.scales.queue.extend(range(9))
    with pytest.raises(sc.StagecutError, match=r"a queue \(.*test_research_code\.py:\d+"):
        compiled(Case(model), 1)


def test_a_write_that_could_not_be_undone_is_refused():
    def run(self, x):
        if self.counting:
            self.counts[3] += 1
        return Stack.run(self, x) * (1 + self.counts[3])

    model = net(run, counts=[0] * 200_000, counting=False)
    pipe = sc.Pipeline(compiled(Case(model), 1))
    pipe.train_step(rows())
    model.counting = True
    with pytest.raises(sc.StagecutError, match=r"too large.*test_research_code\.py:\d+"):
        pipe.train_step(rows())


def test_blocks_that_draw_from_one_generator_are_divided_evenly():
    groups = compiled(cases.blocks_that_draw_from_random(), 2).ir.groups()
    assert [group.piece for group in groups if group.is_block] == [0, 0, 1, 1]


def test_a_new_order_of_blocks_is_refused_with_its_line():
    def run(self, x):
        for index in self.order:
            x = self.blocks[index](x)
        return x

    model = net(run, order=[0, 1, 2, 3])
    pipe = sc.Pipeline(compiled(Case(model), 2))
    pipe.train_step(rows())
    model.order.reverse()
    with pytest.raises(sc.StagecutError, match=r"(?s)order of the blocks.*test_research_code\.py:\d+"):
        pipe.train_step(rows())


def test_a_loss_sends_once_for_each_microbatch():
    sent = queue.SimpleQueue()

    def loss(output, microbatch):
        sent.put(len(output))
        return error(output, microbatch)

    pipe = sc.Pipeline(compiled(Case(net(forward=prediction), loss), 2), microbatches=2)
    pipe.train_step(rows())
    pipe.train_step(rows())
    assert sent.qsize() == 4


def test_what_a_failing_model_printed_is_shown(capsys):
    with pytest.raises(sc.StagecutError):
        compiled(Case(net(lambda self, x: print("so far") or x.view(7, -1))), 1)
    assert "so far" in capsys.readouterr().out
    assert "print" not in globals()


def packed():
    def run(self, x):
        steps = rnn.pack_padded_sequence(x.view(len(x), 2, -1), [2, 1], batch_first=True)
        return Stack.run(self, rnn.pad_packed_sequence(self.lstm(steps)[0], batch_first=True)[0].flatten(1))

    model = net(run)
    model.lstm = nn.LSTM(WIDTH // 2, WIDTH // 2, batch_first=True)
    return Case(model)


def packed_by_the_batch():
    def forward(self, x, y, lengths):
        steps = rnn.pack_padded_sequence(
            self.embed(x).view(len(x), 4, -1), lengths, True, enforce_sorted=False
        )
        return F.mse_loss(self.head(self.run(self.lstm(steps)[1][0][0])), y)

    model = net(forward=forward)
    model.lstm = nn.LSTM(WIDTH // 4, WIDTH, batch_first=True)
    return Case(model, batch=lambda step: (*rows(seed=step), torch.tensor([1 + step, 3, 4, 2])), lowerings=8)


@pytest.mark.parametrize("case", [packed, packed_by_the_batch])
def test_packed_sequences(ranks, case):
    matches(case, 1)
    ranks.run(2, matches, case, 2)


@pytest.mark.parametrize(
    ("run", "batch", "cause"),
    [
        (Stack.run, lambda step: rows(2 + step), r"batch\[0\] \[\d+, 8\]"),
        (
            lambda self, x: Stack.run(self, x.repeat(self.step, 1)[:2]),
            lambda step: rows(2),
            r"repeat went from",
        ),
    ],
)
def test_lowering_that_recurs_is_reported_once(run, batch, cause):
    model = net(run, step=1)
    del model.blocks[1:]
    pipe = sc.Pipeline(compiled(Case(model), 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(14):
            model.step += 1
            pipe.train_step(batch(step))
    (warning,) = [each for each in caught if "lowered" in str(each.message)]
    assert re.search(cause, str(warning.message))
