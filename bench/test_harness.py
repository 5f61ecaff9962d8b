"""The gates can fail: on a planted slowdown, and on unequal work."""

import time

import pytest
import torch

from bench.contenders import slowed
from bench.gates import FAILED, GATES, AtLeast, AtMost, require_floors, table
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


def test_the_threads_clock_leaves_out_waiting_and_sees_a_planted_slowdown():
    timings = run_in_turns(even_and_slowed, ranks=2, rounds=3, clock=time.thread_time)
    assert timings.median("even") < NAP / 4 < timings.median("slowed")


def test_a_row_fails_only_past_its_floor():
    for gate, values in [(AtLeast(1, 2, "x"), (2, 1, 0.9)), (AtMost(2, 1, "x"), (1, 2, 2.1))]:
        assert [gate.verdict(each) for each in values] == ["", "target missed", FAILED]
    assert all(gate.reaches(gate.target, gate.floor) for gate in GATES.values())
    at_floors = {name: gate.floor for name, gate in GATES.items()}
    require_floors(at_floors)
    assert len(table(at_floors)) == 2 + len(GATES)
    for name in GATES:
        with pytest.raises(AssertionError, match=FAILED):
            require_floors({**at_floors, name: float("nan")})


@pytest.mark.parametrize(
    "b", [torch.full((3,), 1.001), torch.ones(1), None], ids=["value", "shape", "missing"]
)
def test_unequal_gradients_fail_the_run(b):
    with pytest.raises(StagecutError, match="differ in 1 of 2 gradients, such as b"):
        run_in_turns(with_gradients, {"a": torch.ones(3), "b": b}, rounds=1)
