"""These tests run on real GPUs with a GPU build of torch, and on the emulated device with a CPU build."""

import functools
import os
from pathlib import Path

import pytest

from tests import emulated_cuda

if emulated_cuda.is_possible():
    emulated_cuda.activate()
# cuDNN and cuBLAS would otherwise be free to round fp32 inputs to 10 bits.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


def pytest_configure():
    import torch

    if not torch.cuda.is_available():
        raise pytest.UsageError(
            "torch sees no GPU. Run tests/gpu on a host with one, or with the CPU build of torch and "
            "CUDA_VISIBLE_DEVICES unset, which emulates some."
        )


def pytest_report_header():
    import torch

    if emulated_cuda.is_active():
        return f"device: {torch.cuda.device_count()} EMULATED CUDA devices on the CPU, no GPU"
    return f"device: {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"


def pytest_collection_modifyitems(items):
    if any(Path(__file__).parent not in item.path.parents for item in items):
        raise pytest.UsageError(
            "Run tests/gpu in a pytest process of its own: the other tests expect no GPU."
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulated") and not emulated_cuda.is_active():
        pytest.skip("needs the emulated device")


@pytest.fixture(scope="session")
def gpus():
    """`gpus.run(n, function, *args)` calls a module-level function on n NCCL ranks, each with its GPU set."""
    from stagecut.testing import RankPool

    with RankPool(preload=["tests.support.warm_up"], device="cuda") as pool:
        if not emulated_cuda.is_active():
            # A hang must leave `make gpu-check` time for the other tests.
            pool.run = functools.partial(pool.run, timeout=90)
        yield pool
