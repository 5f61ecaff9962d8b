"""Collective nodes on CUDA with NCCL."""

from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from tests.compiler.collectives import test_collectives as cases
from tests.gpu.test_counts import steady_step
from tests.support.layouts import Trial
from tests.support.plain import Stack, rows


def uneven_step():
    passes = [LeafFusion(), BlockGrouping(), cases.every_collective((3, 1), (5, 3)), StageAssignment(1)]
    trial = Trial(Stack(2), passes, rows()).train(rows(8), steps=1)
    return steady_step(trial.pipe, rows(8), rows(8, seed=1))


def test_uneven_collectives_match_and_take_no_sync(gpus):
    for counts in gpus.run(2, uneven_step):
        assert counts.syncs == 0, str(counts)
        # Forward and backward, in two blocks, for two microbatches.
        assert counts.collectives["all_to_all"] == 8


def test_ranks_draw_their_own_numbers_only_for_divided_values(gpus):
    first, second = gpus.run(2, cases.draws)
    assert [one == other for one, other in zip(first, second, strict=True)] == [False, False, True]
