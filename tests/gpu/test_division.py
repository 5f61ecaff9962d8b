"""Tensor, sequence and context parallelism on CUDA with NCCL: in bf16, with ZeRO and with flash attention."""

import pytest
import torch
import torch.distributed as dist

from stagecut.passes import (
    BlockGrouping,
    ContextParallel,
    FuseKernels,
    LeafFusion,
    StageAssignment,
    TensorParallel,
)
from tests.gpu.comparison import Comparison, pipeline
from tests.gpu.test_counts import steady_step
from tests.gpu.test_lowering import later_step, microbatch
from tests.gpu.test_training import WIDE, llama
from tests.support.flash import flash_model
from tests.support.models import IGNORED, batch_for, tiny
from tests.support.on_gpu import GpuTrial

MODES = {
    "tensor": TensorParallel(2),
    "sequence": TensorParallel(2, sequence=True),
    "context": ContextParallel(2),
}
SHALLOW = {"num_hidden_layers": 2, "use_cache": False}


def passes(mode, stages=1):
    return [LeafFusion(), BlockGrouping(), FuseKernels(), MODES[mode], StageAssignment(stages)]


def in_bf16(mode, stages, zero, schedule):
    assert dist.get_backend() == "nccl"
    Comparison(llama(), passes(mode, stages), precision="bf16", zero=zero, schedule=schedule).train(2)


@pytest.mark.parametrize(
    ("mode", "ranks", "stages", "zero", "schedule"),
    [
        ("tensor", 4, 1, 3, "1f1b"),
        ("sequence", 4, 1, 2, "1f1b"),
        ("sequence", 4, 2, 0, "zb1p"),
        ("context", 2, 1, 3, "1f1b"),
        ("context", 4, 2, 1, "zb1p"),
    ],
)
def test_bf16_with_zero_or_stages(gpus, mode, ranks, stages, zero, schedule):
    gpus.run(ranks, in_bf16, mode, stages, zero, schedule)


def with_head_norms(mode):
    """The ranks share the norms of the heads and the only key head, and the vocabulary is odd."""
    model = tiny("qwen3", **SHALLOW, num_attention_heads=4, vocab_size=67)
    Comparison(model, passes(mode), muon=True).train(2)


@pytest.mark.parametrize("mode", MODES)
def test_shared_weights_are_summed_and_counted_once(gpus, mode):
    gpus.run(2, with_head_norms, mode)


def with_any_length(mode):
    trial = GpuTrial(tiny("llama", **SHALLOW), batch_for("llama", rows=1), passes(mode))
    for length in (8, 7, 1):
        batch = batch_for("llama", rows=1, length=length)
        trial.step(batch | {"shift_labels": batch["labels"]})


@pytest.mark.parametrize("mode", MODES)
def test_lengths_that_do_not_divide(gpus, mode):
    gpus.run(2, with_any_length, mode)


def with_state_across_the_cut():
    """In the first row only the second rank's first label counts. Windows reach into the first rank."""
    model = tiny("gemma3_text", **SHALLOW, sliding_window=3)
    batch = batch_for("gemma3_text", rows=1)
    batch["labels"] = batch["labels"].masked_fill(torch.arange(8) != 4, IGNORED)
    GpuTrial(model, batch, passes("context")).step(batch, batch_for("gemma3_text", rows=1, seed=1))


def test_labels_and_windows_see_the_whole_row(gpus):
    gpus.run(2, with_state_across_the_cut)


def counts_in_bf16(mode, attention, zero):
    with flash_model("llama", **WIDE, num_hidden_layers=2) as model:
        model.config._attn_implementation = attention
        pipe = pipeline(model, passes(mode), precision="bf16", zero=zero)
        return steady_step(pipe, *(batch_for("llama", seed=seed, padded=True) for seed in (0, 1)))


@pytest.mark.parametrize(
    ("mode", "attention", "ranks", "zero"),
    [
        *((mode, "sdpa", 2, 0) for mode in MODES),
        ("sequence", "flash_attention_2", 4, 3),
        ("context", "flash_attention_2", 2, 3),
    ],
)
def test_a_bf16_step_neither_syncs_nor_lowers(gpus, mode, attention, ranks, zero):
    for counts in gpus.run(ranks, counts_in_bf16, mode, attention, zero):
        assert (counts.syncs, counts.lowerings) == (0, 0), str(counts)


def with_flash(mode):
    with flash_model("llama", num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2) as model:
        trial = GpuTrial(model, microbatch("left", 0), passes(mode))
        assert not [note for note in trial.pipe.plan.to_dict()["notes"] if "whole" in note]
        for kind in ("left", "packed", "bounds"):
            assert later_step(trial, kind).sync_sources == (), kind


@pytest.mark.parametrize("mode", MODES)
def test_flash_attention_matches_on_padded_and_packed_rows_and_never_waits(gpus, mode):
    gpus.run(2, with_flash, mode)
