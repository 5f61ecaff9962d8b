"""`make gpu-check` keeps what it has learnt when a part fails, crashes or hangs."""

import contextlib
import os
import time

import psutil
import pytest

from bench.gpu_check import report
from bench.gpu_check.__main__ import pytest_commands
from bench.gpu_check.parts import Part
from stagecut.testing import RankFailure

HANGS = """
import subprocess, sys, time
from bench.gpu_check.parts import record

def wait_for_a_peer():
    record(rank=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    time.sleep(600)

wait_for_a_peer()
"""

TESTS = """
import os, pytest

@pytest.mark.parametrize("index", range(20))
def test_passes(index):
    with open(__file__ + ".calls", "a") as calls:
        print(index, file=calls)

def test_fails():
    assert 1 + 1 == 3

def test_skips():
    pytest.skip("needs a second GPU")

def test_crashes():
    os.abort()
"""


def ran(folder, commands, seconds=120):
    part = Part("tests", commands)
    environment = os.environ | {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    part.run(folder, environment, time.monotonic() + seconds)
    return part


def rendered(tests):
    return report.render(Part("device", [], "passed"), tests, [Part("Llama", [])], is_emulated=False)


def test_a_part_that_hangs_is_ended_with_its_ranks_and_shows_where(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    part = ran(tmp_path, [["hangs"]], seconds=5)
    assert part.status == "timed out"
    assert "in wait_for_a_peer" in part.outputs[0]
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(part.records[0]["rank"]).status() == psutil.STATUS_ZOMBIE


def test_each_test_runs_once_and_every_outcome_is_reported(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_broken.py").write_text("import absent_package")
    text = rendered(ran(tmp_path, pytest_commands(sorted(tmp_path.glob("test_*.py")), download=False)))
    assert sorted(map(int, (tmp_path / "test_some.py.calls").read_text().split())) == list(range(20))
    assert text.startswith("# GPU check: NOT passed")
    assert "test_some.py | 0 | 1 | 1 | 20 | 1 |" in text
    for said in ("| Llama | not run |", "needs a second GPU", "assert 1 + 1 == 3", "absent_package"):
        assert said in text
    assert "in test_crashes" in text


def stall(seconds):
    time.sleep(seconds)


def test_a_rank_that_runs_out_of_time_shows_where(ranks):
    ranks.run(1, stall, 0)
    with pytest.raises(RankFailure, match=r"(?s)no result after 3 s.* in stall"):
        ranks.run(1, stall, 600, timeout=3)
