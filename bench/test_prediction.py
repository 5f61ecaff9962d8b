"""The plan's step time and peak memory, from measured costs, against what a real run takes."""

import json
import sys

import pytest
import torch
import torch.distributed as dist

import stagecut as sc
from bench.contenders import OURS
from bench.resident import follow_live_memory, in_use, peak_during
from bench.settings import DEVICE, RANKS
from bench.workloads import WORKLOADS
from stagecut.passes import BlockGrouping, FuseKernels, LeafFusion, StageAssignment
from stagecut.testing.benchmark import Contender, run_in_turns

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")


def pipeline(work):
    example = {key: value[: work.rows] for key, value in work.batch().items()}
    passes = [LeafFusion(), BlockGrouping(), FuseKernels(), StageAssignment(balance="measured")]
    target = sc.Target(world_size=RANKS, microbatches=work.microbatches, device=DEVICE)
    return sc.Pipeline(sc.compile(work.model("meta"), passes, example=example, target=target), seed=0)


def timed(work, folder):
    pipe = pipeline(work)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(pipe.plan.to_dict()))
    return {OURS: Contender(Contender.training(pipe, work.batch()).step)}


def weighed(work, folder):
    """All that the job adds to a process which has loaded its libraries, at its peak in the second step."""
    follow_live_memory()
    before = in_use()
    pipe, batch = pipeline(work), work.batch()
    optimizer = torch.optim.AdamW(pipe.parameters())
    predicted = pipe.plan.to_dict()["stages"][pipe.stage]["memory"]["peak"]

    def train():
        pipe.train_step(batch)
        optimizer.step()
        optimizer.zero_grad()

    def step():
        peak = in_use() - before + peak_during(train)
        (folder / f"{dist.get_rank()}.json").write_text(json.dumps([peak, predicted]))

    return {OURS: Contender(step)}


def percent_off(real, predicted):
    return 100 * abs(real / predicted - 1)


def test_step_time(benchmark, report, gate, tmp_path):
    work = WORKLOADS["gpt2"]
    timings = run_in_turns(timed, work, tmp_path, ranks=RANKS, rounds=min(3, work.rounds), device=DEVICE)
    timings.record(benchmark, OURS)
    plan = json.loads((tmp_path / "0.json").read_text())
    real, prediction = timings.median(OURS), plan["prediction"]
    predicted = prediction["step_seconds"] - prediction["seconds"]["optimizer"]  # No update is timed.
    benchmark.extra_info["predicted_seconds"] = predicted
    report(f"a step of {plan['schedule']} took {real:.3g} s, and {predicted:.3g} s were predicted")
    gate({"predicted step time, error": percent_off(real, predicted)})


def test_peak_memory(benchmark, report, gate, tmp_path):
    timings = run_in_turns(weighed, WORKLOADS["gpt2"], tmp_path, ranks=RANKS, rounds=1, device=DEVICE)
    timings.record(benchmark, OURS)
    figures = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(RANKS)]
    benchmark.extra_info["peak_and_predicted_bytes"] = figures
    for rank, (real, predicted) in enumerate(figures):
        report(f"rank {rank} peaked at {real / 1e6:.0f} MB, and {predicted / 1e6:.0f} MB were predicted")
    gate({"predicted peak memory, error": max(percent_off(*each) for each in figures)})
