"""`pipe.metrics`. The oracle is the untouched model on the whole job's batch."""

import copy

import pytest
import torch
import torch.nn.functional as F

import stagecut as sc
from stagecut.passes import FusedLoss
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import Stack, rows

LIMIT = {"value": 0.0}


def token_means(output, batch):
    logits, labels = output.logits[:, :-1], batch["labels"][:, 1:]
    counted = labels != -100
    return {
        "above": ((logits.amax(-1) > LIMIT["value"]) * counted).sum() / counted.sum(),
        "first logits": (logits[..., :3] * counted[..., None]).sum((0, 1)) / counted.sum(),
    }


def loss_with_parts(output, batch):
    logits, labels = output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()
    entropy = F.cross_entropy(logits, labels)
    return 2 * entropy, {"entropy": entropy}


def report(between, stages, zero):
    model = tiny("llama", num_hidden_layers=2)
    reference = copy.deepcopy(model)
    passes = passes_for(stages)
    passes[2:2] = between
    options = {"loss": loss_with_parts, "loss_keys": ["labels"], "metrics": token_means}
    program = sc.compile(model, passes, example=batch_for("llama", rows=1, padded=True), **options)
    assert "metrics: entropy, above, first logits" in str(program.plan)
    assert "report, 'above'" in str(program.ir)
    pipe = sc.Pipeline(program, microbatches=2, zero=zero)
    assert pipe.metrics == {}
    # A second replica has one microbatch, and a filler.
    whole = batch_for("llama", rows=3 if pipe.data_size > 1 else 2, padded=True)
    own = {key: each.split(2)[pipe.data_rank] for key, each in whole.items()}
    output = reference(**whole)
    loss, parts = loss_with_parts(output, whole)
    loss.backward()
    for step, limit in [(pipe.train_step, 0.0), (pipe.eval_step, 0.19)]:
        LIMIT["value"] = limit
        torch.testing.assert_close(step(own), loss.detach())
        assert_same(pipe.metrics, parts | token_means(output, whole))
        assert not any(each.requires_grad for each in pipe.metrics.values())
    assert 0 < pipe.metrics["above"] < 1
    assert_same(pipe.full_gradients(), gradients(reference))


@pytest.mark.parametrize(("size", "stages", "zero"), [(2, 2, 0), (2, 1, 3)])
def test_metrics_are_weighted_as_the_loss_is(ranks, size, stages, zero):
    ranks.run(size, report, [], stages, zero)


def test_a_metric_that_reads_no_logits_leaves_the_loss_fused():
    model, batch = tiny("llama", num_hidden_layers=1), batch_for("llama")
    expected = reference_step(copy.deepcopy(model), split(batch, 2))
    metrics = lambda output, batch: {"twice": 2 * output.loss}  # noqa: E731
    program = sc.compile(model, passes_for(1, extra=[FusedLoss(rows=8)]), example=batch, metrics=metrics)
    assert "run in 4 chunks" in str(program.plan)
    pipe = sc.Pipeline(program, microbatches=2)
    pipe.train_step(batch)
    assert_same(pipe.metrics, {"twice": 2 * expected})


def test_a_metric_may_branch_on_values_and_keep_a_log():
    seen = []

    def metrics(output, batch):
        seen.append(float(output))
        return {"capped": output if output < 100 else output * 0}

    pipe = sc.Pipeline(sc.compile(Stack(2), passes_for(2), example=rows(), metrics=metrics), microbatches=2)
    loss = pipe.train_step(rows())
    assert_same(pipe.metrics, {"capped": loss})
    assert len(seen) == 2
    assert sum(seen) / 2 == pytest.approx(float(loss))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metrics": 3}, "not callable"),
        ({"metrics": lambda output, batch: output}, "metrics= returned a .*Tensor. Return a dict"),
        ({"metrics": lambda output, batch: {"x": output.item()}}, "a float for 'x'"),
        ({"metrics": lambda output, batch: {"x": output.nothing}}, "metrics= failed"),
        ({"loss": lambda output, batch: (output, [output])}, "beside its loss, a list"),
        ({"loss": lambda o, b: (o, {"x": o}), "metrics": lambda o, b: {"x": o}}, "both return 'x'"),
        ({"metrics": lambda output, batch: {"rows": batch[0].sum(1)}}, "has no mean"),
    ],
)
def test_what_has_no_mean_is_refused(options, cause):
    def step():
        program = sc.compile(Stack(1), passes_for(1), example=rows(), **options)
        sc.Pipeline(program, microbatches=3).train_step(rows())

    with pytest.raises(sc.StagecutError, match=cause):
        step()
