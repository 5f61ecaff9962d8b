import copy
import functools
import itertools
import re

import pytest
import torch
import transformers

import stagecut as sc
from stagecut.compiler import Estimator, Partition
from stagecut.compiler.cost import measuring
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment, TensorParallel
from stagecut.passes.stage_assignment.budget import parse_bytes
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.profiled import calls_of

GPT2_PARAMETERS = 124_439_808
TWO_RANKS = {"world_size": 2, "microbatches": 8}


@pytest.fixture(scope="module")
def gpt2():
    with torch.device("meta"):
        config = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        return transformers.GPT2LMHeadModel(config)


def compiled(model, target, length=128, extra=(), **options):
    tokens = torch.ones(1, length or 1, dtype=torch.long)
    return sc.compile(
        model,
        [LeafFusion(), BlockGrouping(), *extra, StageAssignment(**options)],
        example=length and {"input_ids": tokens, "labels": tokens},
        target=sc.Target(**target),
    )


def planned(*args, **options):
    return compiled(*args, **options).plan.to_dict()


def peaks(plan):
    return [stage["memory"]["peak"] for stage in plan["stages"]]


@pytest.mark.parametrize("length", [128, None])
def test_gpt2_gets_a_v_that_keeps_the_tied_weight_on_one_stage(gpt2, length):
    plan = planned(gpt2, TWO_RANKS, length)
    assert (plan["schedule"], plan["tied"][0]["stages"]) == ("zbv", [0])
    assert max(stage["compute_share"] for stage in plan["stages"]) < 0.53
    assert plan["prediction"]["idle_share"] < 0.06


def test_the_search_finds_the_best_of_all_cuts_in_a_v(gpt2):
    program = compiled(gpt2, {**TWO_RANKS, "schedule": "zbv"})
    estimator = Estimator(program.ir, program.ir.groups(), 2)
    best = min(
        estimator.predict(Partition("zbv", (0, 1, 1, 0), (0, *cuts))).seconds
        for cuts in itertools.combinations([*range(2, 14), 15], 3)
    )
    assert program.plan.to_dict()["prediction"]["step_seconds"] <= 1.01 * best


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_tiny_model_gets_gpipe_only_while_its_activations_are_tiny(name):
    model = tiny(name, num_hidden_layers=8)
    assert planned(model, TWO_RANKS, 16)["schedule"] == "gpipe"
    assert planned(model, TWO_RANKS | {"microbatches": 512}, 16)["schedule"] == "1f1b"


def test_pins_and_chunks_hold_under_auto(gpt2):
    def pin_head(ir):
        ir.info(ir.groups()[-1].anchor).pin = 1

    assert "lm_head" in planned(gpt2, TWO_RANKS, extra=[pin_head])["stages"][1]["modules"]
    assert planned(gpt2, TWO_RANKS, chunks=1)["schedule"] == "zb1p"
    assert planned(gpt2, TWO_RANKS, chunks=3)["stages"][0]["pieces"] == [0, 2, 4]


def test_chunks_balance_the_stages_and_not_the_pieces(gpt2):
    plan = planned(gpt2, {**TWO_RANKS, "schedule": "interleaved"})
    # The head costs about five blocks, so its stage has three or four of the twelve.
    assert sum(".h." in path for path in plan["stages"][1]["modules"]) in (3, 4)


@pytest.mark.parametrize("job", [{"world_size": 4, "zero": 2}, {"precision": "bf16"}])
def test_weight_gradients_wait_in_bf16_and_under_zero(gpt2, job):
    plan = compiled(gpt2, TWO_RANKS | job | {"schedule": "zb1p"}, stages=2).plan
    assert not plan.to_dict()["notes"]
    assert all(each["end"] > each["start"] for each in plan.timeline()[0] if each["kind"] == "W")


def test_small_weights_are_not_put_off_as_in_the_runtime():
    assert "131072 weights" in planned(tiny("llama"), {"schedule": "zb1p"}, 8, stages=2)["notes"][0]


@pytest.mark.parametrize(
    ("job", "per_parameter"),
    [
        ({}, (4, 4, 8)),
        ({"optimizer": "sgd"}, (4, 4, 0)),
        ({"precision": "bf16"}, (6, 4, 8)),
        ({"world_size": 4, "zero": 1}, (4, 5, 2)),
    ],
)
def test_bytes_per_parameter(gpt2, job, per_parameter):
    memory = planned(gpt2, job, stages=1)["stages"][0]["memory"]
    held = [memory[name] for name in ("parameters", "gradients", "optimizer")]
    assert held == [each * GPT2_PARAMETERS for each in per_parameter]
    assert memory["peak"] >= sum(held) + memory["activations"]


def test_zero_3_counts_the_gathered_units(gpt2):
    memory = planned(gpt2, {"world_size": 4, "zero": 3}, stages=1)["stages"][0]["memory"]
    assert memory["parameters"] == GPT2_PARAMETERS + 2 * 4 * 50257 * 768


