"""Every schedule gives the original's gradients with every feature."""

import json

import pytest
import torch

import stagecut as sc
from stagecut.compiler.schedules import SCHEDULES
from stagecut.runtime.backward.weight_gradients import PendingProducts
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import Stack, rows

# Large enough for the tied weight and the MLPs to have their gradients deferred.
WIDE = {"n_embd": 128, "n_inner": 1024, "vocab_size": 1024}


def tied_then_frozen_and_recomputed(schedule):
    deferred, run = [], PendingProducts.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            PendingProducts, "run", lambda self, *only: (deferred.append(len(self)), run(self, *only))
        )
        trial = Trial(tiny("gpt2", **WIDE), passes_for(2), microbatches=5, schedule=schedule)
        batches = [batch_for("gpt2", rows=5, seed=seed) for seed in range(trial.pipe.data_size)]
        trial.train(*batches, steps=2)
    assert any(deferred) == (schedule in ("zb1p", "zbv", "dualpipev"))
    first_stage = tuple(f"{path}." for path in trial.pipe.plan.to_dict()["stages"][0]["modules"])
    for name, parameter in (*trial.pipe.named_parameters(), *trial.reference.named_parameters()):
        parameter.requires_grad_(not name.startswith(first_stage))
    trial.model.gradient_checkpointing_enable()
    trial.train(*batches, steps=1)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_tied_weights_a_frozen_stage_and_recomputation(ranks, schedule):
    ranks.run(4 if schedule == "zbv" else 2, tied_then_frozen_and_recomputed, schedule)


def experts_and_zero(schedule):
    model = tiny("mixtral", output_router_logits=True, tie_word_embeddings=True)
    trial = Trial(model, passes_for(2, 2), microbatches=4, schedule=schedule, zero=3)
    trial.step(batch_for("mixtral"), batch_for("mixtral", rows=3, seed=1))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_experts_and_zero_3(ranks, schedule):
    ranks.run(4, experts_and_zero, schedule)


def own_order():
    orders = ["0F0 0F1 0F2 0B2 0I0 0B1 0W0", "1F0 1F1 1B1 1F2 1B0 1B2"]
    trial = Trial(Stack(), passes_for(2), rows(), microbatches=3, schedule=orders)
    trial.train(rows(6), steps=1)
    trial.train(rows(2), steps=1)
    with pytest.raises(sc.StagecutError, match="orders 3"):
        trial.pipe.train_step(sc.Microbatches([rows()] * 4))
    with pytest.raises(sc.StagecutError, match="0B0"):
        Trial(Stack(), passes_for(2), rows(), microbatches=1, schedule=["0B0 0F0", "1F0 1B0"])


def test_an_order_of_your_own(ranks):
    ranks.run(2, own_order)


def profiled(path):
    trial = Trial(Stack(), passes_for(2), rows(), schedule="zb1p")
    profile = trial.pipe.profile(rows())
    torch.testing.assert_close(profile.loss, trial.reference(*rows()).detach())
    for stage in profile.stages:
        assert (
            stage["measured"].keys()
            == stage["predicted"].keys()
            >= {"forward", "backward", "transfer", "idle"}
        )
        assert sum(stage["measured"].values()) <= profile.step_seconds + 1e-9
        assert min(stage["measured"]["backward"], stage["predicted"]["backward"]) > 0
    assert len(str(profile).splitlines()) == 4
    if trial.pipe.rank == 0:
        profile.save_trace(path)


def test_a_profile_covers_every_action_of_every_rank(ranks, tmp_path):
    ranks.run(2, profiled, tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    actions = {
        (event["pid"], event["name"]) for event in events if event.get("cat") in ("forward", "backward")
    }
    assert actions == {
        (rank, f"{rank}{kind}{index}") for rank in range(2) for kind in "FIW" for index in range(2)
    }
