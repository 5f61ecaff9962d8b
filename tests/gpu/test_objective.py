"""What a step's loss is, and the tensors that need care between ranks, on NCCL."""

import pytest
import torch

from stagecut.testing import count_step
from tests.runtime.step.test_unusual_tensors import Spectral, real
from tests.support.models import batch_for, tiny
from tests.support.oracle import assert_same, gradients
from tests.support.plain import rows
from tests.support.tagging import Tagger, own_rows, start, tagged, with_count


def weigh_on_the_host(stages):
    padded = with_count(batch_for("llama", rows=8, padded=True), 100)
    for model, batch in [(Tagger(), tagged()), (tiny("llama", num_hidden_layers=2), padded)]:
        pipe, reference = start(model, batch, stages)
        pipe.train_step(own_rows(pipe, batch))
        output = reference(**batch)
        (output[1] if isinstance(output, tuple) else output.loss).backward()
        assert_same(pipe.full_gradients(), gradients(reference))
        assert count_step(pipe, own_rows(pipe, batch)).sync_sources == ()


@pytest.mark.parametrize("stages", [1, 2])
def test_targets_and_item_counts_are_right_and_cost_no_sync(gpus, stages):
    gpus.run(2, weigh_on_the_host, stages)


def conjugate(stages):
    pipe, reference = start(Spectral(), rows(), stages)
    pipe.train_step(rows())
    reference(*rows()).backward()
    torch.testing.assert_close(real(pipe.full_gradients()), real(gradients(reference)), check_device=False)


@pytest.mark.parametrize("stages", [1, 2])
def test_conjugated_values_reach_other_ranks(gpus, stages):
    gpus.run(2, conjugate, stages)
