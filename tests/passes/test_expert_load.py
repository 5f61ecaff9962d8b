"""The metrics of MoE models, and metrics under the passes that divide a block."""

import copy

import pytest
import torch

import stagecut as sc
from stagecut.passes import ContextParallel, ExpertLoad, ExpertPartition, Recompute, TensorParallel
from tests.runtime.step.test_metrics import report
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, reference_step, split


def watched(reference):
    """The loads that the untouched model's experts get, under the names of their metrics."""
    loads, inputs = {}, {}

    def count(name, indices):
        mask = inputs.get("decoder_attention_mask" if "/decoder." in name else "attention_mask")
        indices = indices if mask is None else indices.reshape(mask.numel(), -1)[mask.flatten() == 1]
        is_one_hot = reference.config.is_encoder_decoder
        load = indices.reshape(-1, 4).sum(0) if is_one_hot else indices.flatten().bincount(minlength=4)
        loads[name] = loads.get(name, 0) + load

    reference.register_forward_pre_hook(lambda _, args, kwargs: inputs.update(kwargs), with_kwargs=True)
    for path, module in reference.named_modules():
        if path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args, path=path: count(f"expert_load/{path}", args[1]))
    return loads


def balance(later, stages):
    passes = passes_for(stages)
    passes[2:2] = [ExpertLoad(bias_rate=0.02), *later]
    example = batch_for("deepseek_v3", rows=2, padded=True)
    trial = Trial(tiny("deepseek_v3", num_hidden_layers=3), passes, example)
    pipe, loads = trial.pipe, watched(trial.reference)
    assert "e_score_correction_bias, by 0.02" in str(pipe.plan)
    batches = [batch_for("deepseek_v3", seed=seed, padded=True) for seed in range(pipe.data_size)]
    seen = []
    for _ in range(2):
        loads.clear()
        trial.step(*batches)
        assert len(loads) == 2
        assert_same(pipe.metrics, loads)
        seen.append(torch.cat(list(loads.values())).tolist())
        for name, load in loads.items():
            router = trial.reference.get_submodule(name.partition("/")[2].replace("experts", "gate"))
            router.e_score_correction_bias += 0.02 * (load.float().mean() - load).sign()
    assert seen[0] != seen[1], "the biases steer"
    pipe.eval_step(batches[pipe.data_rank])
    assert_same(pipe.full_state_dict(), trial.reference.state_dict())


@pytest.mark.parametrize(
    ("later", "stages"),
    [([Recompute()], 2), ([ExpertPartition(2)], 1), ([TensorParallel(2)], 1), ([ContextParallel(2)], 1)],
    ids=["stages", "experts", "tensor", "context"],
)
def test_routers_are_balanced_from_the_whole_jobs_counts(ranks, later, stages):
    ranks.run(2, balance, later, stages)


def test_an_encoders_mask_is_not_taken_for_the_decoders():
    model, batch = tiny("switch_transformers"), batch_for("switch_transformers", padded=True)
    trial = Trial(model, passes_for(2, extra=[ExpertLoad()]), batch, microbatches=1)
    loads = watched(trial.reference)
    trial.step(batch)
    assert sorted(int(each.sum()) for each in loads.values()) == [batch["attention_mask"].sum(), 32]
    assert_same({name: trial.pipe.metrics[name] for name in loads}, loads)


def test_the_balance_loss_is_reported_unasked():
    model, batch = tiny("mixtral", num_hidden_layers=2, output_router_logits=True), batch_for("mixtral")
    expected = reference_step(copy.deepcopy(model), split(batch, 2), loss=lambda output, _: output.aux_loss)
    trial = Trial(model, passes_for(2), batch)
    trial.step(batch)
    assert_same(trial.pipe.metrics, {"balance_loss": expected})


@pytest.mark.parametrize(
    "divide", [TensorParallel(2, sequence=True), ContextParallel(2)], ids=["tensor", "context"]
)
def test_metrics_see_whole_values_where_ranks_divide_them(divide):
    report([divide], 1, 0)


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [
        ("llama", torch.float32, "no MoE layer"),
        ("mixtral", torch.float32, "needs one buffer"),
        ("deepseek_v3", torch.bfloat16, "round its small steps"),
    ],
)
def test_a_model_that_cannot_be_steered_is_refused(name, dtype, cause):
    model = tiny(name, num_hidden_layers=2).to(dtype)
    with pytest.raises(sc.StagecutError, match=cause):
        sc.compile(model, passes_for(1, extra=[ExpertLoad(1e-3)]), example=batch_for(name))
