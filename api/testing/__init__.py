"""Helpers for testing models, passes and layouts."""

from stagecut.testing.benchmark import Contender, Timings, run_in_turns
from stagecut.testing.ranks import RankFailure, RankPool, run_on_ranks

__all__ = ["Contender", "RankFailure", "RankPool", "Timings", "run_in_turns", "run_on_ranks"]
