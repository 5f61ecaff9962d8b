"""The counts of a bf16 step that keep a GPU busy, and proof that each of them can fail."""

import dataclasses
import inspect
import re
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stagecut as sc
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.runtime.job.mesh import Mesh
from stagecut.testing import count_step
from tests.support.experts import exchange_tokens
from tests.support.layouts import passes_for
from tests.support.models import WIDTH, batch_for, tiny

LENGTH, BLOCKS = 8, 4


def pipeline(model, stages=1, degree=None, example=None, **options):
    program = sc.compile(model, passes_for(stages, degree), example=example, target=sc.Target())
    return sc.Pipeline(program, precision="bf16", **options)


def steady_step(pipe, first, second):
    """The counts of the step after an update."""
    pipe.train_step(first)
    torch.optim.SGD(pipe.parameters(), lr=0.01).step()
    pipe.zero_grad()
    return count_step(pipe, second)


class SyncsInItsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient.sum().item()
        return gradient


class Wasteful(nn.Linear):
    def forward(self, rows):
        rows = super().forward(rows)
        if type(rows) is torch.Tensor and rows.is_cuda:
            rows.sum().item()
            torch.tensor([1.0], device=rows.device)
            torch.cuda.synchronize()
            dist.all_reduce(rows.new_zeros(1 << 20))
        return SyncsInItsBackward.apply(rows)


def plain_and_wasteful():
    counts = []
    for kind in (nn.Linear, Wasteful):
        model, batch = tiny("llama"), batch_for("llama")
        model.model.layers[1].mlp.up_proj.__class__ = kind
        pipe = pipeline(model, microbatches=2, zero=2)
        counts.append(steady_step(pipe, batch, batch))
    return *counts, count_step(pipe, batch_for("llama", length=LENGTH - 1))


def line_with(text, owner):
    lines, first = inspect.getsourcelines(owner)
    return f"{__file__}:{first + next(index for index, line in enumerate(lines) if text in line)}"


def test_each_count_sees_a_planted_fault(gpus):
    plain, wasteful, new_shape = gpus.run(2, plain_and_wasteful)[0]
    planted = [line_with(text, Wasteful) for text in (".item()", "torch.tensor", "synchronize")]
    planted.append(line_with(".item()", SyncsInItsBackward))
    assert wasteful.sync_sources == (*plain.sync_sources, *planted, *planted)
    assert f"  2 at {planted[0]}" in str(wasteful)
    assert wasteful.collectives["all_reduce"] == plain.collectives["all_reduce"] + 2
    assert wasteful.bytes_sent == plain.bytes_sent + 2 * (2 << 20)
    assert wasteful.overlapped < 0.1 < plain.overlapped
    assert (wasteful.lowerings, new_shape.lowerings) == (0, 1)


def dense_batch(kind, rows, seed):
    batch = batch_for("llama", rows, LENGTH, seed, padded=kind in ("padded", "left-padded"))
    if kind == "left-padded":
        batch = {key: value.flip(1) for key, value in batch.items()}
    if kind == "unpadded":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if kind == "packed":
        second_starts = 2 + (torch.arange(rows)[:, None] + seed) % 4
        positions = torch.arange(LENGTH)
        batch["position_ids"] = positions - second_starts * (positions >= second_starts)
    return batch


def dense_step(kind, zero):
    pipe = pipeline(tiny("llama"), stages=2 if zero is None else 1, zero=zero)

    def microbatches(count, seed):
        return sc.Microbatches([dense_batch(kind, 2, seed + index) for index in range(count)])

    return steady_step(pipe, microbatches(2, 0), microbatches(4, 1))


@pytest.mark.parametrize(
    ("kind", "zero"),
    [
        ("unpadded", None),
        ("padded", None),
        ("left-padded", None),
        ("packed", None),
        ("padded", 2),
        ("packed", 3),
    ],
)
def test_a_dense_step_neither_syncs_nor_lowers(gpus, kind, zero):
    for counts in gpus.run(2, dense_step, kind, zero):
        assert (counts.syncs, counts.lowerings) == (0, 0), str(counts)


def pipeline_step():
    batch = batch_for("llama", rows=4)
    return steady_step(pipeline(tiny("llama"), stages=2, microbatches=4, schedule="gpipe"), batch, batch)


def test_only_activations_and_their_gradients_cross_a_cut(gpus):
    first, last = gpus.run(2, pipeline_step)
    assert first.collectives == last.collectives == {"send": 4, "receive": 4, "broadcast": 1}
    activations, loss = 4 * LENGTH * WIDTH * 2, 4
    assert (first.bytes_sent, last.bytes_sent) == (activations, activations + loss)
    # The last gradient has no work behind it.
    assert (first.overlapped, last.overlapped) == (1, 0.75 * activations / last.bytes_sent)


def sharded_step(zero, microbatches, stages=1, schedule="1f1b", vocabulary=64):
    """The model's size and the counts. Its MLPs are large enough for their gradients to be added in place."""
    model = tiny("llama", intermediate_size=1 << 14, vocab_size=vocabulary)
    batch = batch_for("llama", rows=microbatches)
    size = sum(each.numel() for each in model.parameters())
    pipe = pipeline(model, stages, zero=zero, microbatches=microbatches, schedule=schedule)
    return size, steady_step(pipe, batch, batch)


def only(kind, counts):
    return dataclasses.replace(
        counts, transfers=tuple(each for each in counts.transfers if each.kind == kind)
    )


