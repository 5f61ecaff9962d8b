import argparse
import json
import pickle
from pathlib import Path

import pytest

from stagecut import StagecutError
from stagecut.cli.options import add_layout_arguments, layout_from
from stagecut.compiler import Axis, Pass
from stagecut.passes import (
    BlockGrouping,
    ExpertPartition,
    FuseKernels,
    LeafFusion,
    Recompute,
    StageAssignment,
    TensorParallel,
)


def layout(flags, passes=None):
    parser = argparse.ArgumentParser()
    add_layout_arguments(parser)
    return layout_from(parser.parse_args(flags.split(), argparse.Namespace(passes=passes)))


def test_flags_become_passes_and_options_that_reach_a_rank():
    made = layout("--stages 3 --experts 2 --chunks 2 --zero 3 --precision bf16 --memory 8GiB")
    made = pickle.loads(pickle.dumps(made))
    assignment = StageAssignment(3, chunks=2, memory="8GiB")
    assert made.passes() == [LeafFusion(), BlockGrouping(), FuseKernels(), ExpertPartition(2), assignment]
    assert made.pipeline_options() == {"zero": 3, "precision": "bf16"}
    assert made.processes == made.target().world_size == 6


@pytest.mark.parametrize(
    ("flags", "world", "stages", "replicas"),
    [
        ("", None, 1, 1),
        ("--cuts a b", None, 3, 1),
        ("--cuts a b c --schedule zbv", None, 2, 1),
        ("", 8, 8, 1),
        ("--stages 2", 8, 2, 4),
        ("--replicas 2", 8, 4, 2),
        ("--experts 4", 8, 2, 4),
        ("--tensor 4", 8, 2, 1),
        ("--tensor 2 --stages 2", 8, 2, 2),
        ("--tensor 2 --context 2", 8, 2, 1),
    ],
)
def test_what_is_left_out_is_worked_out(monkeypatch, flags, world, stages, replicas):
    monkeypatch.setenv("WORLD_SIZE", str(world or 0))
    assert (layout(flags).stages, layout(flags).replicas) == (stages, replicas)


def test_the_flags_of_the_axes_add_passes_or_override_listed_ones():
    made = layout("--tensor 4 --sequence-parallel --stages 2", ["BlockGrouping", "Recompute"])
    assert made.passes() == [BlockGrouping(), TensorParallel(4, True), Recompute(), StageAssignment(2)]
    assert made.processes == 8
    listed = ["BlockGrouping", {"name": "TensorParallel", "degree": 4, "sequence": True}]
    assert layout("--tensor 2", listed).passes()[1] == TensorParallel(2, sequence=True)
    assert layout("--no-sequence-parallel", listed).passes()[1] == TensorParallel(4)
    with pytest.raises(StagecutError, match="Add --tensor 2 or more"):
        layout("--sequence-parallel")


def test_a_plan_file_brings_its_axes_and_their_modes(tmp_path):
    plan = json.loads((Path(__file__).parents[1] / "compiler/plan/plan_v1.json").read_text())
    del plan["checksums"]
    plan |= {"mesh": {"stage": 2, "data": 1, "tensor": 2}, "modes": ["tensor:sequence"]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    made = layout(f"--plan {tmp_path / 'plan.json'}")
    assert TensorParallel(2, sequence=True) in made.passes()
    assert made.processes == 4


def test_a_run_folder_tells_layouts_apart_by_their_axes():
    assert repr(layout("--tensor 1 --context 1 --no-sequence-parallel")) == repr(layout(""))
    assert len({repr(layout(each)) for each in ("", "--tensor 2", "--tensor 2 --sequence-parallel")}) == 3


class Declaring(Pass):
    mesh_axes = (Axis("tensor", 2),)

    def run(self, ir):
        ir.add_axis("tensor", 2)


def test_an_axis_that_a_pass_declares_takes_its_share_of_the_processes(monkeypatch):
    parser = argparse.ArgumentParser()
    add_layout_arguments(parser)
    args = parser.parse_args(["--stages", "2"])
    args.passes = ["LeafFusion", "BlockGrouping", f"{__name__}:Declaring"]
    assert layout_from(args).processes == 4
    monkeypatch.setenv("WORLD_SIZE", "12")
    assert layout_from(args).replicas == 3
    monkeypatch.setenv("WORLD_SIZE", "6")
    with pytest.raises(StagecutError, match="2 stages x 1 replicas x tensor 2 need 4"):
        layout_from(args)


def test_counts_that_do_not_fit(monkeypatch):
    with pytest.raises(StagecutError, match="--experts 2 does not divide the 3 replica"):
        layout("--experts 2 --replicas 3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(StagecutError, match="started 4 processes, but 3 stages"):
        layout("--stages 3")


@pytest.mark.parametrize("text", ["", "[]", '{"stages": []}', '{"stages": [1], "experts": [2]}'])
def test_a_file_that_is_no_plan(tmp_path, text):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(StagecutError, match="is not a plan"):
        layout(f"--plan {tmp_path / 'plan.json'}")
