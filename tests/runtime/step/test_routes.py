"""Replicas that call different modules, in different orders and numbers."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stagecut as sc
from stagecut.compiler.model.placement import Unit
from stagecut.runtime.step.routes import merged
from tests.support.layouts import Trial, passes_for
from tests.support.models import tiny


@given(st.lists(st.text("abcde", max_size=8), min_size=1, max_size=4))
def test_a_merged_route_has_each_route_in_it(words):
    routes = [tuple(Unit(name, 0, (f"{name}{at}",)) for name in word) for at, word in enumerate(words)]
    common = merged(routes)
    for route in routes:
        ahead = iter(common)
        for unit in route:
            assert any(each.name == unit.name and unit.parameters[0] in each.parameters for each in ahead)
    assert merged([routes[0]] * 3) == routes[0]


class Detours(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4))
        self.gain = nn.Parameter(torch.rand(4))

    def forward(self, x, way):
        for index in way.tolist():
            x = x * self.gain if index < 0 else x + self.layers[index](x)
        return x.square().mean()


class AroundExperts(nn.Module):
    """The batch says whether the dense layers come before or after the experts."""

    def __init__(self):
        super().__init__()
        self.moe = tiny("mixtral", num_hidden_layers=1).model.layers[0].mlp
        self.width = self.moe.gate.weight.shape[1]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(self.width, self.width), nn.Tanh()) for _ in range(4)
        )

    def forward(self, x, way):
        for index in way.tolist():
            x = x + (self.moe if index < 0 else self.layers[index])(x)
        return x.square().mean()


def around_experts():
    model = AroundExperts()
    x = torch.randn(1, 4, model.width)
    ways = [{"x": x, "way": torch.tensor(way)} for way in ([-1, 0, 1, 2, 3], [0, 1, 2, 3, -1])]
    Trial(model, passes_for(1, degree=2), ways[0], microbatches=1, zero=3).step(*ways)


def test_replicas_meet_at_their_experts_whatever_they_run_before(ranks):
    ranks.run(2, around_experts, timeout=120)


def along(*ways):
    generator = torch.Generator().manual_seed(len(ways[0]))
    return sc.Microbatches(
        {"x": torch.randn(2, 4, generator=generator), "way": torch.tensor(way)} for way in ways
    )


def detours(zero, schedule):
    trial = Trial(Detours(), passes_for(1), next(iter(along([0, 1]))), zero=zero, schedule=schedule)
    trial.train(along([0, 1], [2, 1, 0]), along([1, 1, -1, 1]), steps=2)
    trial.train(along([3]), along([0, 1], [2, 1, 0]), steps=1)
    mine = [along([3, 0]), along([1])]
    expected = sum(trial.reference(**next(iter(each))) for each in mine) / 2
    torch.testing.assert_close(trial.pipe.eval_step(mine[trial.pipe.data_rank]), expected)


@pytest.mark.parametrize(("zero", "schedule"), [(1, "1f1b"), (2, "1f1b"), (3, "1f1b"), (3, "zb1p")])
def test_replicas_take_their_own_ways(ranks, zero, schedule):
    ranks.run(2, detours, zero, schedule)
