"""What the environment asks of a benchmark run."""

import os

import torch

#: Runs everything at toy size on CPUs, with no gates.
TOY = os.environ.get("STAGECUT_BENCH_TOY", "0") not in ("", "0")
#: Makes our steps take this share longer, as in 0.5, to show that the gates trip.
SLOWDOWN = float(os.environ.get("STAGECUT_BENCH_SLOWDOWN") or 0)
#: Times the peers in every set-up that bench/workloads.py knows, not only in the one that is kept.
ALL_SETUPS = os.environ.get("STAGECUT_BENCH_ALL_SETUPS", "0") not in ("", "0")
#: One device's peak for model FLOP utilisation. Without it the measured matrix-product rate is used.
PEAK_TFLOPS = float(os.environ.get("STAGECUT_BENCH_PEAK_TFLOPS") or 0)

DEVICE = "cuda" if torch.cuda.device_count() and not TOY else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
RANKS = torch.cuda.device_count() if DEVICE == "cuda" else 2
#: The floors were set on two CPU ranks. On GPUs the rows are reported only.
GATED = DEVICE == "cpu" and not TOY


def sized(*, toy, cpu, gpu):
    return toy if TOY else gpu if DEVICE == "cuda" else cpu
