"""Helpers for testing models, passes and layouts."""

from stagecut.testing.benchmark import Contender, Timings, run_in_turns
from stagecut.testing.counts import StepCounts, count_step
from stagecut.testing.models import example_batch, shrink_config, turn_off_dropout
from stagecut.testing.passes import check_pass
from stagecut.testing.ranks import RankFailure, RankPool, run_on_ranks

__all__ = [
    "Contender",
    "RankFailure",
    "RankPool",
    "StepCounts",
    "Timings",
    "check_pass",
    "count_step",
    "example_batch",
    "run_in_turns",
    "run_on_ranks",
    "shrink_config",
    "turn_off_dropout",
]
