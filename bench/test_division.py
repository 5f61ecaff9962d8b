"""Tensor and context parallelism: step time against the peers, memory, and the cost of planning."""

import functools
import importlib.util
import json
import sys

import pytest
import torch
import torch.distributed as dist
import transformers

import stagecut as sc
from bench.contenders import DEEPSPEED, OURS, TRANSFORMERS, passes_with, slowed
from bench.divided import by_context, by_tensor, pipeline
from bench.resident import follow_live_memory, peak_during
from bench.settings import DEVICE, RANKS, SLOWDOWN, TOY
from bench.test_compile_time import ROUNDS, compile_into, warmed
from bench.workloads import LONG_ROWS, SHORT_ROWS, llama
from stagecut import passes
from stagecut.testing.benchmark import Contender, run_in_turns

pytestmark = pytest.mark.timeout(1800)
on_several = pytest.mark.skipif(RANKS == 1, reason="needs two devices")


@on_several
@pytest.mark.parametrize(
    ("row", "contenders", "work", "peer"),
    [
        ("tensor against transformers", by_tensor, SHORT_ROWS, TRANSFORMERS),
        ("context against Ulysses", by_context, LONG_ROWS, DEEPSPEED),
    ],
    ids=["tensor", "context"],
)
def test_step_time(benchmark, report, gate, row, contenders, work, peer):
    if peer == DEEPSPEED and not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    timings = run_in_turns(contenders, work, ranks=RANKS, rounds=work.rounds, device=DEVICE)
    timings.record(benchmark, OURS)
    report(f"{timings.median(OURS):.3f} s against {timings.median(peer):.3f} s for {peer}")
    gate({row: timings.speedup(OURS, peer)})


def measure_activations(folder):
    """The gradients stay from the warm-up, so what a step adds is its activations."""
    follow_live_memory()
    degree, batch = dist.get_world_size(), LONG_ROWS.batch()
    pipe = pipeline(LONG_ROWS.model(), LONG_ROWS, passes.ContextParallel(degree))
    result = folder / f"{degree}-{dist.get_rank()}.json"
    step = functools.partial(pipe.train_step, batch)
    return {OURS: Contender(lambda: result.write_text(json.dumps(peak_during(step))))}


@on_several
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's memory counters")
def test_activation_memory(benchmark, report, gate, tmp_path):
    peaks = []
    for degree in (1, 2):
        timings = run_in_turns(measure_activations, tmp_path, ranks=degree, rounds=1, device=DEVICE)
        peaks.append(max(json.loads(each.read_text()) for each in tmp_path.glob(f"{degree}-*")))
    timings.record(benchmark, OURS)
    report(f"a step adds {peaks[0] / 1e6:.0f} MB, and {peaks[1] / 1e6:.0f} MB at context degree 2")
    gate({"activations at context degree 2": peaks[1] / max(1, peaks[0])})


def with_and_without_tensor(stages, blocks, degree):
    divided = functools.partial(compile_into, more=[passes.TensorParallel(degree)])
    return {
        "with": slowed(warmed(divided, stages, blocks), SLOWDOWN),
        "without": warmed(compile_into, stages, blocks),
    }


def test_compiling_llama_405b(benchmark, report, gate):
    sizes = (2, 2, 2) if TOY else (16, 126, 8)
    timings = run_in_turns(with_and_without_tensor, *sizes, rounds=ROUNDS, warmup=0)
    timings.record(benchmark, "with")
    report(f"{timings.median('with'):.2f} s against {timings.median('without'):.2f} s")
    gate({"compiling Llama-405B with tensor degree 8": timings.speedup("without", over="with")})


def plan_llama_70b():
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = llama(16, 32, 2, 64) if TOY else llama(8192, 28672, 80, 128256, **heads)
    degree, length = (2, 16) if TOY else (8, 128 * 1024)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        tokens = torch.zeros(1, length, dtype=torch.long)
    division = passes.TensorParallel(degree, sequence=True), passes.ContextParallel(degree)
    return sc.compile(
        model,
        passes_with(*division, passes.FusedLoss(), passes.Recompute()),
        example={"input_ids": tokens, "labels": tokens},
        target=sc.Target(world_size=degree * degree, zero=3, precision="bf16", device="cuda"),
    ).plan.to_dict()


def test_planning_llama_70b(benchmark, gate):
    plan = benchmark.pedantic(plan_llama_70b, rounds=1)
    gate(
        {
            "Llama-70B at 128k tokens, planned peak": max(each["memory"]["peak"] for each in plan["stages"])
            / 2**30
        }
    )
