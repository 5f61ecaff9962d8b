"""`sc.Trainer` on NCCL ranks, against transformers' own on one GPU."""

import pytest
import transformers

import stagecut as sc
from tests.support.layouts import passes_for
from tests.trainer.jobs import ARGUMENTS, assert_same_outcome, causal, launched, outcome, padded_rows

pytest.importorskip("accelerate", reason="a trainer needs accelerate")


@launched()
def job(folder, bf16, options):
    arguments = transformers.TrainingArguments(folder, **ARGUMENTS | {"use_cpu": False, "bf16": bf16})
    kind = sc.Trainer if options else transformers.Trainer
    trainer = kind(causal(), arguments, train_dataset=padded_rows(24), **options)
    trainer.train()
    weights, logs = outcome(trainer)
    return {name: each.cpu() for name, each in weights.items()}, logs


def test_two_stages_train_as_the_plain_trainer_in_fp32_and_nearly_so_in_bf16(gpus, tmp_path):
    (plain,) = gpus.run(1, job, tmp_path, False, {})
    options = {"passes": passes_for(2), "microbatches": 2}
    assert_same_outcome(gpus.run(2, job, tmp_path, False, options), plain)
    for _, logs in gpus.run(2, job, tmp_path, True, options):
        assert logs[:3] == [pytest.approx(line, rel=0.02) for line in plain[1][:3]]
