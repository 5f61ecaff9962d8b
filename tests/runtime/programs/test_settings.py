"""A loss weight that changes between steps counts, wherever the model keeps it."""

import types

import numpy as np
import pytest
import torch

import stagecut as sc
from tests.support import research
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import Stack, rows

GLOBAL_WEIGHT = 1.0


def from_a_global():
    return GLOBAL_WEIGHT


class Weighted(Stack):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self.table, self.pair, self.scalar = {"aux": [1.0]}, (1.0, 1.0), np.float32(1)
        self.options, self.tensors = (
            types.SimpleNamespace(loss=types.SimpleNamespace(weight=1.0)),
            [torch.ones(())],
        )

    @property
    def nested(self):
        return self.options.loss.weight * self.tensors[0]

    def forward(self, x, y):
        weight = self.table["aux"][0] * self.pair[1] * float(self.scalar) * self.shared * from_a_global()
        return super().forward(x, y) * weight * self.nested


@pytest.mark.parametrize(
    "change",
    [
        lambda model, patch: model.table["aux"].__setitem__(0, 0.5),
        lambda model, patch: setattr(model, "pair", (1.0, 0.5)),
        lambda model, patch: setattr(model, "scalar", np.float32(0.5)),
        lambda model, patch: setattr(model.options.loss, "weight", 0.5),
        lambda model, patch: model.tensors.__setitem__(0, torch.tensor(0.5)),
        lambda model, patch: patch.setattr(Weighted, "shared", 0.5),
        lambda model, patch: patch.setitem(globals(), "GLOBAL_WEIGHT", 0.5),
    ],
)
def test_a_changed_setting_counts(change, monkeypatch):
    trial = Trial(Weighted(), passes_for(2), rows(2)).train(rows(), steps=1)
    for model in (trial.model, trial.reference):
        change(model, monkeypatch)
    trial.step(rows())


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "t5"])
def test_a_model_that_did_not_change_is_lowered_once(name):
    runs = []
    trial = Trial(tiny(name), passes_for(2, extra=[lambda ir: runs.append(ir.pinned)]))
    trial.train(batch_for(name))
    assert sum(pinned is not None for pinned in runs) == 1


def test_a_changed_config_counts():
    trial = Trial(tiny("mixtral", router_aux_loss_coef=1.0), passes_for(2)).train(
        batch_for("mixtral"), steps=1
    )
    for model in (trial.model, trial.reference):
        model.config.output_router_logits = True
    trial.step(batch_for("mixtral"))


def test_packed_positions_match_the_model_without_its_cache():
    trial = Trial(tiny("llama"), passes_for(2))
    batch = batch_for("llama") | {"position_ids": torch.arange(4).repeat(4, 2)}
    trial.pipe.train_step(batch)
    reference_step(trial.reference, split(batch | {"use_cache": False}, 2))
    assert_same(trial.pipe.full_gradients(), gradients(trial.reference))


def test_a_block_may_be_told_its_own_index():
    def run(self, x):
        for index, block in enumerate(self.blocks):
            block.index = 3 - index
            x = block(x)
        return x

    def case():
        model = research.net(run, lambda self, x, result: result / (1 + self.index))
        for index, block in enumerate(model.blocks):
            block.index = index
        return research.Case(model, lowerings=3)

    research.matches(case, 2)


def test_evaluation_ends_with_the_modules_own_train():
    class Merging(torch.nn.Linear):
        """It adds its adapter to its weight for evaluation."""

        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
            return super().train(mode)

    model = research.net()
    model.head, model.embed = (Merging(8, 8) for _ in range(2))
    model.embed.eval()
    before = [each.weight.detach().clone() for each in (model.head, model.embed)]
    pipe = sc.Pipeline(research.compiled(case := research.Case(model), 2), microbatches=2)
    pipe.eval_step(case.batch(0))
    assert (model.head.training, model.embed.training) == (True, False)
    torch.testing.assert_close([model.head.weight, model.embed.weight], before)


@pytest.mark.parametrize("kind", ["class", "object", "numpy", "function"])
def test_blocks_that_differ_only_in_a_tag_are_not_alike(kind):
    class Halved(torch.nn.Parameter):
        def gain(self):
            return 0.5

    def case():
        model = research.net(block=lambda self, x, result: result * gains[kind](self, self.linear.bias))
        for index, block in enumerate(model.blocks):
            bias, gain = block.linear.bias, 1 / (1 + index)
            if kind == "class" and index == 2:
                block.linear.bias = Halved(bias.data)
            bias.tag = {"object": types.SimpleNamespace(gain=gain), "numpy": np.float32(gain)}.get(kind)
            block.function = lambda: None
            block.function.gain = gain if kind == "function" else None
        return research.Case(model, passes=[as_graphs])

    def as_graphs(ir):
        ir.open_where(lambda node: node.op == "call_module")

    gains = {
        "class": lambda block, bias: bias.gain() if hasattr(bias, "gain") else 1.0,
        "object": lambda block, bias: bias.tag.gain,
        "numpy": lambda block, bias: float(bias.tag),
        "function": lambda block, bias: block.function.gain,
    }
    research.matches(case, 1, steps=1)
