"""A pytest plugin that shares out the tests, records each outcome at once, and stops a test that hangs."""

import itertools
import signal

import pytest

from bench.gpu_check.parts import claim, record
from tests import emulated_cuda

#: One hang must leave time for the other tests. The emulated device does a GPU's arithmetic on the CPU.
_GPU_SECONDS, _EMULATED_SECONDS = 150, 600


def pytest_collection_finish(session):
    for item in session.items:
        record(test=item.nodeid, outcome="not run")


def pytest_collectreport(report):
    if not report.passed:
        _record(report)


def pytest_runtestloop(session):
    own = (item for index, item in enumerate(session.items) if claim(f"test-{index}"))
    for item, following in itertools.pairwise(itertools.chain(own, [None])):
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
    return True


def pytest_runtest_logstart(nodeid):
    record(test=nodeid, outcome="unfinished")


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _record(report)


def _record(report):
    details = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    if report.failed and report.capstderr:
        details += f"\nstderr:\n{report.capstderr[-2000:]}"
    record(
        test=report.nodeid, outcome=report.outcome, details=details, seconds=getattr(report, "duration", 0)
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    seconds = _EMULATED_SECONDS if emulated_cuda.is_active() else _GPU_SECONDS
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"no result after {seconds} s"))
    signal.alarm(seconds)
    try:
        return (yield)
    finally:
        signal.alarm(0)
