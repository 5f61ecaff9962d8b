"""Under bf16, only a weight that trains has an fp32 master."""

import pytest
import torch

import stagecut as sc
from stagecut.runtime.sharding.shard import local_part
from tests.support.layouts import passes_for
from tests.support.oracle import assert_same
from tests.support.plain import Stack, rows

FROZEN = ("embed.", "blocks.3.")


def started(stages, zero, frozen_first):
    """Values that bf16 holds exactly, so that a master from the start has nothing more in it."""
    model = Stack().bfloat16().float()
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
