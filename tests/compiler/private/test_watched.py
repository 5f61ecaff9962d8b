import pytest
import torch
from torch.utils.checkpoint import checkpoint

from stagecut.compiler.private import watched
from tests.support.profiled import calls_of


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor


def test_an_autograd_function_shows_its_class_and_arguments():
    x = torch.ones(1)
    assert calls_of([watched.FUNCTION_APPLY], lambda: Scale.apply(x, 2), watched.applied) == [
        (Scale, (x, 2), {})
    ]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_shows(reentrant):
    x = torch.ones(1, requires_grad=True)

    def run():
        checkpoint(torch.sin, x, use_reentrant=reentrant)

    def from_caller(frame):
        caller = frame.f_back
        return caller.f_code is watched.REENTRANT_CHECKPOINT and watched.checkpointed_arguments(caller)

    assert len(calls_of([watched.CHECKPOINT], run)) == 1
    assert list(filter(None, calls_of([watched.ENTER_NO_GRAD], run, from_caller))) == [(x,)] * reentrant


def test_each_conversion_shows_its_module():
    module = torch.nn.ReLU()

    def run():
        module.to("cpu").type(torch.half).float().double().half().bfloat16().cpu().cuda()

    assert calls_of(watched.CONVERSIONS, run, watched.converted_module) == [module] * 8
