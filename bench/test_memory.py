"""Peak memory of training, as the operating system or the GPU's allocator counts it."""

import ctypes
import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from bench.contenders import OURS, ours
from bench.settings import DEVICE, RANKS, TOY
from bench.workloads import WORKLOADS, llama
from stagecut.testing.benchmark import Contender, run_in_turns

FLAT = 1.05
_M_MMAP_THRESHOLD = -3
_RESET_OWN_PEAK = "5"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_during(step):
    """The most memory that a step adds to what the process held before it."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text(_RESET_OWN_PEAK)
    before = _status_bytes("VmRSS")
    step()
    return _status_bytes("VmHWM") - before


def measure(work, folder):
    # Makes glibc hand every tensor back when it is freed, so that resident memory follows live memory.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 16 << 10)
    contender = ours(work.model(), work, schedule="1f1b")
    result = folder / f"{work.microbatches}-{dist.get_rank()}.json"
    return {OURS: Contender(lambda: result.write_text(json.dumps(peak_during(contender.step))))}


def test_ten_times_the_microbatches_under_1f1b(benchmark, report, tmp_path):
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
    assert TOY or peaks[1] <= FLAT * peaks[0]
