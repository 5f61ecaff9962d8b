"""What a step's loss is. The oracle is the untouched model on the whole batch, in one call."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import stagecut as sc
from stagecut.passes import FusedLoss
from stagecut.testing import count_step
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients, split
from tests.support.plain import WIDTH
from tests.support.tagging import Tagger, own_rows, start, tagged, with_count

CLASS_WEIGHTS = torch.linspace(0.5, 2, WIDTH)


def check(pipe, reference, batch, expected):
    """`batch` is this replica's."""
    pipe.zero_grad()
    reference.zero_grad()
    expected.backward()
    torch.testing.assert_close(pipe.train_step(batch), expected.detach())
    assert_same(pipe.full_gradients(), gradients(reference))
    torch.testing.assert_close(pipe.eval_step(batch), expected.detach())


def on_every_layout(ranks, function, *args):
    function(2, *args)
    for stages in (1, 2):
        ranks.run(2, function, stages, *args)


def skipping_empty(logits, y):
    if not (y >= 0).any():
        return 0 * logits.sum()
    return F.cross_entropy(logits[y >= 0], y[y >= 0])


def trimmed(logits, y):
    longest = max(1, int((y >= 0).sum(1).max()))
    return F.cross_entropy(logits[:, :longest].flatten(0, 1), y[:, :longest].flatten(), ignore_index=-1)


LOSSES = {
    "shifted": lambda logits, y: F.cross_entropy(logits[:, :-1].mT, y[:, 1:], ignore_index=-1),
    "selected": lambda logits, y: F.cross_entropy(logits[y >= 0], y[y >= 0]),
    "weighted": lambda logits, y: nn.NLLLoss(CLASS_WEIGHTS, ignore_index=-1)(logits.log_softmax(-1).mT, y),
    "trimmed": trimmed,
}


def count_from_the_users_loss(stages):
    batch = tagged()
    for function in LOSSES.values():

        def loss(output, microbatch, function=function):
            return function(output[0], microbatch["y"])

        pipe, reference = start(Tagger(), batch, stages, loss=loss, loss_keys=["y"])
        check(pipe, reference, own_rows(pipe, batch), loss(reference(batch["x"]), batch))


def test_targets_are_counted_from_a_cross_entropy_in_the_users_loss(ranks):
    on_every_layout(ranks, count_from_the_users_loss)


def test_a_branch_past_the_cross_entropy_does_not_hide_it_from_other_microbatches():
    def loss(output, microbatch):
        return skipping_empty(output[0], microbatch["y"])

    pipe, reference = start(Tagger(), tagged(), 1, loss=loss, loss_keys=["y"])
    assert pipe.train_step(tagged([0] * 8)) == 0
    batch = tagged([1, 0, 3, 1, 5, 5, 2, 0])
    check(pipe, reference, batch, loss(reference(batch["x"]), batch))


def test_the_users_cross_entropy_comes_before_the_labels_of_a_transformers_model():
    def loss(output, microbatch):
        return F.cross_entropy(output.logits.mT, microbatch["tags"], ignore_index=-1)

    batch = batch_for("llama", rows=8, length=5) | {"tags": tagged()["y"]}
    pipe, reference = start(tiny("llama", num_hidden_layers=1), batch, 1, loss=loss, loss_keys=["tags"])
    check(pipe, reference, batch, loss(reference(batch["input_ids"]), batch))


def return_logits_and_loss(stages):
    batch = tagged()
    for options in ({}, {"loss": lambda output, _: output[1]}):
        pipe, reference = start(Tagger(), batch, stages, **options)
        check(pipe, reference, own_rows(pipe, batch), reference(**batch)[1])
    assert pipe({"x": batch["x"]})[1] is None


def test_a_model_may_return_its_logits_before_its_loss(ranks):
    on_every_layout(ranks, return_logits_and_loss)


def test_a_loss_that_ignores_the_models_own_is_weighed_by_rows():
    pipe, reference = start(Tagger(), tagged(), 1, loss=lambda output, _: output[0].square().mean())
    check(pipe, reference, tagged(), reference(**tagged())[0].square().mean())


def test_two_scalars_after_the_logits_are_refused_with_a_fix():
    pipe, _ = start(Tagger(lambda logits, loss: (logits, logits.std(), loss)), tagged(), 1)
    with pytest.raises(sc.StagecutError, match=r"scalars at positions \[1, 2\].*loss=lambda"):
        pipe.train_step(tagged())


def test_any_spread_of_targets_gives_the_whole_batchs_mean():
    pipe, reference = start(Tagger(), tagged(), 2)

    @settings(max_examples=15)
    @given(st.lists(st.integers(0, 5), min_size=8, max_size=8).filter(any))
    def step(lengths):
        check(pipe, reference, tagged(lengths), reference(**tagged(lengths))[1])

    step()


def pass_item_counts(stages, name, extra=()):
    batch = batch_for(name, rows=8, padded=True)
    pipe, reference = start(tiny(name, num_hidden_layers=2), with_count(batch, 9), stages, extra)
    own = own_rows(pipe, batch)
    for count in (3, 100, torch.tensor(57)):
        expected = reference(**with_count(batch, count)).loss
        check(pipe, reference, with_count(own, count), expected)
    ready_made = sc.Microbatches(with_count(each, 100) for each in split(own, 2))
    check(pipe, reference, ready_made, reference(**with_count(batch, 100)).loss)

    # Each replica, or each microbatch, may count only its own.
    def counted(part):
        return with_count(part, (part["labels"][:, name == "llama" :] != -100).sum())

    check(pipe, reference, counted(own), reference(**batch).loss)
    check(pipe, reference, sc.Microbatches(map(counted, split(own, 2))), reference(**batch).loss)
    with pytest.raises(sc.StagecutError, match="is 100 in one part of the step and 200 in another"):
        pipe.train_step(sc.Microbatches([with_count(own, 100), with_count(own, 200)]))
    with pytest.raises(sc.StagecutError, match="Pass one number"):
        pipe.train_step(with_count(own, "many"))
    if not dist.is_initialized():
        assert count_step(pipe, with_count(own, 12345)).lowerings == 0


def test_num_items_in_batch_means_what_it_means_to_the_model(ranks):
    on_every_layout(ranks, pass_item_counts, "llama")


@pytest.mark.parametrize(("name", "extra"), [("bert", ()), ("llama", [FusedLoss()])])
def test_num_items_in_batch_where_the_model_ignores_it_or_a_pass_takes_the_loss(name, extra):
    pass_item_counts(1, name, extra)


def test_num_items_in_batch_by_position_and_read_as_a_number():
    batch = (*tagged().values(), 32)
    pipe, reference = start(Tagger(), batch, 2)
    check(pipe, reference, batch, reference(*batch)[1])
