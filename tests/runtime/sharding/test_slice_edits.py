"""An edit in the training loop does to a slice what it would do to the whole weight, or is refused."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from stagecut.passes import TensorParallel
from tests.runtime.sharding.test_edits import EDITS
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import WIDTH, Stack
from tests.support.research import Case, compiled, net


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def divided(zero):
    """`up` is sliced by rows, and `down` by columns."""
    ours, reference = Case(Stack(2, Mlp), passes=[TensorParallel(2)]), Stack(2, Mlp)
    pipe = sc.Pipeline(compiled(ours, 1), microbatches=2, zero=zero)
    pipe.train_step(ours.batch(0))
    reference_step(reference, split(ours.batch(0), 2))
    return pipe, ours.model, reference


def moving_average(weight):
    average = torch.zeros_like(weight).lerp_(weight.detach().clone(), 0.3)
    weight.data = 0.5 * weight.data + average.double().to(weight.dtype)


def scaled_by_a_sum_in_a_plain_tensor(weight):
    total = torch.zeros(())
    total += weight.square().sum()
    weight.div_(total)


ON_ANY_SLICE = [
    lambda weight: weight.data.clamp_(-0.1, 0.1),
    lambda weight: weight.__setitem__(weight.abs() < 0.05, 0),
    lambda weight: weight.copy_(torch.where(weight > 0, weight, 1 - weight**2)),
    lambda weight: weight.masked_fill_(~(weight > 0.2), 0.1),
    lambda weight: torch._foreach_mul_([weight], 2),
    lambda weight: nn.init.constant_(weight, 0.3),
    moving_average,
]
ON_ROWS = [
    lambda weight: weight.copy_(F.normalize(weight, dim=1)),
    lambda weight: weight.div_(weight.norm(dim=-1, keepdim=True)),
    lambda weight: weight.__setitem__((slice(None), 0), 1),
    lambda weight: weight[..., 2].mul_(weight[:, 3]),
]
OTHERS = [
    lambda weight: weight.div_(weight.abs().max()),
    lambda weight: weight.sub_(weight.max(dim=0, keepdim=True).values),
    lambda weight: torch._foreach_div_([weight], torch._foreach_norm([weight])),
    scaled_by_a_sum_in_a_plain_tensor,
]


def right_or_refused(zero):
    pipe, model, reference = divided(zero)
    for name, allowed in (("up", ON_ANY_SLICE + ON_ROWS), ("down", ON_ANY_SLICE)):
        for edit in [*OTHERS, *EDITS, *ON_ROWS, *ON_ANY_SLICE]:
            for take in (lambda weight: weight, lambda weight: weight.grad):
                ours, theirs = (take(getattr(each.blocks[0], name).weight) for each in (model, reference))
                with torch.no_grad():
                    before = ours.clone(), theirs.clone()
                    try:
                        edit(ours)
                    except (sc.StagecutError, RuntimeError, IndexError):
                        assert edit not in allowed  # A slice also has another shape than some edits need.
                        ours.copy_(before[0])
                    else:
                        edit(theirs)
                    assert_same(pipe.full_state_dict(), reference.state_dict())
                    assert_same(pipe.full_gradients(), gradients(reference))
                    ours.copy_(before[0])
                    theirs.copy_(before[1])


@pytest.mark.parametrize(("count", "zero"), [(2, 0), pytest.param(4, 1, marks=pytest.mark.slow)])
def test_every_edit_is_right_or_refused(ranks, count, zero):
    ranks.run(count, right_or_refused, zero)


def ordinary_loop(zero):
    pipe, model, reference = divided(zero)
    weight = model.blocks[0].up.weight
    with pytest.raises(sc.StagecutError, match=r"test_slice_edits.*part of blocks\.0\.up\.weight"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    norm = weight.grad.norm()
    with pytest.warns(UserWarning, match=r"norm \(.*test_slice_edits\.py:\d+\) is that of this rank's slice"):
        (norm.full_tensor() if zero else norm).item()

    if not zero:
        square = weight.grad.square().sum()
        dist.all_reduce(square, group=pipe.mesh.get_group("tensor"))
        weight.grad /= square
        reference.blocks[0].up.weight.grad /= reference.blocks[0].up.weight.grad.square().sum()
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        for parameters in (pipe.parameters(), reference.parameters()):
            (optimizer := torch.optim.AdamW(parameters, eps=1e-3, **options)).step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            optimizer.step()
    assert_same(pipe.full_state_dict(), reference.state_dict())

    torch.save([weight, weight.grad, copy.deepcopy(weight)], file := io.BytesIO())
    file.seek(0)
    assert [each.shape for each in torch.load(file)] == 3 * [(WIDTH // 2, WIDTH)]


@pytest.mark.parametrize(("count", "zero"), [(2, 0), (4, 3)])
def test_optimizers_files_and_exchanged_norms_work(ranks, count, zero):
    ranks.run(count, ordinary_loop, zero)


def clipped_by_torch(**options):
    case = Case(net())
    pipe = sc.Pipeline(compiled(case, 2), microbatches=2, **options)
    saved = list(pipe.parameters())
    pipe.train_step(case.batch(0))
    pipe.eval_step(case.batch(1))
    lists = saved, tuple(saved), filter(lambda each: each.requires_grad, saved), case.model.parameters()
    for parameters in (pipe.parameters(), (each for each in pipe.parameters()), *lists):
        with pytest.raises(
            sc.StagecutError, match=r"test_slice_edits\.py.*another rank.*pipe\.clip_grad_norm_"
        ):
            nn.utils.clip_grad_norm_(parameters, 0.01)

    reference = net()
    reference_step(reference, split(case.batch(0), 2))
    for model in (case.model, reference):
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        for block in model.blocks:
            nn.utils.clip_grad_norm_(block.parameters(), 0.01)
        nn.utils.clip_grad_norm_(list(model.embed.parameters()), 0.01)
    assert_same(pipe.full_gradients(), gradients(reference))


def clipped_where_one_stage_trains():
    case, reference = Case(net()), net()
    for model in (case.model, reference):
        model.requires_grad_(False).head.requires_grad_()
    pipe = sc.Pipeline(compiled(case, 2), microbatches=2)
    saved = list(pipe.parameters())
    pipe.train_step(case.batch(0))
    reference_step(reference, split(case.batch(0), 2))
    for parameters in (saved, reference.parameters()):
        nn.utils.clip_grad_norm_(parameters, 0.01)
    assert_same(pipe.full_gradients(), gradients(reference))


def test_torchs_clipping_is_refused_across_stages_and_works_within_one(ranks):
    ranks.run(2, clipped_by_torch)
    ranks.run(4, functools.partial(clipped_by_torch, zero=2))
    ranks.run(2, clipped_where_one_stage_trains)
