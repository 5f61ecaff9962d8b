"""What users run, on CUDA with an NCCL default group. Each step is compared with the untouched model's."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import stagecut as sc
from stagecut.compiler.schedules import SCHEDULES
from stagecut.passes import Recompute
from stagecut.runtime.backward.weight_gradients import PendingProducts
from stagecut.runtime.sharding import collectives
from tests.gpu.comparison import Comparison, pipeline
from tests.support.layouts import passes_for
from tests.support.models import DENSE, MOE, batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step
from tests.support.plain import WIDTH, Block, Stack, rows

ZERO_BUBBLE = ("zb1p", "zbv", "dualpipev")
#: The MLP's weights and the embedding are large enough to have their gradients added in place and put off.
WIDE = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 1024, "vocab_size": 1024}


def llama(**overrides):
    return tiny("llama", **{**WIDE, "num_hidden_layers": 2, "tie_word_embeddings": True, **overrides})


def mixtral(layers=2, chosen=4):
    """With every expert chosen, rounding cannot send a token elsewhere."""
    sizes = {**WIDE, "intermediate_size": 64, "num_hidden_layers": layers, "num_experts_per_tok": chosen}
    return tiny("mixtral", **sizes, output_router_logits=True, router_aux_loss_coef=0.1)


def with_recomputation(passes):
    return [*passes[:-1], Recompute(), passes[-1]]


@pytest.mark.parametrize("name", DENSE + MOE)
def test_all_stages_in_one_process_in_fp32(name):
    Comparison(tiny(name), passes_for(2)).train(1)


def test_all_stages_in_one_process_in_bf16():
    Comparison(llama(), passes_for(2), precision="bf16", schedule="zb1p").train(3)


def test_a_wrong_gradient_in_bf16_is_seen():
    comparison = Comparison(llama(), passes_for(1), precision="bf16")
    dict(comparison.pipe.named_parameters())["model.norm.weight"].register_hook(lambda each: each * 1.05)
    with pytest.raises(AssertionError, match=r"model\.norm\.weight is off by"):
        comparison.train(1)


def encoder_and_decoder(schedule):
    assert dist.get_backend() == "nccl"
    Comparison(tiny("t5"), passes_for(2), schedule=schedule).train(1)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_in_fp32(gpus, schedule):
    gpus.run(2, encoder_and_decoder, schedule)


def dense(stages, zero, schedule, recompute=False):
    passes = with_recomputation(passes_for(stages)) if recompute else passes_for(stages)
    comparison = Comparison(llama(), passes, precision="bf16", zero=zero, schedule=schedule)
    put_off, run = [], PendingProducts.run
    with mock.patch.object(
        PendingProducts, "run", lambda self, *only: (put_off.append(len(self)), run(self, *only))
    ):
        comparison.train(3)
    assert any(put_off) == (schedule in ZERO_BUBBLE)
    assert any(each["recomputed"] for each in comparison.pipe.plan.to_dict()["stages"]) == recompute


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_replicas_in_bf16(gpus, zero):
    gpus.run(2, dense, 1, zero, "1f1b")


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_stages_and_replicas_with_zero_bubble(gpus, zero):
    gpus.run(4, dense, 2, zero, "zb1p")


def test_recomputation_with_zero_3_and_two_pieces_on_a_stage(gpus):
    gpus.run(4, dense, 2, 3, "zbv", True)


class Spectral(Block):
    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))

    def forward(self, x):
        return super().forward(x) + (x * self.filter).abs()


def complex_weights():
    model, scatter = Stack(block=Spectral), collectives.reduce_scatter_into
    reference = copy.deepcopy(model).cuda()
    pipe = sc.Pipeline(sc.compile(model, passes_for(1), example=rows()), microbatches=1, zero=2)
    with mock.patch.object(collectives, "reduce_scatter_into", side_effect=scatter) as sums:
        pipe.train_step(rows(seed=pipe.data_rank))
    assert {call.args[0].dtype for call in sums.call_args_list} == {torch.float32}
    reference_step(reference, [tuple(each.cuda() for each in rows(seed=seed)) for seed in (0, 1)])
    torch.testing.assert_close(pipe.full_gradients(), gradients(reference), rtol=1e-4, atol=1e-6)


def test_complex_gradients_reach_nccl_as_real_numbers(gpus):
    gpus.run(2, complex_weights)


def routed(stages, zero):
    Comparison(tiny("mixtral", num_hidden_layers=2), passes_for(stages, 2), zero=zero).train(2)


@pytest.mark.parametrize(("stages", "zero"), [(1, 1), (1, 3), (2, 0), (2, 2)])
def test_experts_in_fp32(gpus, stages, zero):
    gpus.run(4, routed, stages, zero)


def routed_in_bf16():
    """The first layer's router gets the same bits as in the untouched model with bf16 weights."""
    Comparison(mixtral(layers=1, chosen=2), passes_for(1, 2), precision="bf16", zero=1).train(2)


def test_experts_in_bf16(gpus):
    gpus.run(2, routed_in_bf16)


def everything():
    passes = with_recomputation(passes_for(2, 2))
    Comparison(mixtral(), passes, muon=True, precision="bf16", zero=3, schedule="zb1p").train(2)


def test_stages_experts_zero_3_zero_bubble_recomputation_and_muon_together(gpus):
    gpus.run(4, everything)


def resume_in_another_layout(folder, muon):
    comparison = Comparison(llama(), passes_for(1), muon, precision="bf16", zero=3).train(2)
    if muon:
        comparison.pipe.save(folder, comparison.optimizer)
    else:
        comparison.pipe.save(folder, comparison.optimizer, wait=False).result()
    comparison.lay_out(passes_for(2), precision="bf16", schedule="zb1p")
    comparison.pipe.load(folder, comparison.optimizer)
    comparison.train(1)


@pytest.mark.parametrize("muon", [False, True], ids=["adamw", "muon"])
def test_a_run_resumes_in_another_layout(gpus, tmp_path, muon):
    gpus.run(2, resume_in_another_layout, tmp_path, muon)


def repeat_dropout(folder):
    model = tiny("gpt2", n_layer=2, resid_pdrop=0.3, attn_pdrop=0.3)

    def next_gradients(pipe):
        pipe.zero_grad()
        pipe.train_step(batch_for("gpt2"))
        return pipe.full_gradients()

    first = pipeline(model, passes_for(2))
    earlier = next_gradients(first)
    first.save(folder)
    expected = next_gradients(first)
    with pytest.raises(AssertionError, match="differ"):
        assert_same(earlier, expected)
    torch.manual_seed(1)
    resumed = pipeline(model, with_recomputation(passes_for(2)))
    resumed.load(folder)
    assert_same(next_gradients(resumed), expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run_with_recomputation_draws_the_same_dropout(gpus, tmp_path, ranks):
    gpus.run(ranks, repeat_dropout, tmp_path)
