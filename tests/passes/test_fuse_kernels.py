import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.passes import FuseKernels, StageAssignment, TensorParallel
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import Block, Stack, rows
from tests.support.research import Case, matches, net


class Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class AlmostGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3)))


class ScaledGelu(Gelu):
    """It is GELU only until its scale is changed."""

    def __init__(self):
        super().__init__()
        self._scale = 0.5

    def forward(self, x):
        return self._scale * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("activation", "kernel"),
    [(Gelu, "GeluBackward0"), (AlmostGelu, "MulBackward0"), (ScaledGelu, "MulBackward0")],
)
def test_only_the_real_gelu_is_fused(activation, kernel):
    model = Stack(block=lambda: nn.Sequential(Block(), activation()))
    Trial(model, passes_for(2, extra=[FuseKernels()]), rows()).train(rows())
    assert model.blocks[3](rows()[0]).grad_fn.name() == kernel


def test_the_plan_names_the_swaps_that_are_made():
    def change_one(ir):
        with ir.opened("transformer.h.0.mlp.act"):
            ir.replace_pattern(lambda x: torch.tanh(x), lambda x: x.sinh() / x.cosh())

    def flatten_blocks(ir):
        for block in ir.find(role="block"):
            ir.replace_inside(block, ir.flattened(block))

    def swaps(passes):
        plan = sc.compile(tiny("gpt2", n_layer=4), passes).plan
        return [line for line in str(plan).splitlines() if "GELU" in line]

    assert swaps(None) == ["override: fused tanh GELU (from FuseKernels): 4 NewGELUActivation"]
    assert swaps(passes_for(1)) == []
    assert swaps(passes_for(1, extra=[FuseKernels(), change_one])) == [
        "override: fused tanh GELU (from FuseKernels): 3 NewGELUActivation",
        "A NewGELUActivation that a pass has changed goes without fused tanh GELU.",
    ]
    first, last = passes_for(1)[:2], StageAssignment(1)
    assert swaps([*first, FuseKernels(), TensorParallel(2), last]) == swaps(None)
    assert swaps([*first, TensorParallel(2), FuseKernels(), last]) == swaps(None)
    assert swaps([*first, flatten_blocks, FuseKernels(), last]) == [
        "FuseKernels must come earlier to swap NewGELUActivation: a pass opened it."
    ]


def test_an_earlier_override_of_the_module_still_runs():
    def halve(ir):
        ir.override("blocks.3.1", "halved", lambda module, forward, environment: lambda x: forward(x) / 2)

    model = Stack(block=lambda: nn.Sequential(Block(), Gelu()))
    trial = Trial(model, passes_for(2, extra=[halve, FuseKernels()]), rows())
    trial.reference.blocks[3].register_forward_hook(lambda module, args, output: output / 2)
    trial.train(rows())


def test_rotary_tables_are_made_once_a_step():
    model, batch = tiny("llama"), batch_for("llama")
    trial = Trial(model, passes_for(2), batch, microbatches=4)
    trial.step(batch)
    with torch.profiler.profile() as profile:
        trial.pipe.train_step(batch)
    assert sum(event.name == "aten::cos" for event in profile.events()) == 2


def test_a_mock_that_wraps_a_forward_changes_no_gradient():
    model, batch = tiny("llama"), batch_for("llama")
    trial = Trial(model, passes_for(2), batch)
    rotary = type(model.model.rotary_emb)
    with mock.patch.object(rotary, "forward", autospec=True, side_effect=rotary.forward):
        trial.step(batch)


@pytest.mark.parametrize("edit", ["class attribute", "closure", "forward"])
def test_an_activation_that_is_edited_later_is_followed(edit):
    def case():
        settings = SimpleNamespace(scale=1.0)

        class ByClass(Gelu):
            scale = 1.0

            def forward(self, x):
                return Gelu.forward(self, x * self.scale)

        class ByClosure(Gelu):
            def forward(self, x):
                return Gelu.forward(self, x * settings.scale)

        kind, owner, name, value = {
            "class attribute": (ByClass, ByClass, "scale", 2.0),
            "closure": (ByClosure, settings, "scale", 2.0),
            "forward": (plain := type("Plain", (Gelu,), {}), plain, "forward", lambda self, x: x.relu()),
        }[edit]
        model = net()
        for each in model.blocks:
            each.dropout = kind()
        return Case(
            model, edit=lambda step: step and setattr(owner, name, value), passes=[FuseKernels()], lowerings=4
        )

    matches(case, 1, steps=2)
