"""torch is imported late here, since tests/gpu may have to set up the emulated device before it."""

import contextlib
import importlib.util
import os
from collections import defaultdict
from pathlib import Path

import pytest

# They need a process in which torch sees GPUs: `pytest tests/gpu`.
collect_ignore = ["gpu"]

#: `make test-slow` runs these files and the downloads, and `make test` the rest.
SLOW = {
    "cli/plan/test_search.py",
    "cli/train/test_data.py",
    "cli/train/test_train.py",
    "cli/verify/test_verify.py",
    "compiler/plan/test_plan_page.py",
    "passes/context_parallel/test_context_parallel.py",
    "passes/context_parallel/test_models.py",
    "passes/tensor_parallel/test_blocks.py",
    "passes/tensor_parallel/test_tensor_parallel.py",
    "passes/tensor_parallel/test_vocabulary.py",
    "passes/test_compile_blocks.py",
    "passes/test_compile_users_code.py",
    "passes/test_expert_forms.py",
    "passes/test_expert_load.py",
    "passes/test_guide.py",
    "passes/test_recompute.py",
    "runtime/test_architectures.py",
    "runtime/test_images.py",
    "runtime/checkpoint/test_failures.py",
    "runtime/generation/test_generate.py",
    "runtime/generation/test_layouts.py",
    "runtime/job/test_failures.py",
    "runtime/programs/test_arguments.py",
    "runtime/programs/test_backward_state.py",
    "runtime/programs/test_call_surroundings.py",
    "runtime/programs/test_carried_tensors.py",
    "runtime/programs/test_far_readers.py",
    "runtime/programs/test_first_calls.py",
    "runtime/programs/test_handed_properties.py",
    "runtime/programs/test_hidden_readers.py",
    "runtime/programs/test_indirect_state.py",
    "runtime/programs/test_lent_settings.py",
    "runtime/programs/test_late_branches.py",
    "runtime/programs/test_masked_labels.py",
    "runtime/programs/test_other_pieces.py",
    "runtime/programs/test_research_code.py",
    "runtime/programs/test_research_properties.py",
    "runtime/programs/test_shared_tensors.py",
    "runtime/programs/test_side_places.py",
    "runtime/programs/test_tensors_as_numbers.py",
    "runtime/programs/test_thrown_away_runs.py",
    "runtime/programs/test_unforeseen.py",
    "runtime/programs/test_unrecorded_work.py",
    "runtime/sharding/test_all_axes.py",
    "runtime/sharding/test_axes.py",
    "runtime/sharding/test_users_code.py",
    "searching/test_search.py",
    "trainer/test_trainer.py",
    "trainer/test_trl.py",
    "test_docs.py",
    "test_examples.py",
    "test_gpu_check.py",
    "test_hosts.py",
    "test_sweep.py",
}

# `make gpu-check` runs on hosts that have only pytest.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--slice",
        metavar="COMMIT",
        help="of a test with over three cases, run the third that this hash selects",
    )


def pytest_configure():
    # With more ranks than cores, a woken Gloo thread displaces the one whose lock it then spins on.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection():
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(n, function, *args)` calls a module-level function on n Gloo ranks."""
    from stagecut.testing import RankPool

    with RankPool(preload=["tests.support.warm_up"]) as pool:
        yield pool


def pytest_itemcollected(item):
    in_slow_file = any(item.path == Path(__file__).parent / name for name in SLOW)
    if in_slow_file or item.get_closest_marker("download"):
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    if not (commit := config.getoption("slice")):
        return
    tests = defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    # The sweep takes a slice of its own.
    many = (cases for name, cases in tests.items() if len(cases) > 3 and "test_sweep.py" not in name)
    left_out = {item for cases in many for at, item in enumerate(cases) if (at + int(commit, 16)) % 3}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [each for each in items if each not in left_out]
