import json
import re

import pytest

import stagecut as sc
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny


@pytest.fixture(scope="module")
def plan():
    passes = passes_for(2, cuts=["decoder.block.0"])
    target = sc.Target(world_size=4, microbatches=3, schedule="1f1b")
    return sc.compile(tiny("t5"), passes, example=batch_for("t5"), target=target).plan


def test_the_text_says_what_each_stage_holds_and_what_crosses(plan):
    first, second = str(plan).split("\nstage 1: ")
    assert "encoder.block.0-1 T5Block x2" in first
    assert "decoder.block.0-1 T5Block x2" in second
    assert "-> stage 1: float32[4, 8, 16]" in first
    assert re.search(r"tied: shared.weight = .*lm_head.weight on stages 0, 1", second)
    assert re.search(r"stage 1 +2-3( +[\d.]+ KiB){5}\npredicted step: [\d.]+ ms", second)


def test_more_detail_lists_each_group_and_then_its_inside(plan):
    assert re.search(r"\d+  decoder.block.1 T5Block +stage 1", plan.format("groups"))
    assert "T5LayerSelfAttention" in plan.format("ops")
    assert "T5LayerSelfAttention" not in plan.format("groups")
    with pytest.raises(sc.StagecutError, match="'groups'"):
        plan.format("all")


def test_the_dict_is_json(plan):
    data = plan.to_dict()
    assert json.loads(json.dumps(data)) == data
    assert [stage["ranks"] for stage in data["stages"]] == [[0, 1], [2, 3]]
    assert sum(stage["compute_share"] for stage in data["stages"]) == pytest.approx(1)


def test_the_timeline_is_the_predicted_step(plan):
    first, second = plan.timeline()
    assert [each["action"] for each in first] == ["0F0", "0F1", "0B0", "0F2", "0B1", "0B2"]
    assert {key: second[1][key] for key in ("kind", "piece", "microbatch")} == {
        "kind": "B",
        "piece": 1,
        "microbatch": 0,
    }
    assert first[0]["end"] < second[0]["start"] < second[-1]["end"] < first[-1]["start"]
    assert first[-1]["end"] < plan.to_dict()["prediction"]["step_seconds"]


def test_expert_placement_and_assumed_shapes_are_printed():
    text = str(sc.compile(tiny("mixtral"), passes_for(2, degree=2)).plan)
    assert "4 experts, 2 on each of 2 ranks (0-1 | 2-3)" in text
    assert "microbatch (assumed" in text
    assert "One process runs and holds all stages" in text


@pytest.mark.parametrize(("dense", "numbers"), [([], "0-3"), ([1], "0,2-3")])
def test_alike_expert_layers_share_one_line(dense, numbers):
    text = str(sc.compile(tiny("qwen3_moe", mlp_only_layers=dense), passes_for(2)).plan)
    assert re.findall("experts: .*", text) == [
        f"experts: model.layers.{numbers}.mlp.experts on stages 0, 1: 4 experts, not partitioned"
    ]


def test_a_long_pipeline_tells_alike_stages_once():
    passes = passes_for(10, balance="blocks")
    plan = sc.compile(tiny("llama", num_hidden_layers=20), passes, target=sc.Target(world_size=10)).plan
    text = str(plan)
    assert text.splitlines()[3].startswith("verdict: ")
    assert re.findall(r"(?m)^stages? [\d-]+", text) == ["stage 0", "stage 1", "stages 2-8", "stage 9"]
    assert "stages 2-8: like stage 1, with model.layers.4-17" in text
    assert re.search(r"the other \d need no more than stage \d", text)
    assert plan.format("groups").count("\nstage ") == 10
    assert plan._repr_html_().count('class="sc-stage"') == 3
