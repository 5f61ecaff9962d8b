"""Mistakes end in an error that names them, on every rank, and never in a hang."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
import transformers

import stagecut as sc
from stagecut.testing import RankFailure
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same
from tests.support.plain import Block, MoEBlock, Stack, rows


def disagreements():
    rank = dist.get_rank()
    program = sc.compile(Stack(), passes_for(2, cuts=[f"blocks.{1 + rank}"]), example=rows())
    with pytest.raises(sc.StagecutError, match=r"different plans.*blocks\.1"):
        sc.Pipeline(program)
    with pytest.raises(sc.StagecutError, match="3 stages do not divide 2 processes"):
        sc.Pipeline(sc.compile(Stack(), passes_for(3), example=rows()))
    with pytest.raises(sc.StagecutError, match="Start a multiple of 4 processes"):
        sc.Pipeline(sc.compile(Stack(block=MoEBlock), passes_for(2, 2), example=rows()))

    trial = Trial(Stack(), passes_for(2), rows(2 + 30 * rank))
    for batch in (rows(seed=rank), rows(4 + rank)):
        with pytest.raises(sc.StagecutError, match="different batches"):
            trial.pipe.train_step(batch)
    with pytest.raises(sc.StagecutError, match="On rank 1: The batch is a NoneType"):
        trial.pipe.train_step(None if rank else rows())
    with pytest.raises(sc.StagecutError, match="different calls"):
        (trial.pipe.eval_step if rank else trial.pipe.train_step)(rows())
    trial.pipe.train(rank == 0)
    with pytest.raises(sc.StagecutError, match="different programs"):
        trial.pipe.train_step(rows())
    trial.pipe.train()
    trial.step(rows())


def test_ranks_that_disagree_get_an_error_and_can_go_on(ranks):
    ranks.run(2, disagreements)


def make_different_calls(folder):
    trial = Trial(Stack(2), passes_for(2), rows())
    pipe, optimizer = trial.pipe, sc.Muon(trial.pipe)
    pipe.save(folder)
    calls = {
        "Pipeline.train_step": lambda: pipe.train_step(rows()),
        "Pipeline.profile": lambda: pipe.profile(rows()),
        "Pipeline.__call__": lambda: pipe(rows()),
        "Pipeline.clip_grad_norm_": lambda: pipe.clip_grad_norm_(1.0),
        "Pipeline.full_gradients": pipe.full_gradients,
        "Pipeline.full_state_dict": pipe.full_state_dict,
        "Pipeline.gather": lambda: pipe.gather(1),
        "Pipeline.save": lambda: pipe.save(folder),
        "Pipeline.load": lambda: pipe.load(folder),
        "Pipeline.save_pretrained": lambda: pipe.save_pretrained(folder / "model"),
        "Muon.__init__": lambda: sc.Muon(pipe),
        "Muon.step": optimizer.step,
    }
    for names in itertools.permutations(calls, 2):
        with pytest.raises(sc.StagecutError, match="rank 0 is in {}, rank 1 is in {}".format(*names)):
            calls[names[pipe.rank]]()
    trial.step(rows())
    assert pipe.gather({"rank": pipe.rank}) == [{"rank": 0}, {"rank": 1}]
    if pipe.rank == 0:
        with pytest.raises(
            sc.StagecutError, match=r"(?s)last call was Pipeline.gather.*called Pipeline.save"
        ):
            pipe.save(folder)
    else:
        pipe._watch.close()


def test_ranks_that_make_different_calls_are_told_both(ranks, tmp_path):
    ranks.run(2, make_different_calls, tmp_path, timeout=120)


def test_one_process_gathers_its_own_value():
    assert sc.Pipeline(sc.compile(Stack(1), example=rows())).gather("mine") == ["mine"]


def step_with_adafactor(name, degree, zero, refused):
    trial = Trial(tiny(name, num_hidden_layers=1), passes_for(1, degree), batch_for(name), zero=zero)
    trial.step(*(batch_for(name, seed=seed) for seed in range(trial.pipe.data_size)))
    before = trial.pipe.full_state_dict()
    if refused:
        for kind in (torch.optim.Adafactor, transformers.Adafactor):
            with pytest.raises(sc.StagecutError, match=f"Adafactor.*{refused}"):
                kind(trial.pipe.parameters()).step()
        assert_same(trial.pipe.full_state_dict(), before)
    # What the refusal suggests: Adafactor for the rest.
    for model in (trial.pipe, trial.reference) if not (zero and refused) else ():
        dense = [each for name, each in model.named_parameters() if not refused or ".experts." not in name]
        torch.optim.Adafactor(dense).step()
    assert_same(trial.pipe.full_state_dict(), trial.reference.state_dict())


@pytest.mark.parametrize("case", [("mixtral", 2, 0, "experts"), ("llama", None, 1, "embed_tokens")])
def test_adafactor_is_refused_for_a_divided_weight_and_right_for_a_whole_one(ranks, case):
    ranks.run(2, step_with_adafactor, *case)
    step_with_adafactor(*case[:3], refused=None)


def search_with_lbfgs(block, stages, degree):
    pipe = sc.Pipeline(sc.compile(Stack(2, block), passes_for(stages, degree), example=rows()))
    optimizer = torch.optim.LBFGS(pipe.parameters(), max_iter=2)
    with pytest.raises(sc.StagecutError, match="LBFGS needs the whole model"):
        optimizer.step(lambda: pipe.train_step(rows()))
    assert pipe.train_step(rows()) > 0


@pytest.mark.parametrize("layout", [(Block, 2, None), (MoEBlock, 1, 2)])
def test_lbfgs_is_refused_where_ranks_hold_different_parameters(ranks, layout):
    ranks.run(2, search_with_lbfgs, *layout)


def test_lbfgs_runs_where_one_process_holds_every_stage():
    trial = Trial(Stack(), passes_for(2), rows())
    optimizer = torch.optim.LBFGS(trial.pipe.parameters(), max_iter=1)
    assert optimizer.step(lambda: trial.pipe.train_step(rows())) > trial.pipe.eval_step(rows())


def fails_on_the_middle_rank(how):
    def fail(module, args):
        if type(args[0]) is torch.Tensor:
            os._exit(3) if how == "dies" else int("not a number")

    model = Stack()
    model.blocks[2].register_forward_pre_hook(fail)
    pipe = sc.Pipeline(sc.compile(model, passes_for(3, cuts=["blocks.2", "blocks.3"]), example=rows()))
    pipe.train_step(rows())


@pytest.mark.parametrize(("how", "cause"), [("raises", "not a number"), ("dies", "died")])
def test_every_rank_shows_the_first_cause(ranks, how, cause):
    with pytest.raises(RankFailure) as caught:
        ranks.run(3, fails_on_the_middle_rank, how, timeout=60)
    assert sorted(caught.value.failures) == [0, 1, 2]
    assert all(cause in report for report in caught.value.failures.values())


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ((torch.rand(4, 8), torch.rand(3, 8)), r"batch\[1\] has 3 rows, but the batch has 4"),
        ((torch.rand(4, 8, requires_grad=True), torch.rand(4, 8)), "requires a gradient"),
        (([1.0], [2.0]), "holds no tensor"),
        ((torch.rand(4, 5), torch.rand(4, 8)), "fails on this microbatch"),
    ],
)
def test_a_bad_batch_loses_nothing(batch, cause):
    trial = Trial(Stack(), passes_for(2), rows())
    trial.step(rows())
    with pytest.raises(sc.StagecutError, match=cause):
        trial.pipe.train_step(batch)
    trial.step(rows())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"microbatches": 0}, "at least 1"),
        ({"microbatches": 10**9}, "at most 4096"),
        ({"schedule": "fast"}, "'1f1b'"),
        ({"zero": 4}, "0, 1, 2, 3"),
        ({"precision": "fp8"}, "'bf16'"),
        ({"seed": 1}, "meta device"),
        ({"timeout": 0}, "positive number"),
    ],
)
def test_a_bad_option_leaves_the_model_usable(options, cause):
    program = sc.compile(Stack(), example=rows())
    with pytest.raises(sc.StagecutError, match=cause):
        sc.Pipeline(program, **options)
    assert sc.Pipeline(program).train_step(rows()) > 0


def test_a_model_is_taken_over_once():
    program = sc.compile(Stack(), example=rows())
    sc.Pipeline(program)
    with pytest.raises(sc.StagecutError, match="taken this model over"):
        sc.Pipeline(program)


def test_more_stages_than_groups():
    with pytest.raises(sc.StagecutError, match="at most 6"):
        sc.compile(Stack(), passes_for(7), example=rows())


def test_a_batch_without_labels_has_no_loss():
    pipe = sc.Pipeline(sc.compile(tiny("gpt2")))
    with pytest.raises(sc.StagecutError, match="returns no loss"):
        pipe.train_step({"input_ids": batch_for("gpt2")["input_ids"]})


def test_a_leaf_whose_shape_changes_with_its_values_is_caught():
    class Pruning(Block):
        def forward(self, x):
            kept = super().forward(x)[x[:, 0] > 0]
            return kept[: len(kept)]

    class Pooled(Stack):
        def forward(self, x, y):
            return self.blocks[0](self.embed(x)).sum()

    pipe = sc.Pipeline(sc.compile(Pooled(block=Pruning), example=rows(16)))
    with pytest.raises(sc.StagecutError, match=r"make its caller \(.*test_refusals\.py:\d+\) a leaf"):
        pipe.train_step(rows(16))
