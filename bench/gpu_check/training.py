"""Trains one model on one GPU in three ways, and records each one's speed, memory and gradients."""

import gc
import statistics
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers

import stagecut as sc
from bench.gpu_check.parts import record
from bench.settings import PEAK_TFLOPS
from bench.workloads import Workload, llama
from tests import emulated_cuda

AUTOCAST, BF16, OURS = "transformers, autocast", "transformers, bf16 weights", "stagecut"
#: Our gradients may be this many times as far from autocast's as those of the plain model in bf16.
_ALLOWED_DISTANCE = 2
_IS_TOY = emulated_cuda.is_active()


def workload_for(shape):
    experts = {"kind": transformers.MixtralConfig, "num_local_experts": 8, "num_experts_per_tok": 2}
    if _IS_TOY:
        config = llama(128, 256, 2, 256, **(experts if shape == "MoE" else {}))
        return Workload(config, rows=2, length=64, microbatches=2, rounds=2)
    config = {
        "Llama": llama(2048, 8192, 16, 128256, tie_word_embeddings=True, max_position_embeddings=4096),
        "MoE": llama(2048, 2816, 8, 32000, **experts),
    }[shape]
    return Workload(config, rows=1, length=4096, microbatches=8, rounds=3)


class Trainer(NamedTuple):
    parameters: list
    #: Runs the forward and backward of every microbatch.
    backward: Callable
    gradients: Callable
    planned_bytes: int | None = None


def build(work, dtype=torch.float32):
    """The same weights for all, and only ones that bf16 holds exactly. Buffers stay fp32."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(work.config, dtype=torch.float32).train()
    model.config.use_cache = False
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(dtype)
    return model


def plain(work, tokens, dtype):
    model = build(work, dtype)

    def backward():
        for rows in tokens.to("cuda", non_blocking=True).chunk(work.microbatches):
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
                loss = model(input_ids=rows, labels=rows).loss
            (loss / work.microbatches).backward()

    named = dict(model.named_parameters())
    return Trainer([*named.values()], backward, lambda: {name: each.grad for name, each in named.items()})


def ours(work, tokens):
    batch = {"input_ids": tokens, "labels": tokens}
    program = sc.compile(build(work), example={key: each[: work.rows] for key, each in batch.items()})
    pipe = sc.Pipeline(program, microbatches=work.microbatches, precision="bf16")
    planned = pipe.plan.to_dict()["stages"][0]["memory"]["peak"]
    return Trainer([*pipe.parameters()], lambda: pipe.train_step(batch), pipe.full_gradients, planned)


def seconds_for(function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def matrix_product_rate():
    size, repeats = (512, 4) if _IS_TOY else (8192, 50)
    left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    times = [seconds_for(lambda: [(left @ right).shape for _ in range(repeats)]) for _ in range(2)]
    return 2 * size**3 * repeats / min(times)


def distance(gradients, reference):
    """The norm of the difference over all parameters, as a share of the reference's norm."""
    pairs = ((gradients[name].cuda().float(), each.cuda()) for name, each in reference.items())
    norms = torch.stack([torch.stack([(ours - theirs).norm(), theirs.norm()]) for ours, theirs in pairs])
    difference, whole = norms.norm(dim=0).tolist()
    return difference / whole


def measure(work, make_trainer, reference):
    """Fills `reference` with the first step's gradients if it is empty."""
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    trainer = make_trainer()
    optimizer = torch.optim.AdamW(trainer.parameters, lr=1e-5, fused=True)

    def update():
        optimizer.step()
        optimizer.zero_grad()

    trainer.backward()
    if not reference:
        reference.update({name: each.cpu() for name, each in trainer.gradients().items()})
    gradient_distance = distance(trainer.gradients(), reference)
    update()
    torch.cuda.reset_peak_memory_stats()
    times = [seconds_for(lambda: (trainer.backward(), update())) for _ in range(1 + work.rounds)]
    return {
        "seconds": statistics.median(times[1:]),
        "peak_bytes": torch.cuda.max_memory_allocated() - before,
        "planned_bytes": trainer.planned_bytes,
        "distance": gradient_distance,
    }


def compare(shape):
    """Whether all three ran, and our gradients are right."""
    work = workload_for(shape)
    record(
        parameters=sum(each.numel() for each in work.model("meta").parameters()),
        batch=[work.microbatches, work.rows, work.length],
        flops=work.flops(),
        peak_rate=PEAK_TFLOPS * 1e12 or matrix_product_rate(),
        is_rate_given=bool(PEAK_TFLOPS),
    )
    size = (work.microbatches * work.rows, work.length)
    tokens = torch.randint(work.config.vocab_size, size, generator=torch.Generator().manual_seed(0))
    trainers = {
        AUTOCAST: lambda: plain(work, tokens, torch.float32),
        BF16: lambda: plain(work, tokens, torch.bfloat16),
        OURS: lambda: ours(work, tokens),
    }
    reference, distances = {}, {}
    for name, make_trainer in trainers.items():
        try:
            figures = measure(work, make_trainer, reference)
        except Exception:  # One that runs out of memory must not cost the others' figures.
            print(f"{name} failed.\n{traceback.format_exc()}")
        else:
            record(trainer=name, **figures)
            distances[name] = figures["distance"]
    if len(distances) < len(trainers):
        return False
    is_right = distances[OURS] <= _ALLOWED_DISTANCE * distances[BF16]
    if not is_right:
        print(f"stagecut's gradients are more than {_ALLOWED_DISTANCE} times as far off as bf16 explains.")
    return is_right
