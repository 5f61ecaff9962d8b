"""The same promises on CUDA and NCCL. They skip without a GPU, and use every GPU that a test can."""

import pytest
import torch
import torch.distributed as dist

from stagecut.compiler.schedules import SCHEDULES
from tests.support.layouts import Trial, passes_for
from tests.support.models import DENSE, MOE, batch_for, tiny
from tests.support.oracle import assert_same, gradients, reference_step, split


def on_gpus(name, stages, degree=None, **options):
    torch.backends.cudnn.allow_tf32 = False
    trial = Trial(tiny(name), passes_for(stages, degree), device="cuda", **options)
    pipe = trial.pipe
    assert pipe.device.index == (dist.get_rank() if dist.is_initialized() else 0)
    batches = [batch_for(name, seed=seed, padded=True) for seed in range(pipe.data_size)]
    pipe.train_step(batches[pipe.data_rank])
    parts = [
        {key: value.to(pipe.device) for key, value in part.items()}
        for each in batches
        for part in split(each, 2)
    ]
    reference_step(trial.reference.to(pipe.device), parts)
    assert_same(pipe.full_gradients(), gradients(trial.reference))
    assert {parameter.device for parameter in pipe.parameters()} == {pipe.device}
    torch.optim.AdamW(pipe.parameters()).step()


@pytest.mark.parametrize("name", DENSE + MOE)
def test_all_stages_on_one_gpu(gpus, name):
    gpus.run(1, on_gpus, name, 2)


def across(count, gpus, *args, **options):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    gpus.run(count, with_options, args, options)


def with_options(args, options):
    on_gpus(*args, **options)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_over_nccl(gpus, schedule):
    across(2, gpus, "t5", 2, schedule=schedule)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("stages", [1, 2])
def test_experts_and_zero_over_nccl(gpus, stages, zero):
    across(2 * stages, gpus, "mixtral", stages, 2, zero=zero)
