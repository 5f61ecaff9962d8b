import pytest
import torch
from hypothesis import settings

from stagecut.testing import RankPool

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(n, function, *args)` calls a module-level function on n Gloo ranks."""
    with RankPool(preload=["tests.support.warm_up"]) as pool:
        yield pool


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
