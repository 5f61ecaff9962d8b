"""Models and layouts on real ranks, against the untouched model."""

import pytest
import torch
import torch.distributed as dist

import stagecut as sc
from stagecut.passes import (
    BlockGrouping,
    ContextParallel,
    ExpertPartition,
    FusedLoss,
    LeafFusion,
    Recompute,
    StageAssignment,
    TensorParallel,
)
from tests.passes.context_parallel.cases import notes, packed, passes
from tests.passes.tensor_parallel.cases import batch, build
from tests.support.flash import flash_model
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny


def matches(case):
    example = batch(case, rows=2, length=7, padded=True)
    trial = Trial(build(case), passes(), example, microbatches=1)
    trial.step(example)
    rows = trial.pipe.plan.to_dict()["collectives"]
    assert "all-to-all" in [row["kind"] for row in rows]
    assert not notes(trial.pipe.plan)


@pytest.mark.parametrize(
    "case",
    [
        "three heads with biases",
        "state space",
        "linear attention",
        "norms after residuals",
    ],
)
def test_each_kind_of_block_is_divided_and_gets_the_models_gradients(ranks, case):
    ranks.run(2, matches, case)


def window_matches():
    model = tiny("gemma3_text", num_hidden_layers=2, sliding_window=3)
    assert "sliding_attention" in model.config.layer_types
    example = batch_for("llama", rows=1)
    Trial(model, passes(), example, microbatches=1).step(example)


def test_a_sliding_window_reaches_into_another_ranks_tokens(ranks):
    ranks.run(2, window_matches)


def lengths_match(zero):
    example = batch_for("llama", rows=1)
    chosen = passes(stages=2, after=[FusedLoss(rows=2), Recompute()])
    trial = Trial(tiny("llama", num_hidden_layers=2), chosen, example, microbatches=1, zero=zero)
    for length in (8, 7, 1):
        example = batch_for("llama", rows=1, length=length)
        trial.train({**example, "shift_labels": example["labels"]}, steps=1)


def test_lengths_that_do_not_divide_cross_stages(ranks):
    ranks.run(4, lengths_match, 1)


def balance_matches(zero):
    model = tiny("mixtral", num_hidden_layers=2, output_router_logits=True, router_aux_loss_coef=1.0)
    batches = [batch_for("mixtral", rows=2, length=7, seed=seed, padded=True) for seed in range(2)]
    trial = Trial(
        model, passes(after=[ExpertPartition(2), FusedLoss(rows=2)]), batches[0], microbatches=1, zero=zero
    )
    trial.train(*batches, steps=1)
    assert not notes(trial.pipe.plan)


@pytest.mark.parametrize("zero", [0, 3])
def test_a_balance_loss_counts_all_tokens_with_partitioned_experts(ranks, zero):
    ranks.run(4, balance_matches, zero)


def tensor_matches(order, sequence):
    model = tiny("llama", num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    chosen = passes(**{order: [TensorParallel(2, sequence=sequence), FusedLoss(rows=2)]})
    trial = Trial(model, chosen, packed([3, 5]), microbatches=1, zero=2)
    trial.train(packed([3, 5]), steps=1)
    trial.step(packed([6, 2], seed=1))
    assert (trial.pipe.mesh["context"].size(), trial.pipe.mesh["tensor"].size()) == (2, 2)
    assert not notes(trial.pipe.plan)


@pytest.mark.parametrize(("order", "sequence"), [("before", False), ("after", True)])
def test_tensor_with_context_on_packed_rows(ranks, order, sequence):
    ranks.run(4, tensor_matches, order, sequence)


def uneven_heads_match():
    model = tiny("llama", num_hidden_layers=2, hidden_size=12, num_attention_heads=3, use_cache=False)
    trial = Trial(model, passes(after=[TensorParallel(2, sequence=True)]), packed([3, 5]), microbatches=1)
    trial.step(packed([3, 5]))


def test_tensor_with_context_and_heads_that_do_not_divide(ranks):
    ranks.run(4, uneven_heads_match)


def flash_matches():
    with flash_model("llama", num_hidden_layers=2, num_key_value_heads=2) as model:
        example = batch_for("llama", rows=2, length=7, padded=True)
        trial = Trial(model, passes(), example, microbatches=1)
        for each in (example, packed([3, 5]), packed([6, 2])):
            trial.step(each)
        assert not notes(trial.pipe.plan)


def test_flash_attention_gets_whole_rows_of_its_heads(ranks):
    ranks.run(2, flash_matches)


def gradients_of_equal_heads(kind):
    """With a mask of its own, each of two equal heads gets another gradient."""
    found, example = [], batch_for("llama", rows=1)
    options = {"num_attention_heads": 2, "num_key_value_heads": 2, "attention_dropout": 0.5}
    with flash_model("llama", num_hidden_layers=1, **options) as model:
        attention = model.model.layers[0].self_attn
        with torch.no_grad():
            for each in (attention.q_proj, attention.k_proj, attention.v_proj):
                each.weight[8:] = each.weight[:8]
            attention.o_proj.weight[:, 8:] = attention.o_proj.weight[:, :8]
        chosen = [LeafFusion(), BlockGrouping(["model.layers.0"]), kind(2), StageAssignment(1)]
        pipe = sc.Pipeline(sc.compile(model, chosen, example=example), microbatches=1)
        for training in (False, True):
            pipe.train(training).zero_grad()
            pipe.train_step(example)
            found.append(pipe.full_gradients()["model.layers.0.self_attn.v_proj.weight"].chunk(2))
    assert not [note for note in pipe.plan.to_dict()["notes"] if "no rule" in note]
    return [torch.allclose(*heads, atol=1e-7) for heads in found]


@pytest.mark.parametrize("kind", [TensorParallel, ContextParallel])
def test_flash_attention_draws_a_dropout_mask_for_each_head(ranks, kind):
    assert ranks.run(2, gradients_of_equal_heads, kind) == [[True, False]] * 2


def bf16_gradients():
    model, example = tiny("llama", num_hidden_layers=2), batch_for("llama", rows=2)
    program = sc.compile(model, passes(dist.get_world_size()), example=example)
    pipe = sc.Pipeline(program, microbatches=1, precision="bf16", zero=3)
    pipe.train_step(example)
    return pipe.full_gradients()


def test_bf16_differs_from_one_rank_by_rounding_alone(ranks):
    [expected], (actual, _) = (ranks.run(count, bf16_gradients) for count in (1, 2))
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= 2 * torch.finfo(torch.bfloat16).eps * gradient.norm(), name
