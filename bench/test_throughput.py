"""Step time against the peers, with no tuning on our side."""

import functools

import pytest

from bench.contenders import DEEPSPEED, MATMUL, MATMUL_FLOPS, OURS, TRANSFORMERS, line_up
from bench.settings import DEVICE, PEAK_TFLOPS, RANKS
from bench.workloads import WORKLOADS
from stagecut.testing.benchmark import run_in_turns

EVEN_1F1B, BEST_BY_HAND = "even 1F1B", "the best by hand"
ROWS = [
    ("gpt2", EVEN_1F1B),
    ("gpt2", BEST_BY_HAND),
    ("gpt2", DEEPSPEED),
    ("llama", BEST_BY_HAND),
    ("t5", BEST_BY_HAND),
    ("tiny", EVEN_1F1B),
    ("mixtral", TRANSFORMERS),
]

pytestmark = pytest.mark.timeout(1800)


@functools.cache
def timings_of(name):
    work = WORKLOADS[name]
    warmup = 3 if DEVICE == "cuda" else 1
    return run_in_turns(line_up, work, ranks=RANKS, rounds=work.rounds, warmup=warmup, device=DEVICE)


def utilisation(name, peak=0.0):
    """Model FLOPs per second as a share of `peak` per rank, or else of the measured matrix-product rate."""
    timings = timings_of(name)
    rate = peak or MATMUL_FLOPS / timings.median(MATMUL)
    return WORKLOADS[name].flops() / timings.median(OURS) / (RANKS * rate)


@pytest.mark.parametrize(("name", "peer"), ROWS, ids=[f"{name}-{peer.split()[-1]}" for name, peer in ROWS])
def test_step_time(benchmark, report, gate, name, peer):
    work, row = WORKLOADS[name], f"{name} against {peer}"
    if peer == TRANSFORMERS and RANKS == 1:
        pytest.skip("expert parallelism needs two devices")
    timings = timings_of(name)
    splits = [str(each) for each in work.splits]
    if peer in (EVEN_1F1B, BEST_BY_HAND):
        peer = splits[0] if peer == EVEN_1F1B else min(splits, key=timings.median)
    elif peer == TRANSFORMERS:
        peer = min((f"{TRANSFORMERS} {each}" for each in work.experts), key=timings.median)
    elif peer == DEEPSPEED and peer not in timings.seconds:
        pytest.skip("DeepSpeed is not installed")

    speedup, speed = timings.speedup(OURS, peer), work.tokens / timings.median(OURS)
    timings.record(benchmark, OURS)
    benchmark.extra_info.update(peer=peer, speedup=speedup, tokens_per_second=speed)
    text = (
        f"{timings.median(OURS):.3f} s against {timings.median(peer):.3f} s for {peer}, {speed:,.0f} tokens/s"
    )
    if PEAK_TFLOPS or MATMUL in timings.seconds:
        share = benchmark.extra_info["mfu"] = utilisation(name, PEAK_TFLOPS * 1e12)
        text += f", MFU {share:.0%} of the {'given peak' if PEAK_TFLOPS else 'measured rate'}"
    report(text)
    gate({row: speedup})


def test_share_of_the_matrix_product_rate(benchmark, report, gate):
    share = utilisation("gpt2")
    timings_of("gpt2").record(benchmark, OURS)
    benchmark.extra_info["mfu"] = share
    report(f"{share:.1%} of {MATMUL_FLOPS / timings_of('gpt2').median(MATMUL) / 1e9:,.0f} GFLOP/s per rank")
    gate({"gpt2, share of the matrix-product rate": 100 * share})
