"""A microbatch's weight is what its cross-entropy divides by, also where no rehearsal reaches that."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import rows
from tests.support.research import Case, compiled, net, prediction

BATCH = rows()[0], torch.tensor([1, 7, 6, 7])


def loss_that_reads_first():
    settings, peaks = types.SimpleNamespace(ignored=-100), []

    def loss(output, microbatch):
        peaks.append(output.abs().max().item())
        return F.cross_entropy(output, microbatch[1], ignore_index=settings.ignored)

    return Case(net(forward=prediction), loss, lambda step: setattr(settings, "ignored", [-100, 1][step]))


def leaf_that_checks_its_loss(per=1):
    class Criterion(nn.Module):
        def forward(self, output, labels):
            loss = F.cross_entropy(output, labels.masked_fill(labels < self.level // per, -100))
            if loss.isnan():
                raise ValueError("diverged")
            return loss

    model = net(forward=lambda self, x, y: self.criterion(prediction(self, x, y), y), criterion=Criterion())
    return Case(model, edit=lambda step: setattr(model.criterion, "level", (1 + step) * per))


def labels_masked_by_a_tensor():
    banned = torch.zeros(1, dtype=torch.long)

    def loss(output, microbatch):
        return F.cross_entropy(output, microbatch[1].masked_fill(torch.isin(microbatch[1], banned), -100))

    return Case(net(forward=prediction), loss, banned.fill_)


def labels_from_an_array():
    table = np.arange(8)

    def forward(self, x, y):
        return F.cross_entropy(prediction(self, x, y), torch.from_numpy(table)[y])

    return Case(
        net(forward=forward), edit=lambda step: np.copyto(table, np.where(np.arange(8) == step, -100, 1))
    )


def pipeline_for(case):
    case.batch = lambda step: BATCH
    case.edit(0)
    return sc.Pipeline(compiled(case, 2), microbatches=2)


@pytest.mark.parametrize(
    "build",
    [loss_that_reads_first, leaf_that_checks_its_loss, labels_masked_by_a_tensor, labels_from_an_array],
)
def test_the_count_follows_an_edit(build):
    ours, reference = build(), build()
    pipe = pipeline_for(ours)
    for step in range(2):
        ours.edit(step), reference.edit(step)
        pipe.train_step(BATCH)
        reference_step(reference.model, split(BATCH, 1), loss=reference.loss)
        assert_same(pipe.full_gradients(), gradients(reference.model))


def test_a_stale_count_is_refused():
    case = leaf_that_checks_its_loss(per=1000)
    pipe = pipeline_for(case)
    pipe.train_step(BATCH)
    case.edit(1)
    with pytest.raises(sc.StagecutError, match=r"test_targets\.py:\d+\) counted other targets.*`targets=`"):
        pipe.train_step(BATCH)
