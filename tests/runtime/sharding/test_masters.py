"""Under bf16, only a weight that trains has an fp32 master."""

import warnings

import pytest
import torch

import stagecut as sc
from stagecut.runtime.sharding.shard import local_part
from tests.support.layouts import passes_for
from tests.support.oracle import assert_same
from tests.support.plain import Fp32Loss, rows

FROZEN = ("embed.", "blocks.3.")


def started(stages, zero, frozen_first):
    """Values that bf16 holds exactly, so that a master from the start has nothing more in it."""
    model = Fp32Loss().bfloat16().float()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not (frozen_first and name.startswith(FROZEN)))
    program = sc.compile(model, passes_for(stages), example=rows(1))
    pipe = sc.Pipeline(program, microbatches=2, zero=zero, precision="bf16")
    set_frozen(pipe, True)
    return pipe, torch.optim.AdamW(pipe.parameters(), lr=1e-3)


def set_frozen(pipe, frozen):
    for name, parameter in pipe.named_parameters():
        parameter.requires_grad_(not (frozen and name.startswith(FROZEN)))


def train(pipe, optimizer, steps=2):
    for step in range(steps):
        pipe.train_step(rows(seed=10 * step + pipe.data_rank))
        optimizer.step()
        optimizer.zero_grad()
    return pipe.full_state_dict()


def thaws_and_resumes(stages, zero, folder):
    lean, full = started(stages, zero, True), started(stages, zero, False)
    for name, parameter in lean[0].named_parameters():
        assert local_part(parameter).dtype == (torch.bfloat16 if name.startswith(FROZEN) else torch.float32)
    assert {each.dtype for each in full[0].parameters()} == {torch.float32}
    assert lean[0].plan.to_dict()["stages"][0]["memory"] != full[0].plan.to_dict()["stages"][0]["memory"]
    assert_same({name: each.float() for name, each in train(*lean).items()}, train(*full))
    for pipe, _ in (lean, full):
        set_frozen(pipe, False)
    assert_same(train(*lean), train(*full))

    lean[0].save(folder, lean[1])
    resumed = started(stages, zero, True)
    resumed[0].load(folder, resumed[1])
    set_frozen(resumed[0], False)
    expected = train(*lean)
    assert all(torch.equal(each, expected[name]) for name, each in train(*resumed).items())


@pytest.mark.parametrize(("world", "stages", "zero"), [(1, 2, 0), (2, 2, 0), (2, 1, 1), (2, 1, 2), (4, 2, 3)])
def test_a_frozen_weight_gets_its_master_when_it_thaws(ranks, tmp_path, world, stages, zero):
    ranks.run(world, thaws_and_resumes, stages, zero, tmp_path)


def resumes_without_optimizer_state(stages, zero, folder):
    saved, resumed = (started(stages, zero, True)[0] for _ in range(2))
    set_frozen(saved, False)
    expected = train(saved, torch.optim.SGD(saved.parameters(), lr=1e-3))
    saved.save(folder)
    resumed.load(folder)
    assert_same(resumed.full_state_dict(), expected)


@pytest.mark.parametrize(("world", "stages", "zero"), [(1, 2, 0), (2, 1, 3)])
def test_a_load_keeps_the_masters_of_a_run_that_saved_no_moments(ranks, tmp_path, world, stages, zero):
    ranks.run(world, resumes_without_optimizer_state, stages, zero, tmp_path)


def with_moving_average(frozen_first, update, steps=3):
    pipe, optimizer = started(1, 0, frozen_first)
    weights = dict(pipe.named_parameters())
    for _ in range(steps):
        train(pipe, optimizer, steps=1)
        update(weights["blocks.3.linear.weight"], weights["blocks.2.linear.weight"].data)
    return pipe.full_state_dict()


def in_place(teacher, student):
    teacher.data.mul_(0.99).add_(student, alpha=0.01)


def without_grad(teacher, student):
    with torch.no_grad():
        teacher.mul_(0.9999)


def by_assignment(teacher, student):
    teacher.data = 0.99 * teacher.data.float() + 0.01 * student


@pytest.mark.parametrize("update", [in_place, without_grad])
def test_a_frozen_weight_that_the_loop_writes_to_gets_a_master_and_a_warning(update):
    with pytest.warns(UserWarning, match=r"blocks\.3\.linear\.weight changes between steps.*after building"):
        weights = with_moving_average(True, update)
    assert weights["blocks.3.linear.weight"].dtype == torch.float32
    assert weights["blocks.3.linear.bias"].dtype == torch.bfloat16
    with warnings.catch_warnings(action="error"):
        with_moving_average(False, update)
        with_moving_average(True, lambda teacher, student: None)


def test_fp32_data_that_a_frozen_weight_is_given_becomes_its_master():
    actual, expected = (with_moving_average(first, by_assignment) for first in (True, False))
    assert_same({name: each.float() for name, each in actual.items()}, expected)
