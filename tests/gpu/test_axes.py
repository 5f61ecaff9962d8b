"""Sharded weights and divided tokens, on CUDA with NCCL."""

import pytest

from tests.runtime.sharding import test_axes as cases
from tests.runtime.sharding.test_slices import norm_of_a_divided_3_and_a_replicated_4
from tests.support.oracle import assert_same


def test_gradients_match_and_copies_stay_identical(gpus):
    gpus.run(2, cases.trains, 1, 2, 1, 0, 4)
    gpus.run(4, cases.trains, 1, 2, 2, 3, 2)


def test_a_replicated_gradient_counts_once_in_the_norm(gpus):
    assert gpus.run(2, norm_of_a_divided_3_and_a_replicated_4, "cuda") == pytest.approx([5, 5])


def test_a_fused_weight_and_its_moments_return_in_order(gpus, tmp_path):
    saved = gpus.run(2, cases.saves_numbered_rows, tmp_path)[0]
    for rank, (rows, _, state) in enumerate(gpus.run(4, cases.loads_numbered_rows, tmp_path, 4)):
        assert rows == ([2 * rank, 2 * rank + 1, 8, 9, 10, 11],) * 2
        assert_same(state, saved)


def test_the_ranks_of_an_axis_share_their_dropout(gpus):
    first, same, other, its_copy = gpus.run(4, cases.dropout_and_refusals)
    assert first == same != other == its_copy