@pytest.mark.parametrize("zero", range(4))
def test_what_a_zero_level_sends_and_how_much_of_it_overlaps(gpus, zero):
    microbatches = 3
    for size, counts in gpus.run(2, sharded_step, zero, microbatches):
        assert (counts.syncs, counts.lowerings) == (0, 0), str(counts)
        gathers, sums = only("all_gather", counts), only("reduce_scatter" if zero else "all_reduce", counts)
        # The embedding, the blocks, the last norm and the head.
        units, loss = BLOCKS + 3, 4
        # The other replica needs half of the bf16 weights, and half of the fp32 gradients.
        weights, gradients = size, 2 * size
        if zero == 0:
            assert counts.bytes_sent == sums.bytes_sent == 2 * gradients + loss
            # Each large matrix travels alone, and all the rest together.
            assert counts.collectives == {"all_reduce": 3 * BLOCKS + 2}
        else:
            reductions = microbatches if zero >= 2 else 1
            assert (len(sums.transfers), sums.bytes_sent) == (reductions * units, reductions * gradients)
            assert counts.bytes_sent == gathers.bytes_sent + sums.bytes_sent + loss
            if zero == 3:
                assert len(gathers.transfers) <= 2 * microbatches * units
                assert microbatches * weights < gathers.bytes_sent < 2 * microbatches * weights
            else:
                assert (len(gathers.transfers), gathers.bytes_sent) == (units, weights)
        # No product comes before the first block's gather, or after its sum.
        for transfers in [gathers, sums] if zero else [sums]:
            assert transfers.overlapped > 0.99 * (BLOCKS - 1) / BLOCKS, str(counts)


def test_the_last_norm_leaves_no_transfer_of_the_head_or_the_last_block_exposed(gpus):
    for _, counts in gpus.run(2, sharded_step, 3, 1, 1, "1f1b", 1 << 16):
        sent = [each for each in counts.transfers if each.bytes_sent >= 1 << 19]
        exposed = [each.kind for each in sent if not each.overlapped]
        # The embedding and the first block, at each end of the step.
        assert exposed == ["all_gather"] * 2 + ["reduce_scatter"] * 2


def test_sums_overlap_the_weight_gradients_of_a_zero_bubble_schedule(gpus):
    for _, counts in gpus.run(4, sharded_step, 3, 2, 2, "zb1p"):
        assert (counts.syncs, counts.lowerings) == (0, 0), str(counts)
        assert counts.collectives["send"] == counts.collectives["receive"] == 2
        # Of two blocks' sums for two microbatches, only the very last has no work behind it.
        assert only("reduce_scatter", counts).overlapped > 0.99 * 3 / 4, str(counts)


def moe_step(name, zero):
    model = tiny(name, experts_implementation="grouped_mm")
    pipe = pipeline(model, degree=2, microbatches=2, example=batch_for(name, rows=2), zero=zero)
    first, second = (batch_for(name, seed=seed + dist.get_rank(), padded=True) for seed in (0, 2))
    return steady_step(pipe, first, second)


@pytest.mark.parametrize(("name", "layers", "zero"), [("mixtral", 4, 0), ("deepseek_v3", 3, 3)])
def test_an_moe_layer_syncs_once(gpus, name, layers, zero):
    calls = 2 * layers
    for counts in gpus.run(2, moe_step, name, zero):
        assert (counts.syncs, counts.lowerings) == (calls, 0), str(counts)
        # The sizes; tokens, choices and weights; results; and the gradients of results, tokens and weights.
        assert counts.collectives["all_to_all"] == 8 * calls


class Gains(nn.Module):
    """One rank's half of eight experts that only scale their tokens, with no atomics of their own."""

    def __init__(self):
        super().__init__()
        self.num_experts, self.gains = 8, nn.Parameter(torch.ones(4))

    def forward(self, tokens, indices, weights):
        chosen = indices[..., None] == torch.arange(self.num_experts, device=indices.device)
        return tokens * (chosen * self.gains * weights[..., None]).sum((1, 2))[:, None]


def exchange_of_a_layer():
    device = torch.device("cuda", torch.cuda.current_device())
    model = nn.ModuleDict({"experts": Gains()}).to(device, torch.bfloat16)
    layer = ExpertLayer("experts", "fused", 8, caller="experts", parameters=("experts.gains",), degree=2)
    exchange_tokens(model, [layer], Mesh(1, 2, device, timedelta(seconds=60)))
    tokens = torch.ones(3, WIDTH, device=device, dtype=torch.bfloat16, requires_grad=True)
    indices = torch.tensor([[0, 1, 2, 7], [4, 5, 6, 3], [3, 2, 1, 4]], device=device)
    # Added one by one in bf16, each 1 after the 256 would be lost.
    weights = tokens.new_tensor([[256, 1, 1, 2]] * 3).requires_grad_()
    with torch.autograd.profiler.profile() as profile:
        result = model.experts(tokens, indices, weights)
        result.sum().backward()
    values = torch.cat([result, tokens.grad]).unique().tolist()
    return values, {event.name for event in profile.function_events}


def test_the_experts_results_and_gradients_are_summed_in_fp32_without_atomics(gpus):
    for values, operations in gpus.run(2, exchange_of_a_layer):
        assert values == [260]
        assert {"_SumBackward", "_MakeBackward"} <= operations
        assert not [
            each for each in operations if re.search("index_add|scatter_(add|reduce)|index_put", each)
        ]


def test_watching_frozen_weights_takes_no_sync():
    model, batch = tiny("llama"), batch_for("llama")
    embedding = model.get_input_embeddings().requires_grad_(False).weight
    pipe = pipeline(model)
    pipe.train_step(batch)
    embedding.data.mul_(0.9)
    assert count_step(pipe, batch).syncs == 0
    torch.cuda.synchronize()
    with pytest.warns(UserWarning, match="embed_tokens.weight changes between steps"):
        assert count_step(pipe, batch).syncs == 0
