"""The gates can fail: on a planted slowdown, and on unequal work."""

import time

import pytest
import torch

from bench.contenders import slowed
from stagecut.compiler.errors import StagecutError
from stagecut.testing.benchmark import Contender, run_in_turns

NAP = 0.02


def even_and_slowed():
    even = Contender(lambda: time.sleep(NAP * torch.distributed.get_rank()))
    return {"even": even, "slowed": slowed(even, 4.0)}


def with_gradients(other):
    reference = {"a": torch.ones(3), "b": torch.ones(3)}
    return {"first": Contender(list, lambda: reference), "second": Contender(list, lambda: other)}


def test_a_planted_slowdown_trips_a_gate(benchmark):
    timings = run_in_turns(even_and_slowed, ranks=2, rounds=3)
    timings.record(benchmark, "slowed")
    assert benchmark.disabled or benchmark.stats["median"] == timings.median("slowed") >= 5 * NAP
    timings.require_speedup("even", over="slowed", at_least=1.0)
    with pytest.raises(AssertionError, match=r"slowed is 0\.\d+x as fast as even"):
        timings.require_speedup("slowed", over="even", at_least=1.0)


@pytest.mark.parametrize(
    "b", [torch.full((3,), 1.001), torch.ones(1), None], ids=["value", "shape", "missing"]
)
def test_unequal_gradients_fail_the_run(b):
    with pytest.raises(StagecutError, match="differ in 1 of 2 gradients, such as b"):
        run_in_turns(with_gradients, {"a": torch.ones(3), "b": b}, rounds=1)
