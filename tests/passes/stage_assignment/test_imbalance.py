"""A plan whose slowest stage has far more than its share says what stopped a better cut."""

import re

import pytest
import torch
from torch import nn

import stagecut as sc
from tests.support.layouts import passes_for

WIDTH = 64


def block(inner=WIDTH):
    return nn.Sequential(nn.Linear(WIDTH, inner), nn.Tanh(), nn.Linear(inner, WIDTH))


class Net(nn.Module):
    def __init__(self, widths=(WIDTH,) * 8, outputs=1):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(map(block, widths)), nn.Linear(WIDTH, outputs)

    def forward(self, x):
        for each in self.blocks:
            x = x + each(x)
        return self.head(x).square().mean()


class Rewrites(Net):
    def forward(self, x):
        x = x + self.blocks[0](x)
        x = x + self.blocks[1](x)
        early = x[:, :2]
        y = x
        for each in self.blocks[2:]:
            y = each(y * 2)
        x += y
        return self.head(x).square().mean() + early.sum()


class Branches(Net):
    def forward(self, x):
        for each in self.blocks:
            x = each(x) if x.sum() > 0 else -each(x)
        return x


class AroundBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.body = nn.Linear(WIDTH, WIDTH), Branches()

    def forward(self, x):
        return self.body(self.first(x)).square().mean()


class PinLate(sc.Pass):
    def run(self, ir):
        ir.pin(ir.find("blocks.6")[0], 0)


def notes(model, *extra, **options):
    *passes, assignment = passes_for(2, **options)
    example = {"x": torch.zeros(512, WIDTH)}
    plan = sc.compile(model, [*passes, *extra, assignment], example=example).plan
    found = " ".join(plan.to_dict()["notes"])
    slowest = max(plan.to_dict()["stages"], key=lambda stage: stage["compute_share"])
    if found:
        assert found.startswith(f"Stage {slowest['index']} has {slowest['compute_share']:.0%} of the compute")
        assert found in str(plan)
    return found


def test_an_even_plan_has_no_note():
    assert not notes(Net())


def test_named_cuts_are_blamed_and_the_better_ones_are_even():
    assert "The cuts follow cuts=. Cut at blocks.4," in notes(Net(), cuts=["blocks.1"])
    assert not notes(Net(), cuts=["blocks.4"])


def test_the_balance_option_is_blamed():
    assert "follow balance='blocks'" in notes(Net([512] * 4 + [8] * 4), balance="blocks")


def test_a_pin_is_blamed():
    assert "Without the pins (blocks.6 on stage 0)" in notes(Net(), PinLate())


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Rewrites(), r"No piece can begin at blocks\.\d: .*test_imbalance\.py:\d+\) writes to .* in place"),
        (AroundBranches(), r"inside body, which has 9\d%: it reads a tensor's value \(.*test_imbalance\.py"),
        (Net([8, 4096, 8]), r"inside blocks\.1, .* BlockGrouping\(blocks="),
        (Net([8, 8], outputs=8192), r"inside head, .* one call that reads weights"),
    ],
)
def test_the_model_is_blamed(model, cause):
    assert re.search(cause, notes(model))
