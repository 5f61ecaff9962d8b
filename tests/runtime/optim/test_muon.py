"""Muon and AdamW on shards, against torch's own optimizers on whole matrices."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.runtime.optim import assignment, muon
from tests.runtime.checkpoint.test_checkpoint import (
    pipeline,
    rows,
    shallow,
    small_pipeline,
    train,
    whole_state,
)
from tests.support.models import batch_for
from tests.support.muon import Unsharded, hidden_matrices
from tests.support.oracle import assert_same, gradients, reference_step, split


def train_like_unsharded(name, layouts):
    """Returns, for each layout, the rules and how many matrices this rank and the reference worked on."""
    results = []
    for layout in layouts:
        pipe, model = pipeline(shallow(name), *layout), shallow(name)
        matrices = hidden_matrices(model)
        stacked = [each for each in matrices if model.get_parameter(each).dim() == 3]
        optimizer, reference = sc.Muon(pipe, lr=0.02), Unsharded(model, matrices, stacked, lr=0.02)
        assert optimizer.rules["muon"] == matrices
        assert [group["rule"] for group in optimizer.param_groups] == ["muon", "adamw", "adamw"]
        wanted = 0
        with (
            mock.patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as counted,
            mock.patch.object(assignment, "ROUND_ELEMENTS", 1),
        ):
            for step in range(2):
                pipe.train_step(batch_for(name, rows=2, length=4, seed=10 * step + pipe.data_rank))
                # The same gradients for both, since bf16 magnifies a difference in the last bit.
                wanted += reference.step(pipe.full_gradients())
                optimizer.step()
                optimizer.zero_grad()
        weights = {
            key: value for (key, kind), value in whole_state(pipe, optimizer).items() if kind == "weight"
        }
        assert_same(weights, dict(model.named_parameters()))
        results.append((optimizer.rules, optimizer.report(), counted.call_count, wanted))
    return results


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("gpt2", [(2, 1, 0), (2, 1, 3)]),
        ("gpt_oss", [(2, 2, 3), (1, 2, 3), (1, 1, 1)]),
        ("switch_transformers", [(1, 2, 2)]),
    ],
)
def test_each_matrix_gets_torchs_update_once_in_every_layout(ranks, name, layouts):
    ((rules, report, done, wanted),) = train_like_unsharded(name, [(2, 1, 0)])
    assert done == wanted
    for by_rank in zip(*ranks.run(4, train_like_unsharded, name, layouts), strict=True):
        assert [result[:2] for result in by_rank] == [(rules, report)] * 4
        shares, wanted = [result[2] for result in by_rank], by_rank[0][3]
        assert sum(shares) == wanted
        assert min(shares) >= wanted / 8


class Uneven(nn.Module):
    """A 7x5 matrix, a kernel, fewer rows than ranks, and matrices that get no gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frozen, self.tall = nn.Linear(2, 5).requires_grad_(False), nn.Linear(5, 7)
        self.kernel, self.row, self.unused = nn.Conv1d(7, 2, 2, padding=1), nn.Linear(4, 2), nn.Linear(2, 2)
        self.last = nn.Linear(2, 3)

    def forward(self, x):
        hidden = self.kernel(self.tall(self.frozen(x)).tanh()[..., None]).flatten(1)
        return (self.last(self.row(hidden)) - 1).square().mean()


def train_uneven(options, zero=0):
    model = Uneven()
    pipe = pipeline(copy.deepcopy(model), zero=zero, example=(rows()[0][:4],))
    adamw = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
    optimizer = sc.Muon(pipe, lr=0.05, **options, **{f"adamw_{key}": value for key, value in adamw.items()})
    assert {"tall.weight", "kernel.weight", "row.weight"} <= set(optimizer.rules["muon"])
    reference = Unsharded(model, optimizer.rules["muon"], adamw=adamw, lr=0.05, **options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (optimizer, *reference.optimizers)]
    for step in range(3):
        model.zero_grad()
        batches = [rows(10 * step + replica) for replica in range(pipe.data_size)]
        expected = reference_step(model, [part for batch in batches for part in split(batch, 2)])
        loss = optimizer.step(lambda batch=batches[pipe.data_rank]: pipe.train_step(batch))
        assert_same({"loss": loss, **pipe.full_gradients()}, {"loss": expected, **gradients(model)})
        reference.step(pipe.full_gradients())
        optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(pipe.full_state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"nesterov": False, "momentum": 0.5, "weight_decay": 0.0},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 0.1},
    ],
)
def test_options_closures_and_schedulers_act_as_in_torch(options):
    train_uneven(options)


@pytest.mark.parametrize("zero", [0, 3])
def test_uneven_and_empty_shards_get_the_whole_matrixs_update(ranks, zero):
    ranks.run(3, train_uneven, {}, zero)


def test_the_report_counts_the_whole_model():
    optimizer = sc.Muon(pipeline(Uneven(), example=rows()), vector_weight_decay=0)
    counts = {
        rule: sum(Uneven().get_parameter(name).numel() for name in names)
        for rule, names in optimizer.rules.items()
    }
    assert sum(counts.values()) == sum(each.numel() for each in Uneven().parameters())
    assert optimizer.report().splitlines() == [
        f"muon: {len(optimizer.rules['muon'])} tensors, {counts['muon']} parameters",
        f"adamw: {len(optimizer.rules['adamw'])} tensors, {counts['adamw']} parameters",
        "frozen: 2 tensors, 15 parameters",
    ]
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.1, 0]


def test_bad_options_are_refused_by_name():
    pipe = small_pipeline()
    bad = {"lr": -1, "momentum": 1.5, "adamw_betas": (0.9,), "ns_steps": 0, "adjust_lr_fn": "rms", "eps": "1"}
    for option, value in bad.items():
        with pytest.raises(sc.StagecutError, match=f"^{option}=.* is not valid"):
            sc.Muon(pipe, **{option: value})
    with pytest.raises(sc.StagecutError, match="takes the Pipeline"):
        sc.Muon(pipe.parameters())


def train_with_idle_experts():
    model, reference = shallow("deepseek_v3"), shallow("deepseek_v3")
    pipe = pipeline(model, degree=2, zero=3)
    options = {"lr": 0.01, "weight_decay": 0.5, "eps": 1e-3, "foreach": True}
    ours, theirs = (torch.optim.AdamW(each.parameters(), **options) for each in (pipe, reference))
    for step in range(3):
        # The second rank's experts get tokens in the first step only.
        for each in (model, reference):
            bias = each.model.layers[1].mlp.gate.e_score_correction_bias
            bias.copy_(torch.tensor([0.0, 0, 9, 9] if step == 0 else [9.0, 9, 0, 0]))
        batches = [batch_for("deepseek_v3", seed=10 * step + replica) for replica in range(2)]
        train(pipe, ours, batches[pipe.data_rank])
        reference_step(reference, [part for batch in batches for part in split(batch, 2)])
        assert reference.model.layers[1].mlp.experts.down_proj.grad[2:].any() == (step == 0)
        theirs.step()
        theirs.zero_grad()
    assert_same(pipe.full_state_dict(), reference.state_dict())


def test_with_adamw_idle_experts_keep_decaying_and_moving_as_in_the_model(ranks):
    ranks.run(2, train_with_idle_experts)
