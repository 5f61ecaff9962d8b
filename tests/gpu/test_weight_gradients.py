"""Weight gradients that are added in place take other kernels on CUDA than on CPUs."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from stagecut.runtime.backward import weight_gradients
from tests.support.weight_gradients import take_over


def stack():
    torch.manual_seed(0)
    layers = nn.Embedding(7, 4, padding_idx=1), Conv1D(5, 4), nn.Tanh(), nn.Linear(5, 4)
    return nn.Sequential(*layers).to("cuda", torch.bfloat16)


@pytest.mark.parametrize("defer", [False, True], ids=["at_once", "deferred"])
@pytest.mark.parametrize("sum_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bf16_is_as_close_to_the_truth_as_autograd(sum_dtype, defer):
    tokens = torch.randint(3, (2, 300), generator=torch.Generator().manual_seed(0)).cuda()
    ours, plain = stack(), stack()
    exact = copy.deepcopy(plain).double()
    for parameter in (*ours.parameters(), *plain.parameters()):
        parameter.grad_dtype = sum_dtype
    grads = take_over(ours)
    for _ in range(4):
        for model in (plain, exact):
            model(tokens).square().mean().backward()
        with grads.enabled(), grads.deferred() if defer else nullcontext() as pending:
            ours(tokens).square().mean().backward()
            if defer:
                assert len(pending) == 3
                pending.run()
    for mine, theirs, truth in zip(ours.parameters(), plain.parameters(), exact.parameters(), strict=True):
        assert mine.grad.dtype == sum_dtype
        rounding = torch.finfo(torch.bfloat16).eps * truth.grad.norm()
        assert (mine.grad - truth.grad).norm() <= (theirs.grad - truth.grad).norm() + rounding


@pytest.mark.parametrize(("puts_off", "taken"), [(False, [False, True]), (True, [True, True])])
def test_a_small_product_is_left_to_autograd_unless_the_step_puts_products_off(monkeypatch, puts_off, taken):
    monkeypatch.setattr(weight_gradients, "_HIDES_THE_HOST", 3 * 5 * 4)
    model = stack()
    with take_over(model).enabled(puts_off=puts_off):
        outputs = [model[3](torch.ones(rows, 5, device="cuda", dtype=torch.bfloat16)) for rows in (2, 3)]
    assert [each.grad_fn.name() == "_LinearBackward" for each in outputs] == taken
