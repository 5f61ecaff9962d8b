"""What compiling costs: against torch's tracer, for a new shape, and as models grow."""

import dataclasses
import functools
import itertools
import resource
import time

import pytest
import torch
import transformers
from torch.distributed.pipelining import SplitPoint, pipeline

import stagecut as sc
from bench.contenders import OURS, passes_with, slowed
from bench.settings import DEVICE, SLOWDOWN, TOY
from bench.workloads import WORKLOADS, llama
from stagecut import passes
from stagecut.runtime.batches import Microbatch, split_batch
from stagecut.runtime.programs.choice import Choice
from stagecut.testing import example_batch, run_on_ranks
from stagecut.testing.benchmark import Contender, Timings, run_in_turns

TRACER = "pipelining.pipeline()"
ROUNDS = 1 if TOY else 3

pytestmark = pytest.mark.timeout(1800)


def llama_405b(blocks):
    if TOY:
        return llama(16, 32, blocks, 64, use_cache=False)
    return llama(
        16384, 53248, blocks, 128256, num_attention_heads=128, num_key_value_heads=8, use_cache=False
    )


def on_fresh_model(config, function):
    """Times `function(model, tokens)` on a new meta model each round, so that nothing is reused."""
    tokens, fresh = torch.zeros(1, 128, dtype=torch.long, device="meta"), []

    def prepare():
        with torch.device("meta"):
            fresh.append(transformers.AutoModelForCausalLM.from_config(config))

    return Contender(lambda: function(fresh.pop(), tokens), prepare=prepare)


def compile_into(stages, model, tokens, more=()):
    layout = passes_with(*more, stages=stages)
    plan = sc.compile(model, passes=layout, example={"input_ids": tokens, "labels": tokens}).plan
    assert len(plan.to_dict()["stages"]) == stages


def trace_into(stages, model, tokens):
    blocks = len(model.model.layers)
    cuts = {f"model.layers.{blocks * stage // stages}": SplitPoint.BEGINNING for stage in range(1, stages)}
    assert pipeline(model, mb_args=(tokens,), split_spec=cuts).num_stages == stages


def warmed(function, stages, blocks):
    """Pays for first-use imports on a two-block model, which is much shorter than a warm-up round."""
    small = on_fresh_model(llama_405b(2), functools.partial(function, 2))
    small.prepare()
    small.step()
    return on_fresh_model(llama_405b(blocks), functools.partial(function, stages))


def compiler_and_tracer(stages, blocks):
    return {
        OURS: slowed(warmed(compile_into, stages, blocks), SLOWDOWN),
        TRACER: warmed(trace_into, stages, blocks),
    }


def test_llama_405b_into_16_stages(benchmark, report, gate):
    stages, blocks = (2, 2) if TOY else (16, 126)
    # One round: the tracer takes over half a minute, and the margin is many times the noise.
    timings = run_in_turns(compiler_and_tracer, stages, blocks, rounds=1, warmup=0)
    timings.record(benchmark, OURS)
    report(f"{timings.median(OURS):.2f} s against {timings.median(TRACER):.1f} s for {TRACER}")
    gate({"compiling Llama-405B against torch's tracer": timings.speedup(OURS, TRACER)})


def two_depths(blocks):
    return {"shallow": warmed(compile_into, 2, blocks), "deep": warmed(compile_into, 2, 10 * blocks)}


def test_ten_times_the_blocks(benchmark, report, gate):
    timings = run_in_turns(two_depths, 2 if TOY else 32, rounds=ROUNDS, warmup=0)
    timings.record(benchmark, "deep")
    report(f"{timings.median('deep'):.2f} s against {timings.median('shallow'):.2f} s")
    gate({"compiling ten times the blocks": timings.speedup("shallow", over="deep")})


def new_and_known_lengths():
    """Sequences are short, so that the noise of a step stays far below the limit."""
    work = dataclasses.replace(WORKLOADS["gpt2"], microbatches=1, length=12)
    pipe = sc.Pipeline(sc.compile(work.model(), example=work.batch()))

    def step_at(length):
        pipe.train_step(dataclasses.replace(work, length=length).batch())

    # Longer and shorter by turns, so that all three do the same arithmetic in the median.
    lengths = (work.length + sign * distance for distance in itertools.count(1) for sign in (1, -1))
    seen = [work.length]
    return {
        "new": Contender(lambda: step_at(seen[-1]), prepare=lambda: seen.append(next(lengths))),
        "known": Contender(lambda: step_at(seen[-1])),
        "first": Contender(lambda: step_at(work.length)),
    }


def test_a_new_sequence_length(benchmark, report, gate):
    timings = run_in_turns(new_and_known_lengths, rounds=1 if TOY else 7, device=DEVICE)
    timings.record(benchmark, "new")
    once = timings.median("new") - timings.median("known")
    again = timings.median("known") - timings.median("first")
    report(f"{once:.3f} s more than a known length, which takes {again:.3f} s more than the first")
    gate({"a new sequence length": once + max(again, 0)})


def checking_a_step():
    model = transformers.AutoModelForCausalLM.from_config(llama(16, 32, 2 if TOY else 32, 64))
    batch = example_batch(model, rows=8, length=8)
    pipe = sc.Pipeline(sc.compile(model), microbatches=8, precision="bf16")
    pipe.train_step(batch)
    microbatches = [Microbatch(each, 1.0) for each in split_batch(batch, 8)]

    def check():
        assert Choice(pipe._engine.planner._variants, with_loss=True).known(microbatches)

    return {"check": Contender(check)}


def test_the_check_of_a_step(benchmark, gate):
    timings = run_in_turns(checking_a_step, rounds=1 if TOY else 50, device=DEVICE)
    timings.record(benchmark, "check")
    gate({"the check of a step": timings.median("check") * 1e3})


def plan_deepseek_v3():
    stages, degree, ranks = (2, 2, 4) if TOY else (16, 64, 2048)
    toy = {"num_hidden_layers": 4, "n_routed_experts": 16}
    with torch.device("meta"):
        model = transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**(toy if TOY else {})))
    start = time.perf_counter()
    program = sc.compile(
        model,
        passes=passes_with(passes.ExpertPartition(degree), stages=stages),
        target=sc.Target(world_size=ranks, zero=3),
    )
    assert len(program.plan.to_dict()["stages"]) == stages
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def test_planning_deepseek_v3_for_2048_ranks(benchmark, gate):
    seconds, peaks = zip(*(run_on_ranks(1, plan_deepseek_v3)[0] for _ in range(ROUNDS)), strict=True)
    timings = Timings({OURS: list(seconds)})
    timings.record(benchmark, OURS)
    gate(
        {"planning DeepSeek-V3, time": timings.median(OURS), "planning DeepSeek-V3, memory": max(peaks) / 1e9}
    )
