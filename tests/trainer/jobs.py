"""Tiny jobs that run on a plain trainer and on a pipeline. The oracle is the first, under DDP."""

import contextlib
import os
import warnings
from unittest import mock

import pytest
import torch

from tests.support.models import tiny
from tests.support.oracle import assert_same

#: Three steps of two batches, large enough to move every weight and to be clipped.
ARGUMENTS = {
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.03,
    "adam_epsilon": 1e-2,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
    "use_cpu": True,
    "disable_tqdm": True,
}
_TIMES = ("runtime", "per_second", "_time")


@contextlib.contextmanager
def launched():
    """What torchrun would set. With CI set, TRL sends no telemetry."""
    variables = {"CI": "1", "OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": os.environ.get("WORLD_SIZE", "1")}
    with mock.patch.dict(os.environ, variables), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        yield


def causal(name="llama", **config):
    return tiny(name, **{"num_hidden_layers": 2, "pad_token_id": 0, "eos_token_id": 1} | config)


def padded_rows(count, length=8, seed=0):
    """Rows with unequal numbers of targets, and some with none."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, 32, (count, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length, (count, 1), generator=generator)
    labels = tokens.masked_fill(~mask | (torch.arange(count) % 3 == 0)[:, None], -100)
    rows = zip(tokens, mask.long(), labels, strict=True)
    return [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows]


def weights_of(trainer):
    whole = trainer.pipeline.full_state_dict() if hasattr(trainer, "pipeline") else trainer.model.state_dict()
    return {name: each.clone() for name, each in whole.items()}


def outcome(trainer):
    logs = [
        {key: value for key, value in line.items() if not key.endswith(_TIMES)}
        for line in trainer.state.log_history
    ]
    return weights_of(trainer), logs


def assert_same_outcome(outcomes, expected):
    """Every rank's weights and logs."""
    assert any(line.get("grad_norm", 0) > 0.01 for line in expected[1])
    for weights, logs in outcomes:
        assert_same(weights, expected[0])
        assert len(logs) == len(expected[1])
        for line, wanted in zip(logs, expected[1], strict=True):
            assert line == pytest.approx(wanted, rel=1e-3, abs=1e-5)


@contextlib.contextmanager
def counted_runs(trainer):
    """Yields a list that gains, for each run of the pipeline, whether it had a backward pass."""
    pipe, runs = trainer.pipeline, []
    call = pipe._call

    def counting(what, share):
        runs.append(what.gradients is not None)
        return call(what, share)

    with mock.patch.object(pipe, "_call", counting):
        yield runs
