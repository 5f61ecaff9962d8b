"""The host's work in a step, which must stay ahead of a GPU.

The model is so narrow that its time is all Python and dispatch. On CPU ranks autograd runs in the
training thread and Gloo's collectives do not, so that thread's CPU time is what a GPU job's host would spend.
"""

import copy
import dataclasses
import operator
import statistics
import time

import torch
import transformers

import stagecut as sc
from bench.contenders import slowed
from bench.settings import SLOWDOWN, TOY
from bench.workloads import llama
from stagecut.passes import BlockGrouping, FuseKernels, LeafFusion, StageAssignment
from stagecut.testing import Contender, example_batch, run_in_turns

PLAIN, LEVELS = "plain", {f"ZeRO-{zero}": zero for zero in range(4)}
BLOCKS, ROUNDS = (2, 1) if TOY else (32, 30)
REPLICAS, MICROBATCHES = 2, 4


def updated_between_steps(contender, parameters):
    """An update makes ZeRO gather the weights again. At a rate of zero all keep equal gradients."""
    return dataclasses.replace(contender, prepare=torch.optim.SGD(parameters, lr=0.0).step)


def plain(model, batch):
    microbatches = [{key: value[[row]] for key, value in batch.items()} for row in range(MICROBATCHES)]
    named = dict(model.named_parameters())

    def step():
        for parameter in named.values():
            parameter.grad = None
        for microbatch in microbatches:
            (model(**microbatch, use_cache=False).loss / MICROBATCHES).backward()

    return Contender(step, lambda: {name: each.grad for name, each in named.items()})


def line_up():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(llama(16, 32, BLOCKS, 64), dtype=torch.bfloat16)
    batch = example_batch(model.train(), rows=MICROBATCHES, length=8)
    contenders = {PLAIN: updated_between_steps(plain(model, batch), model.parameters())}
    for name, zero in LEVELS.items():
        passes = [LeafFusion(), BlockGrouping(), FuseKernels(), StageAssignment(stages=1)]
        program = sc.compile(copy.deepcopy(model).float(), passes)
        pipe = sc.Pipeline(program, microbatches=MICROBATCHES, zero=zero, precision="bf16", device="cpu")
        ours = slowed(Contender.training(pipe, batch), SLOWDOWN)
        contenders[name] = updated_between_steps(ours, pipe.parameters())
    return contenders


def test_host_time(benchmark, report, gate):
    timings = run_in_turns(line_up, ranks=REPLICAS, rounds=ROUNDS, warmup=2, clock=time.thread_time)
    timings.record(benchmark, "ZeRO-3")
    report(", ".join(f"{name} {timings.median(name) * 1e3:.0f} ms" for name in timings.seconds))
    # A core's speed drifts by more than the levels differ, and least within one round.
    ratios = {name: map(operator.truediv, timings.seconds[name], timings.seconds[PLAIN]) for name in LEVELS}
    gate({f"host time at {name}": statistics.median(each) for name, each in ratios.items()})
