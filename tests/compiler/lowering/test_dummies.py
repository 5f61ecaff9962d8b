"""A call that reads only an input's shape gets a dummy for it. These read more than a graph shows."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.support.layouts import Trial, passes_for
from tests.support.plain import Stack, rows


class Table(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def forward(self, source):
        return torch.full((8,), self.number(source))


class ScaledByCount(Stack):
    """The count is written in place, so that no stage can make it for itself."""

    def __init__(self, number):
        super().__init__()
        self.table = Table(number)

    def forward(self, x, y):
        count = (y > 0).sum()
        count += 1
        hidden = self.run(self.embed(x) * self.table(count))
        return functional.mse_loss(self.head(hidden * self.table(count)), y)


class ScaledByInput(Stack):
    def __init__(self, number):
        super().__init__()
        self.table = Table(number)

    def run(self, x):
        return super().run(x * self.table(x)) * self.table(x)


@pytest.mark.parametrize(
    ("model", "number"),
    [
        (ScaledByCount, lambda count: 10 / count.item()),
        (ScaledByCount, lambda count: 0.5 if count else 1.0),
        (ScaledByInput, lambda x: 0.5 if x.requires_grad else 1.0),
        (ScaledByInput, lambda x: 0.5 if x.is_contiguous() else 1.0),
    ],
    ids=["item", "bool", "requires_grad", "is_contiguous"],
)
def test_what_python_reads_is_real(model, number):
    Trial(model(number), passes_for(2), rows(8)).train(rows(8), steps=2)


def test_what_a_wrapper_reads_is_real():
    def wrap_tables(ir):
        for node in ir.find(Table):
            ir.wrap(node, lambda call, x: call(x) * x.detach().abs().mean())

    trial = Trial(ScaledByInput(lambda x: 2.0), passes_for(2, extra=[wrap_tables]), rows(8))
    trial.reference.table.register_forward_hook(lambda _, args, table: table * args[0].detach().abs().mean())
    trial.step(rows(8))


@torch.library.custom_op("stagecut_tests::new_gelu", mutates_args=())
def new_gelu(x: torch.Tensor) -> torch.Tensor:
    return functional.gelu(x)


new_gelu.register_fake(torch.empty_like)


class WithCustomOperator(Stack):
    def run(self, x):
        return super().run(torch.ops.stagecut_tests.new_gelu(x.detach()))


def test_a_custom_operator_is_not_judged_by_its_name():
    Trial(WithCustomOperator(), passes_for(2), rows(8)).step(rows(8))
