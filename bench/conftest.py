import multiprocessing

import pytest

from bench import gates
from bench.settings import GATED

_LINES, _MEASURED = pytest.StashKey[list](), pytest.StashKey[dict]()

# Every run starts new ranks. They fork from one process that has done the slow imports.
multiprocessing.set_forkserver_preload(["bench.contenders", "bench.workloads", "torch._dynamo", "pytest"])


@pytest.fixture
def report(request):
    """`report(text)` adds a line to the figures that end the run."""
    lines = request.config.stash.setdefault(_LINES, [])

    def add(text):
        lines.append(f"{request.node.name}: {text}")
        # Shown at once with -s, so that a run which is cut short keeps its figures.
        print(lines[-1], flush=True)

    return add


@pytest.fixture
def gate(request):
    """`gate({row: value})` adds rows of `gates.GATES` to the summary, and fails if one is past its floor."""

    def check(measured):
        assert measured.keys() <= gates.GATES.keys(), "every row needs a floor and a target"
        request.config.stash.setdefault(_MEASURED, {}).update(measured)
        if GATED:
            gates.require_floors(measured)

    return check


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if lines := config.stash.get(_LINES, []):
        terminalreporter.section("figures")
        terminalreporter.line("\n".join(lines))
    if measured := config.stash.get(_MEASURED, {}):
        terminalreporter.section("gates" if GATED else "gates, which hold only at full size on CPUs")
        terminalreporter.line("\n".join(gates.table(measured, judged=GATED)))
