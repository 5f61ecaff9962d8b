import multiprocessing

import pytest

_LINES = pytest.StashKey[list]()

# Every run starts new ranks. They fork from one process that has done the slow imports.
multiprocessing.set_forkserver_preload(["bench.contenders", "bench.workloads", "torch._dynamo", "pytest"])


@pytest.fixture
def report(request):
    """`report(text)` adds a line to the summary that ends the run."""
    lines = request.config.stash.setdefault(_LINES, [])

    def add(text):
        lines.append(f"{request.node.name}: {text}")
        # Shown at once with -s, so that a run which is cut short keeps its figures.
        print(lines[-1], flush=True)

    return add


def pytest_terminal_summary(terminalreporter, config):
    if lines := config.stash.get(_LINES, []):
        terminalreporter.section("figures")
        for line in lines:
            terminalreporter.line(line)
