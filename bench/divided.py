"""Us and the peers under tensor and context parallelism, with every rank on the same rows."""

import copy
import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import stagecut as sc
from bench.contenders import (
    DEEPSPEED,
    OURS,
    TRANSFORMERS,
    distributed_by_transformers,
    passes_with,
    slowed,
    with_fused_norms,
)
from bench.settings import DEVICE, RANKS, SLOWDOWN
from stagecut import passes
from stagecut.testing.benchmark import Contender

_IGNORED = -100


def pipeline(model, work, *more):
    example = {key: value[: work.rows] for key, value in work.batch().items()}
    program = sc.compile(model, passes_with(*more), example=example)
    return sc.Pipeline(program, microbatches=work.microbatches)


def _ours(model, work, division):
    return slowed(Contender.training(pipeline(copy.deepcopy(model), work, division), work.batch()), SLOWDOWN)


def by_tensor(work):
    model = work.model()
    return {OURS: _ours(model, work, passes.TensorParallel(RANKS)), TRANSFORMERS: _tensor_plan(model, work)}


def by_context(work):
    model = work.model()
    return {OURS: _ours(model, work, passes.ContextParallel(RANKS)), DEEPSPEED: _ulysses(model, work)}


def _tensor_plan(model, work):
    sharded = distributed_by_transformers(model, {"tp_size": RANKS})
    microbatches = work.batch()["input_ids"].split(work.rows)

    def step():
        sharded.zero_grad()
        for tokens in microbatches:
            (sharded(input_ids=tokens, labels=tokens, use_cache=False).loss / len(microbatches)).backward()

    def whole(gradient):
        return gradient.full_tensor() if isinstance(gradient, DTensor) else gradient

    return Contender(step, lambda: {name: whole(each.grad) for name, each in sharded.named_parameters()})


def _ulysses(model, work):
    """Its attention alone, with no engine. The rows are cut and the labels shifted before the step."""
    os.environ.setdefault("DS_ACCELERATOR", DEVICE)
    import deepspeed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as attentions

    # That operator takes minutes to build, and only serves an all-reduce for inference.
    with mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", return_value=None):
        deepspeed.init_distributed(dist.get_backend())
    sdpa = attentions["sdpa"]
    UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", RANKS, work.rows, work.length, False)
    # It has replaced sdpa for the whole process, and so for our model too.
    attentions["ulysses"], attentions["sdpa"] = attentions["sdpa"], sdpa
    model.config._attn_implementation = "ulysses"
    model = with_fused_norms(model)

    tokens = work.batch()["input_ids"]
    positions = torch.arange(work.length, device=DEVICE).expand_as(tokens)
    labels = nn.functional.pad(tokens[:, 1:], (0, 1), value=_IGNORED)
    own = [each.chunk(RANKS, 1)[dist.get_rank()].contiguous() for each in (tokens, positions, labels)]
    microbatches = list(zip(*(each.split(work.rows) for each in own), strict=True))

    def step():
        model.zero_grad()
        for inputs, places, targets in microbatches:
            logits = model(input_ids=inputs, position_ids=places, use_cache=False).logits.float()
            total = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
            (total / tokens[:, 1:].numel()).backward()
        for pending in [dist.all_reduce(each.grad, async_op=True) for each in model.parameters()]:
            pending.wait()

    return Contender(step, lambda: {name: each.grad for name, each in model.named_parameters()})
