import copy
import json
import warnings
from pathlib import Path

import pytest

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment, TensorParallel
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny

#: Tiny Llama in two stages, cut before model.layers.1. Every later stagecut must still read it.
VERSION_1 = Path(__file__).with_name("plan_v1.json")
EMBEDDING, LAYERS = "model.embed_tokens", [f"model.layers.{index}" for index in range(4)]


def follow(plan, model=None, job=None, stages=None, **options):
    target = sc.Target(plan=plan, **(job or {}))
    program = sc.compile(
        model or tiny("llama"), passes_for(stages, **options), example=batch_for("llama"), target=target
    )
    return program.plan.to_dict()


def edited(*edits, plan=None):
    """Each edit is a path of keys and a new value."""
    plan = copy.deepcopy(plan or json.loads(VERSION_1.read_text()))
    for *keys, last, value in edits:
        holder = plan
        for key in keys:
            holder = holder[key]
        holder[last] = value
    return plan


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_file_pins_the_placement(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert follow(tmp_path / "plan.json")["stages"][0]["modules"] == [EMBEDDING, LAYERS[0]]


BY_MODULES = [
    ("stages", 0, "modules", [EMBEDDING, *LAYERS[:2]]),
    ("stages", 1, "modules", [*LAYERS[2:], "model.norm", "lm_head"]),
]
BY_STAGE, BY_PIECE = [("groups", 2, "stage", 0)], [("groups", 2, "piece", 0)]


@pytest.mark.parametrize("edits", [BY_MODULES, BY_STAGE, BY_PIECE, BY_MODULES + BY_STAGE + BY_PIECE])
def test_each_way_to_move_a_group_is_followed(edits):
    assert follow(edited(*edits))["stages"][0]["modules"] == [EMBEDDING, *LAYERS[:2]]


def test_a_group_moves_between_the_stages_of_a_v():
    plan = follow(None, job={"schedule": "zbv"}, cuts=LAYERS[1:])
    moved = follow(edited(("groups", 4, "stage", 1), plan=plan))
    assert (moved["schedule"], [group["piece"] for group in moved["groups"]]) == (
        "zbv",
        [0, 0, 1, 2, 2, 3, 3],
    )


def test_an_edited_plan_trains_with_its_schedule_and_recomputation():
    plan = edited(("schedule", "gpipe"), ("stages", 1, "recomputed", [LAYERS[2]]), ("zero", 1))
    trial = Trial(tiny("llama"), passes_for(None), plan=plan, zero=1)
    trial.step(batch_for("llama"))
    assert "schedule gpipe" in str(trial.pipe.plan)
    assert "recomputes model.layers.2\n" in str(trial.pipe.plan)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (BY_MODULES[:1], r"lists model.layers.1 2 time"),
        ([("stages", 0, "modules", [EMBEDDING])], r"lists model.layers.0 0 time"),
        ([("stages", 0, "modules", [EMBEDDING, "model.layer.0"])], "Nearest: model.layers.0"),
        ([*BY_MODULES, ("groups", 1, "stage", 1)], "groups.stage puts model.layers.0 on stage 1, and stages"),
        ([("groups", 4, "stage", 0)], "model.layers.3 is in stage 0, but"),
        ([("groups", 6, "piece", 7)], "lm_head is in piece 7"),
        ([("groups", 0, "stage", 1), ("groups", 1, "stage", 1)], "with a group in each"),
        ([("groups", 1, "stage", "1")], r'groups\[1\].stage is "1"'),
        ([("stages", 0, "pieces", [1])], "each number from 0 once"),
        ([("stages", 0, "recomputed", ["lm_head"])], "not a block"),
        ([("stages", 0, "recompute", [])], "not a field of a plan. Nearest: stages.recomputed"),
        ([("stages", 0, "parameters", 1)], "stages.parameters was edited, but it only reports"),
        ([("schedule", "zbv")], "zbv does not fit"),
        ([("schedule", "custom")], "Pass that order"),
        ([("zero", 3)], "zero was edited to 3, but this job has zero=0"),
        ([("version", 2)], "version 2.*Upgrade"),
        ([("groups", None)], '"groups" is not a list'),
    ],
)
def test_an_edit_that_cannot_be_followed_is_refused(edits, message):
    with pytest.raises(sc.StagecutError, match=message):
        follow(edited(*edits))


def test_other_models_and_options_are_refused():
    with pytest.raises(sc.StagecutError, match=r"for a LlamaForCausalLM .* is a GPT2LMHeadModel"):
        follow(VERSION_1, tiny("gpt2"))
    with pytest.raises(sc.StagecutError, match="it has stages=2, and the pass stages=3"):
        follow(VERSION_1, stages=3)
    with pytest.raises(sc.StagecutError, match=r"it has cuts=\['model.layers.1'\]"):
        follow(VERSION_1, cuts=LAYERS[2])
    with pytest.raises(sc.StagecutError, match="Add StageAssignment"):
        sc.compile(tiny("llama"), [LeafFusion(), BlockGrouping()], target=sc.Target(plan=VERSION_1))


def test_damaged_and_missing_files_are_refused(tmp_path):
    (tmp_path / "half.json").write_text(VERSION_1.read_text()[:500])
    (tmp_path / "list.json").write_text("[]")
    cases = {
        "half.json": "not JSON",
        "list.json": "version",
        "none.json": "cannot be read",
        "": "no checkpoint",
    }
    for name, message in cases.items():
        with pytest.raises(sc.StagecutError, match=message):
            sc.Target(plan=tmp_path / name)
    with pytest.raises(sc.StagecutError, match="plan= is a int"):
        sc.Target(plan=3)


def test_a_resumed_run_keeps_what_was_chosen(tmp_path):
    def pipeline(**options):
        return sc.Pipeline(sc.compile(tiny("llama"), passes_for(2), example=batch_for("llama")), **options)

    first = pipeline(plan=edited(("stages", 1, "recomputed", [LAYERS[2]])))
    first.save(tmp_path)
    resumed = pipeline(plan=tmp_path)
    assert resumed.plan.to_dict()["stages"] == first.plan.to_dict()["stages"]
    with pytest.warns(UserWarning, match="same job under another plan"):
        pipeline().load(tmp_path)
    other_job = pipeline(plan=tmp_path, microbatches=4)
    assert "planned afresh" in str(other_job.plan)
    assert "made for microbatches=2" in str(other_job.plan)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*another plan")
        resumed.load(tmp_path)
        other_job.load(tmp_path)


def test_a_plan_is_refused_by_passes_that_leave_out_its_axis_or_its_mode():
    def compiled(*dividing, plan=None):
        passes = [LeafFusion(), BlockGrouping(), *dividing, StageAssignment(1)]
        model = tiny("llama", num_hidden_layers=1)
        return sc.compile(model, passes, example=batch_for("llama"), target=sc.Target(plan=plan))

    plan = compiled(TensorParallel(2, sequence=True)).plan.to_dict()
    assert compiled(TensorParallel(2, sequence=True), plan=plan).plan.to_dict()["layouts"] == plan["layouts"]
    with pytest.raises(sc.StagecutError, match="over 2 ranks of the axis tensor, and no pass"):
        compiled(plan=plan)
    with pytest.raises(sc.StagecutError, match="in the mode tensor:sequence"):
        compiled(TensorParallel(2), plan=plan)
