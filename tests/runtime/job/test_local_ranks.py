import os

import pytest
import torch.distributed as dist

from stagecut import StagecutError
from stagecut.runtime.job.local_ranks import LocalRanks


def refuse_on_one():
    dist.barrier()
    if dist.get_rank():
        raise StagecutError("no")
    return "done"


def die():
    os._exit(3)


@pytest.fixture
def local(ranks):  # The pool decides what the fork server preloads.
    with LocalRanks("forkserver") as started:
        yield started


def test_results_and_failures_come_by_rank_and_no_process_stays(local):
    results, failures = local.run_once(2, refuse_on_one, on_gpus=False)
    assert results == {0: "done"}
    assert [(rank, type(each), str(each)) for rank, each in failures.items()] == [(1, StagecutError, "no")]
    assert not any(each.is_alive() for each in local.processes)


def test_a_rank_that_died_keeps_its_exit_code(local):
    assert local.run_once(1, die, on_gpus=False) == ({}, {0: None})
    assert local.processes[0].exitcode == 3
