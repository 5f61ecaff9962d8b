"""Peak memory of training, as the operating system or the GPU's allocator counts it."""

import dataclasses
import json
import sys

import pytest
import torch.distributed as dist

from bench.contenders import OURS, ours
from bench.resident import follow_live_memory, peak_during
from bench.settings import DEVICE, RANKS, TOY
from bench.workloads import WORKLOADS, llama
from stagecut.testing.benchmark import Contender, run_in_turns

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")


def measure(work, folder):
    follow_live_memory()
    contender = ours(work.model(), work, schedule="1f1b")
    result = folder / f"{work.microbatches}-{dist.get_rank()}.json"
    return {OURS: Contender(lambda: result.write_text(json.dumps(peak_during(contender.step))))}


def test_ten_times_the_microbatches_under_1f1b(benchmark, report, gate, tmp_path):
    config = llama(128, 512, 4, 1024) if DEVICE == "cpu" and not TOY else WORKLOADS["llama"].config
    peaks = []
    for microbatches in (2 * RANKS, 20 * RANKS):
        work = dataclasses.replace(WORKLOADS["llama"], config=config, microbatches=microbatches)
        timings = run_in_turns(measure, work, tmp_path, ranks=RANKS, rounds=1, device=DEVICE)
        peaks.append(max(json.loads(each.read_text()) for each in tmp_path.glob(f"{microbatches}-*")))
    timings.record(benchmark, OURS)
    benchmark.extra_info["peak_bytes"] = peaks
    report(
        f"a step adds {peaks[0] / 1e6:.0f} MB, and {peaks[1] / 1e6:.0f} MB with ten times the microbatches"
    )
    gate({"a step's memory at ten times the microbatches": peaks[1] / max(1, peaks[0])})
