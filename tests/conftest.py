"""torch is imported late here, since tests/gpu may have to set up the emulated device before it."""

import importlib.util

import pytest

# They need a process in which torch sees GPUs: `pytest tests/gpu`.
collect_ignore = ["gpu"]

# `make gpu-check` runs on hosts that have only pytest.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


def pytest_collection():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(n, function, *args)` calls a module-level function on n Gloo ranks."""
    from stagecut.testing import RankPool

    with RankPool(preload=["tests.support.warm_up"]) as pool:
        yield pool


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        pytest.skip("belongs in tests/gpu")
