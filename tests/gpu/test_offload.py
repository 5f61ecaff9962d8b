"""Activations and the optimizer on the host: the same numbers, and the memory that the plan says."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.compiler.execution import offloading
from stagecut.passes import ContextParallel, Offload, Recompute, TensorParallel
from stagecut.runtime.sharding import host_copies
from tests.emulated_cuda.record import recording
from tests.gpu.comparison import Comparison, pipeline
from tests.gpu.late_streams import late_streams
from tests.gpu.test_training import llama, mixtral
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny
from tests.support.on_gpu import GpuTrial
from tests.support.oracle import assert_same
from tests.support.plain import WIDTH, Block, Fp32Loss, Stack, rows

MORE = {
    "alone": [],
    "recomputed": [Recompute()],
    "selective": [Recompute(selective=True)],
    "sequence": [TensorParallel(2, sequence=True)],
    "context": [ContextParallel(2), Recompute()],
}


def passes_with(*more, stages=1, degree=None):
    *first, assignment = passes_for(stages, degree)
    return [*first, *more, assignment]


def three_steps(model, passes, **options):
    """The weights after three updates, each from the clipped gradient of three batches."""
    pipe = pipeline(model, passes, **options)
    # With a small eps, Adam would blow up the rounding of a gradient that is nearly zero.
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=0.01, eps=1e-3)
    for step in range(3):
        for part in range(3):
            pipe.train_step(batch_for("llama", seed=100 * step + 10 * part + pipe.data_rank))
        assert pipe.clip_grad_norm_(0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad(set_to_none=step == 0)
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    assert {each.is_cpu for each in moments} == {options.get("offload_optimizer", False)}
    return pipe.full_state_dict()


def same_weights(stages, zero):
    model = tiny("llama", num_hidden_layers=2, intermediate_size=128, tie_word_embeddings=True)
    expected = three_steps(model, passes_with(stages=stages), zero=zero)
    with (
        mock.patch.object(offloading, "PAGE_BYTES", 3000),
        mock.patch.object(host_copies, "PAGE_BYTES", 3000),
    ):
        actual = three_steps(model, passes_with(Offload(), stages=stages), zero=zero, offload_optimizer=True)
    assert_same(actual, expected)


@pytest.mark.parametrize(("stages", "zero"), [(2, 0), (1, 1), (1, 2), (1, 3)])
def test_three_batches_before_each_of_three_updates_give_the_weights_without_offload(gpus, stages, zero):
    gpus.run(2, same_weights, stages, zero)


def in_bf16(more, stages, zero, schedule, muon):
    passes = passes_with(Offload(), *MORE[more], stages=stages)
    options = {"precision": "bf16", "zero": zero, "schedule": schedule, "offload_optimizer": True}
    Comparison(llama(), passes, muon, **options).train(2)


@pytest.mark.parametrize(
    ("more", "ranks", "stages", "zero", "schedule", "muon"),
    [
        ("alone", 4, 2, 3, "zb1p", False),
        ("sequence", 4, 1, 1, "1f1b", True),
        ("context", 2, 1, 2, "zb1p", False),
    ],
)
def test_both_in_bf16_with_other_passes(gpus, more, ranks, stages, zero, schedule, muon):
    gpus.run(ranks, in_bf16, more, stages, zero, schedule, muon)


def with_experts_and_checkpoints(folder):
    options = {"precision": "bf16", "offload_optimizer": True}
    comparison = Comparison(mixtral(), passes_with(Offload(), degree=2), True, zero=3, **options).train(1)
    for passes, later in ((passes_for(2), {"precision": "bf16"}), (passes_for(1), options | {"zero": 1})):
        comparison.pipe.save(folder, comparison.optimizer)
        comparison.lay_out(passes, **later)
        comparison.pipe.load(folder, comparison.optimizer)
        comparison.train(1)


def test_experts_and_muon_resume_without_offload_and_with_it_again(gpus, tmp_path):
    gpus.run(2, with_experts_and_checkpoints, tmp_path)


def unfrozen_later(zero, precision):
    results = []
    for offload in (False, True):
        model = Fp32Loss()
        model.blocks[0].requires_grad_(False)
        program = sc.compile(model, passes_for(1), example=rows(), target=sc.Target())
        pipe = sc.Pipeline(program, zero=zero, precision=precision, offload_optimizer=offload)
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0.1, foreach=False)
        for step in range(3):
            pipe.train_step(rows(seed=10 * step + pipe.data_rank))
            assert all(each.is_cpu == (offload and each.requires_grad) for each in pipe.parameters())
            optimizer.step()
            optimizer.zero_grad()
            model.requires_grad_(True)
        results.append(pipe.full_state_dict())
    assert_same(*results)
    if zero:
        pipe.train_step(rows())
        # It must not clip by this rank's part of the norm.
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            torch.nn.utils.clip_grad_norm_(pipe.parameters(), 1.0)


@pytest.mark.parametrize(("zero", "precision"), [(0, None), (1, "bf16"), (3, None)])
def test_a_frozen_weight_stays_on_the_device_until_it_trains(gpus, zero, precision):
    gpus.run(2, unfrozen_later, zero, precision)


class Normed(Block):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.statistics(super().forward(x).flatten(0, -2)).view_as(x)


class Overwriting(Block):
    def forward(self, x):
        return super().forward(x).sigmoid().mul_(2)


def many_rows(seed=0):
    return tuple(each.repeat_interleave(64, 0) for each in rows(seed=seed))


def test_blocks_with_running_statistics():
    GpuTrial(Stack(block=Normed), many_rows(), passes_with(Offload(), stages=2)).step(
        many_rows(), many_rows(1)
    )


def test_a_saved_tensor_that_is_overwritten_is_refused_as_autograd_does():
    pipe = sc.Pipeline(sc.compile(Stack(block=Overwriting), passes_with(Offload()), example=rows()))
    for batch in (rows(), many_rows()):
        with pytest.raises(sc.StagecutError, match="modified by an inplace operation"):
            pipe.train_step(batch)


def test_generation_uses_the_weights_that_the_host_has_updated():
    reference = tiny("llama", num_hidden_layers=2).cuda().eval()
    pipe = pipeline(reference, passes_with(), offload_optimizer=True)
    with torch.no_grad():
        for weight in (*pipe.parameters(), *reference.parameters()):
            weight.mul_(3)
    options = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    prompt = batch_for("llama", rows=1)["input_ids"].cuda()
    torch.testing.assert_close(*(each.generate(prompt, **options).logits for each in (pipe, reference)))


def test_the_models_own_forward_is_refused():
    model = Stack()
    sc.Pipeline(sc.compile(model, passes_for(1), example=rows()), offload_optimizer=True)
    with pytest.raises(sc.StagecutError, match=r"Call pipe\(batch\)"):
        model(*rows())


@pytest.mark.emulated
@pytest.mark.parametrize("more", ["alone", "recomputed", "selective"])
def test_gradients_are_right_however_late_the_copies_happen(more):
    batches = [batch_for("llama", rows=2, length=32, seed=seed) for seed in range(3)]
    passes = passes_with(Offload(), *MORE[more], stages=2)
    with late_streams() as log:
        GpuTrial(tiny("llama", use_cache=False), batches[0], passes).step(*batches)
    assert log.count("start in") == log.count("wait in") >= 9
    assert log.count("start out") == log.count("wait out") == 12


@pytest.mark.emulated
def test_copies_run_beside_the_next_block_and_the_host_waits_for_none():
    batch = batch_for("llama", rows=2, length=32)
    with late_streams() as log:
        sc.Pipeline(sc.compile(tiny("llama"), passes_with(Offload()), example=batch)).train_step(batch)
    # The last block's never leave the device, and each other block's start back a block ahead.
    forward = ["start out", *["wait out", "start out"] * 3]
    assert log == [*forward, "start in", "wait out", "start in", "wait in", "start in", "wait in", "wait in"]
    pipe = sc.Pipeline(sc.compile(tiny("llama"), passes_with(Offload()), example=batch))
    pipe.train_step(batch)
    with recording() as record:
        pipe.train_step(batch)
    assert record.syncs == []


@contextlib.contextmanager
def fused_attention():
    """The emulated device has only the math kernel. The CPU's flash kernel keeps what CUDA's does."""

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **_):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]

    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", attend, "AutogradCUDA")
    try:
        yield
    finally:
        library._destroy()


KERNELS = {"flash": fused_attention, "math": contextlib.nullcontext}


def peaks(more, offload_optimizer, zero, stages):
    """The device's and the plan's, for this rank."""
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 256, "vocab_size": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    model = tiny("llama", **sizes, **heads, num_hidden_layers=6, use_cache=False)
    batch = batch_for("llama", rows=8, length=48)
    gc.collect()
    before = torch.cuda.memory_allocated()
    example = {key: value[:4] for key, value in batch.items()}
    program = sc.compile(model, passes_with(*more, stages=stages), example=example, target=sc.Target())
    options = {"microbatches": 2, "schedule": "1f1b", "precision": "bf16", "zero": zero}
    pipe = sc.Pipeline(program, offload_optimizer=offload_optimizer, **options)
    optimizer = torch.optim.AdamW(pipe.parameters())
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        pipe.train_step(batch)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() - before, pipe.plan.to_dict()["stages"][pipe.stage]["memory"][
        "peak"
    ]


def peaks_without_and_with_offload(kernel, zero, stages, recompute):
    more = [Recompute()] * recompute
    cases = [(more, False), ([*more, Offload()], False), ([*more, Offload()], True)]
    with KERNELS[kernel]():
        return [peaks(*case, zero, stages) for case in cases]


# A GPU's libraries take workspaces that dwarf so small a model.
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("kernel", "zero", "stages", "recompute"),
    [("math", 0, 2, False), ("flash", 3, 1, True)],
)
def test_the_devices_peak_is_within_15_percent_of_the_plans(gpus, kernel, zero, stages, recompute):
    for cases in gpus.run(2, peaks_without_and_with_offload, kernel, zero, stages, recompute):
        print([(real, planned, round(real / planned, 3)) for real, planned in cases])
        assert [real for real, _ in cases] == pytest.approx([planned for _, planned in cases], rel=0.15)
        assert cases[0][0] > cases[1][0] > cases[2][0]
