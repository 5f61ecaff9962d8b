"""What the IR and the plan say. tests/gpu/test_offload.py moves the tensors."""

import json

import pytest
import torch

import stagecut as sc
from stagecut.cli.main import main
from stagecut.passes import BlockGrouping, LeafFusion, Offload, Recompute, StageAssignment
from stagecut.runtime.sharding.whole import _norm_on_host
from tests.support.layouts import Trial
from tests.support.plain import WIDTH, Stack, rows

ROWS = 256


def passes(*more):
    return [LeafFusion(), BlockGrouping(), *more, StageAssignment(2, cuts=["blocks.4"])]


def compiled(*more, **job):
    job = {"world_size": 2, "device": "cuda", "microbatches": 4, "schedule": "1f1b"} | job
    return sc.compile(Stack(8), passes(*more), example=rows(ROWS), target=sc.Target(**job))


def memories(program):
    return [stage["memory"] for stage in program.plan.to_dict()["stages"]]


def test_the_ir_and_the_plan_name_the_blocks():
    program = compiled(Offload(["blocks.[12]"]))
    assert str(program.ir).count("offloaded") == 2
    assert [stage["offloaded"] for stage in program.plan.to_dict()["stages"]] == [
        ["blocks.1", "blocks.2"],
        [],
    ]
    assert "offloads blocks.1-2" in str(program.plan)
    assert "peak host" in " ".join(str(program.plan).split())
    assert "Offloads" in program.plan._repr_html_()


@pytest.mark.parametrize(("schedule", "in_flight"), [("1f1b", [2, 1]), ("gpipe", [4, 4])])
def test_the_host_holds_a_recomputed_blocks_input_for_each_microbatch_in_flight(schedule, in_flight):
    planned = memories(compiled(Offload(), Recompute(), schedule=schedule))
    assert [each["host"] for each in planned] == [count * 4 * ROWS * WIDTH * 4 for count in in_flight]


def test_a_slow_link_to_the_host_is_what_the_step_is_spent_on():
    cluster = sc.Cluster("H100-80GB", gpus_per_node=2, host_bandwidth=1e6, host_memory=1e3)
    plan = compiled(Offload(), cluster=cluster).plan
    assert {"offload", "idle"} == set(list(plan.to_dict()["prediction"]["seconds"])[:2])
    assert "does NOT fit" in str(plan)


def test_an_offloaded_optimizer_leaves_only_weights_and_gradients_on_the_device():
    plain, offloaded = (
        memories(compiled(precision="bf16", offload_optimizer=each))[0] for each in (False, True)
    )
    count = plain["gradients"] // 4
    assert (plain["parameters"], plain["optimizer"], plain["host"]) == (6 * count, 8 * count, 0)
    assert (offloaded["parameters"], offloaded["gradients"], offloaded["optimizer"]) == (
        2 * count,
        4 * count,
        0,
    )
    assert 16 * count <= offloaded["host"] <= 18 * count


def test_a_cpu_moves_nothing_and_says_so():
    trial = Trial(Stack(8), passes(Offload()), example=rows(), offload_optimizer=True).train(rows(), steps=1)
    assert str(trial.pipe.plan).count("moves nothing on a CPU") == 2
    assert [each["host"] for each in memories(trial.pipe)] == [0, 0]


def test_an_offload_is_never_dropped_silently():
    def open_a_block(ir):
        ir.open(ir.find("blocks.1")[0])

    def offload_a_part(ir):
        with ir.opened("blocks.1"):
            ir.offload(ir.find("blocks.1.linear")[0])

    with pytest.raises(sc.StagecutError, match="an offloaded call that is now open"):
        compiled(Offload(), open_a_block)
    with pytest.raises(sc.StagecutError, match="Offload it whole"):
        compiled(offload_a_part)
    with pytest.raises(sc.StagecutError, match=r"list Offload\(\)"):
        compiled(plan=compiled(Offload()).plan.to_dict())


def test_the_flags_reach_the_plan_and_its_file_brings_them_back(capsys, tmp_path):
    command = ["plan", "tests.support.plain:Stack", "--example", "tests.support.plain:rows", "--json"]
    for flags in (["--offload-activations", "--offload-optimizer"], ["--plan", str(tmp_path / "plan.json")]):
        assert main([*command, "--device", "cuda", *flags]) == 0
        (tmp_path / "plan.json").write_text(printed := capsys.readouterr().out)
        plan = json.loads(printed)
        assert plan["offload_optimizer"]
        assert sum(len(stage["offloaded"]) for stage in plan["stages"]) == 4


def test_the_norm_of_a_large_gradient_on_the_host_keeps_its_small_terms():
    gradient = torch.full((4096 * 4096 + 5,), 0.1)
    exact = 0.1 * len(gradient) ** 0.5
    assert _norm_on_host(gradient, 2.0, torch.float32).item() == pytest.approx(exact, rel=1e-5)
