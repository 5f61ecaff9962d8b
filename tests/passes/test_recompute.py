import random

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import (
    BlockGrouping,
    ExpertPartition,
    LeafFusion,
    Recompute,
    StageAssignment,
    TensorParallel,
)
from stagecut.testing import check_pass
from tests.support.layouts import Trial
from tests.support.models import batch_for, tiny
from tests.support.rewriting import rewriting_passes


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm, self.drop = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.5)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x.mul_(1 + random.random())
        return self.drop(self.norm(self.layer(x) * self.calls.clone())).tanh() + x


def mean_square(output, microbatch):
    return output.square().mean()


def test_randomness_buffers_and_writes_behave_as_without_it():
    model = nn.Sequential(nn.Linear(4, 4), Stateful(), Stateful())
    program = check_pass(model, Recompute(), (torch.randn(6, 4),), loss=mean_square)
    assert str(program.ir).count("recomputed") == 2


def kept_bytes(*extra):
    model, batch = tiny("llama", num_hidden_layers=2), batch_for("llama")
    program = sc.compile(model, [LeafFusion(), BlockGrouping(), *extra, StageAssignment(1)], example=batch)
    pipe, kept = sc.Pipeline(program, microbatches=1), {}
    pipe.train_step(batch)
    weights = {each.data_ptr() for each in model.parameters()}

    def pack(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        pipe.train_step(batch)
    estimate = sum(program.ir.info(node).cost.saved_bytes for node in program.ir.graph.nodes)
    return sum(each.nbytes() for key, each in kept.items() if key not in weights), estimate


def test_it_keeps_less_and_the_selective_estimate_holds():
    (plain, _), (selective, estimate), (whole, _) = (
        kept_bytes(*extra) for extra in ([], [Recompute(selective=True)], [Recompute()])
    )
    assert whole < selective < 0.8 * plain
    assert estimate == pytest.approx(selective, rel=0.15)


def test_selective_draws_the_same_dropout():
    model = tiny("gpt2", n_layer=2, resid_pdrop=0.5)
    assert "min-cut" in str(check_pass(model, Recompute(selective=True), batch_for("gpt2")).plan)


def train_mixtral(selective):
    model = tiny("mixtral", num_hidden_layers=2, output_router_logits=True, router_aux_loss_coef=0.5)
    passes = [
        LeafFusion(),
        BlockGrouping(),
        ExpertPartition(2),
        Recompute(selective=selective),
        StageAssignment(1),
    ]
    Trial(model, passes, batch_for("mixtral"), zero=3).step(
        batch_for("mixtral"), batch_for("mixtral", seed=1)
    )


@pytest.mark.parametrize("selective", [False, True])
def test_with_experts_router_logits_and_zero3(ranks, selective):
    ranks.run(2, train_mixtral, selective)


def test_with_deferred_weight_gradients():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(256, 512), nn.Tanh(), nn.Linear(512, 256)) for _ in range(2))
    )
    batch, passes = (torch.randn(4, 256),), [LeafFusion(), BlockGrouping(), Recompute(), StageAssignment(2)]
    Trial(model, passes, batch, loss=mean_square, schedule="zb1p").step(batch)


def test_selective_recomputation_takes_a_changed_block_whole():
    batch, kept = batch_for("llama"), []
    for passes in (rewriting_passes(), rewriting_passes(Recompute(selective=True))):
        ir = sc.compile(tiny("llama", num_hidden_layers=2), passes, example=batch).ir
        kept.append(ir.info(ir.find(role="block")[0]).cost.saved_bytes)
    assert 0 < kept[1] < kept[0]
    trial = Trial(tiny("llama", num_hidden_layers=2), passes, batch)
    trial.step(batch)
    assert "selective recomputation (from Recompute): model.layers.0, model.layers.1" in str(trial.pipe.plan)


def test_a_divided_block_can_be_estimated_and_timed():
    def kept(*more, **options):
        passes = [LeafFusion(), BlockGrouping(), TensorParallel(2), *more, StageAssignment(1, **options)]
        ir = sc.compile(tiny("llama", num_hidden_layers=2), passes, example=batch_for("llama")).ir
        return ir.info(ir.find(role="block")[0]).cost.saved_bytes

    assert 0 < kept(Recompute(selective=True)) < kept(balance="measured")
