"""`FuseKernels` swaps in torch's RMS norm, which only CUDA has as one kernel."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import stagecut as sc
from stagecut.passes import FuseKernels, Recompute
from tests.gpu.comparison import Comparison
from tests.gpu.test_offload import passes_with
from tests.support.layouts import passes_for
from tests.support.models import tiny
from tests.support.on_gpu import GpuTrial
from tests.support.plain import WIDTH, Block, Fp32Loss, rows

PASSES = passes_for(2, extra=[FuseKernels()])


def counting():
    return mock.patch.object(functional, "rms_norm", wraps=functional.rms_norm)


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "t5"])
def test_the_norms_of_transformers_are_fused(name, precision):
    comparison = Comparison(tiny(name), PASSES, precision=precision)
    assert "override: fused RMS norm (from FuseKernels)" in str(comparison.pipe.plan)
    with counting() as kernel:
        comparison.train(1)
    assert kernel.called


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.linspace(0.5, 2, WIDTH)), 0.1

    def normed(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * self.normed(x.float()).type_as(x)


def variant(**methods):
    return type("Variant", (Norm,), methods)


def rms(x, eps, dim=-1):
    return (x.pow(2).mean(dim, keepdim=True) + eps).rsqrt()


def only_in_fp32(self, x):
    assert x.dtype == torch.float32
    return self.weight * self.normed(x)


NORMS = {
    "asserting": (variant(forward=only_in_fp32), False),
    "plain": (Norm, True),
    "constant": (variant(normed=lambda self, x: x * (x.square().mean(-1, True) + 1e-5).rsqrt()), True),
    "one more": (
        variant(forward=lambda self, x: (self.normed(x.float()) * (1 + self.weight)).to(x.dtype)),
        True,
    ),
    "eps outside": (variant(normed=lambda self, x: x * (x.pow(2).mean(-1, True).rsqrt() + 1e-9)), False),
    "second axis": (variant(normed=lambda self, x: x * (x.pow(2).mean(1, True) + 0.1).rsqrt()), False),
    "detached": (variant(normed=lambda self, x: x * (x.detach().pow(2).mean(-1, True) + 0.1).rsqrt()), False),
    "cut off": (
        variant(normed=lambda self, x: (x < 1e9) * x * (x.pow(2).mean(-1, True) + 0.1).rsqrt()),
        False,
    ),
    "by a helper": (variant(normed=lambda self, x: x * rms(x, self.eps)), False),
}


def model_with(norm, block=Block):
    model = Fp32Loss(block=block)
    for each in model.blocks:
        each.norm = norm()
    return model


@pytest.mark.parametrize("name", NORMS)
def test_only_a_real_rms_norm_is_fused(name):
    norm, is_fused = NORMS[name]
    trial = GpuTrial(model_with(norm), rows(), PASSES)
    with counting() as kernel:
        trial.step(rows())
    assert kernel.called == is_fused == ("RMS norm" in str(trial.pipe.plan))


@pytest.mark.parametrize("edit", ["eps", "method", "own method", "class"])
def test_a_norm_that_is_edited_later_is_followed(edit):
    kind = variant()
    model = model_with(kind)
    trial = GpuTrial(model, rows(), PASSES, reference=copy.deepcopy(model))
    trial.step(rows())
    for norm in (model.blocks[1].norm, trial.reference.blocks[1].norm):
        owner, name, value = {
            "eps": (norm, "eps", 3.0),
            "method": (kind, "normed", lambda self, x: x.tanh()),
            "own method": (norm, "normed", torch.tanh),
            "class": (norm, "__class__", NORMS["detached"][0]),
        }[edit]
        setattr(owner, name, value)
    trial.step(rows())


def test_a_transposed_input_keeps_its_strides():
    class Transposing(Block):
        def forward(self, x):
            normed = self.norm(self.linear(x).view(2, -1, WIDTH).transpose(0, 1))
            return x + normed.transpose(0, 1).view(x.shape)

    GpuTrial(model_with(Norm, Transposing), rows(), PASSES).step(rows())


@pytest.mark.parametrize("more", [[], [Recompute()]], ids=["plain", "recomputed"])
def test_the_norms_input_may_be_overwritten(more):
    class InPlace(Block):
        def forward(self, x):
            x = x.tanh() * 2
            x += self.linear(self.norm(x))
            return x

    def keeping_its_input(x, shape, weight, eps):
        """As CUDA's kernel does, and the emulated device's does not."""
        return x * (x.float().square().mean(-1, True) + eps).rsqrt().to(x.dtype) * weight

    results = []
    for swaps in ([], [FuseKernels()]):
        program = sc.compile(model_with(Norm, InPlace), passes_with(*swaps, *more, stages=2), example=rows())
        pipe = sc.Pipeline(program, precision="bf16")
        with mock.patch.object(functional, "rms_norm", wraps=keeping_its_input) as kernel:
            pipe.train_step(rows())
        assert kernel.called == bool(swaps)
        results.append(torch.cat([each.flatten() for each in pipe.full_gradients().values()]))
    assert (results[1] - results[0]).norm() < 0.05 * results[0].norm()


class Tracking(Norm):
    def __init__(self):
        super().__init__()
        self.is_odd, self.power = False, 0.0

    def forward(self, x):
        if self.is_odd:
            self.power = x.pow(2).mean()
        return self.weight * self.normed(x.float()).type_as(x)


class Shifted(Norm):
    add = 0.0

    def forward(self, x):
        return ((self.weight + self.add) * self.normed(x.float())).type_as(x)


@pytest.mark.parametrize(("norm", "setting"), [(Tracking, {"is_odd": True}), (Shifted, {"add": 2.0})])
def test_one_norm_of_a_class_may_differ_from_the_others(norm, setting):
    class Reads(Block):
        def forward(self, x):
            return super().forward(x) + getattr(self.norm, "power", 0)

    model = model_with(norm, Reads)
    vars(model.blocks[3].norm).update(setting)
    GpuTrial(model, rows(), PASSES).step(rows())
