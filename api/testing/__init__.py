"""Helpers for testing models, passes and layouts."""

from stagecut.testing.ranks import RankFailure, RankPool, run_on_ranks

__all__ = ["RankFailure", "RankPool", "run_on_ranks"]
