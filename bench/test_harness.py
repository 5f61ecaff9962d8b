"""The gates can fail: on a planted slowdown, and on unequal work."""

import re
import time
from pathlib import Path

import pytest
import torch

from bench.contenders import slowed
from bench.gates import ABSENT, FAILED, GATES, MISSED, AtLeast, AtMost, require_floors, table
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
        assert [gate.verdict(each) for each in values] == ["", MISSED, FAILED]
    assert AtLeast(floor=2, target=1, unit="x").verdict(1.5) == FAILED
    at_floors = {name: gate.floor for name, gate in GATES.items()}
    require_floors(at_floors)
    for name in GATES:
        with pytest.raises(AssertionError, match=FAILED):
            require_floors({**at_floors, name: float("nan")})


def cells_by_row(lines):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    return {name: cells for name, *cells in rows if name in GATES and len(cells) > 1}


def test_the_docs_show_every_floor_target_and_miss():
    page = Path(__file__).parents[1] / "docs" / "benchmarks.md"
    documented, expected = cells_by_row(page.read_text().splitlines()), cells_by_row(table({}))
    assert list(documented) == list(GATES)
    for name, (figure, *bounds, verdict) in documented.items():
        assert bounds == expected[name][1:3], name
        if figure != ABSENT:
            value, gate = float(re.match(r"[-+.\de]+", figure)[0]), GATES[name]
            # A narrow miss may have been rounded onto its target.
            assert verdict == gate.verdict(value) or (verdict == MISSED and value == gate.target), name


@pytest.mark.parametrize(
    "b", [torch.full((3,), 1.001), torch.ones(1), None], ids=["value", "shape", "missing"]
)
def test_unequal_gradients_fail_the_run(b):
    with pytest.raises(StagecutError, match="differ in 1 of 2 gradients, such as b"):
        run_in_turns(with_gradients, {"a": torch.ones(3), "b": b}, rounds=1)