def test_experts_are_divided_by_their_degree():
    model = tiny("mixtral")
    program = sc.compile(model, passes_for(1, degree=2), target=sc.Target(world_size=2))
    sizes = [each.nbytes // (2 if "experts" in name else 1) for name, each in model.named_parameters()]
    assert program.plan.to_dict()["stages"][0]["memory"]["parameters"] == sum(sizes)


def test_sizes():
    sizes = ["24GiB", "24 gb", "1.5MiB", 1000, "1000"]
    assert [parse_bytes("memory", each) for each in sizes] == [24 << 30, 24e9, 3 << 19, 1000, 1000]


def test_only_the_blocks_that_a_stage_needs_are_recomputed():
    model, job = tiny("llama", num_hidden_layers=8), {**TWO_RANKS, "schedule": "1f1b"}
    options = {"length": 64, "cuts": ["model.layers.4"]}
    free = planned(model, job, **options)
    assert not any(
        each["recomputed"] for each in planned(model, job, **options, memory=max(peaks(free)))["stages"]
    )
    for count in (1, 2):
        budget = peaks(free)[0] - 1
        free = planned(model, job, **options, memory=budget)
        assert [len(stage["recomputed"]) for stage in free["stages"]] == [count, 0]
        assert max(peaks(free)) <= budget


@pytest.mark.parametrize("schedule", ["auto", "1f1b"])
def test_the_error_gives_the_smallest_budget(gpt2, schedule):
    job = {**TWO_RANKS, "schedule": schedule}
    with pytest.raises(sc.StagecutError, match="more stages") as refusal:
        planned(gpt2, job, 1024, memory="1GiB")
    smallest = int(re.search(r"fits is memory=(\d+)", str(refusal.value))[1])
    assert max(peaks(planned(gpt2, job, 1024, memory=smallest))) <= smallest
    with pytest.raises(sc.StagecutError, match=f"fits is memory={smallest}"):
        planned(gpt2, job, 1024, memory=smallest - 1)


def test_a_budget_that_whole_weights_exceed_is_met_with_slices():
    def peak(extra=(), **options):
        model = tiny("llama", num_hidden_layers=1, intermediate_size=1024)
        return peaks(planned(model, {}, 4, extra, stages=1, **options))[0]

    budget = peak([TensorParallel(2)])
    assert peak([TensorParallel(2)], memory=budget) == budget
    with pytest.raises(sc.StagecutError, match="fits is memory="):
        peak(memory=budget)


def test_recomputed_blocks_run_twice_for_every_shape_and_give_the_same_gradients():
    example, cuts = batch_for("llama", rows=2), ["model.layers.2"]
    free = sc.compile(tiny("llama"), passes_for(2, cuts=cuts), example=example).plan.to_dict()
    trial = Trial(tiny("llama"), passes_for(2, cuts=cuts, memory=max(peaks(free)) - 1), example)
    assert [stage["recomputed"] for stage in trial.pipe.plan.to_dict()["stages"]] == [["model.layers.0"], []]
    layers = trial.model.model.layers
    for length in (8, 5):
        batch = batch_for("llama", length=length)
        trial.step(batch)
        step = functools.partial(trial.pipe.train_step, batch)
        calls = calls_of([type(layers[0].mlp).forward.__code__], step, lambda frame: frame.f_locals["self"])
        assert [calls.count(layer.mlp) for layer in layers] == [4, 2, 2, 2]
        trial.pipe.zero_grad()
        trial.reference.zero_grad()


@pytest.mark.parametrize("name", ["gpt2", "t5", "mixtral"])
def test_measuring_leaves_the_model_and_the_generator_alone(name, monkeypatch):
    model, timed, time = tiny(name, **({"num_layers": 4} if name == "t5" else {})), [], measuring._Bench.time
    monkeypatch.setattr(measuring, "_SECONDS", 0)
    monkeypatch.setattr(measuring._Bench, "time", lambda *args: timed.append(1) or time(*args))
    weights, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = sc.compile(model, passes_for(2, balance="measured"), example=batch_for(name)).plan.to_dict()
    assert plan["prediction"]["measured"]
    assert 0 < len(timed) < len(plan["groups"])
    assert torch.equal(state, torch.get_rng_state())
    assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_a_meta_model_is_measured_with_its_weight_gradients_apart():
    with torch.device("meta"):
        model = tiny("llama", vocab_size=8192)
    program = compiled(model, {"schedule": "zb1p"}, 8, stages=2, balance="measured")
    for plan in (program.plan, sc.Pipeline(program, seed=0).plan):
        assert all(each["end"] > each["start"] for each in plan.timeline()[1])


def train_as_planned(options):
    model = tiny("gpt2", n_embd=128, vocab_size=2048)
    trial = Trial(model, passes_for(2, **options), batch_for("gpt2", rows=1, length=64), microbatches=4)
    trial.step(batch_for("gpt2"))
    return trial.pipe.plan.to_dict()


@pytest.mark.parametrize("options", [{"balance": "measured"}, {"chunks": 2}])
def test_all_ranks_train_by_one_plan(ranks, options):
    first, second = ranks.run(2, train_as_planned, options)
    assert first == second
    assert first["prediction"]["measured"] == ("balance" in options)
