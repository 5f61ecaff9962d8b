import inspect
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from stagecut.compiler.private.dispatch import FakeTensorMode
from stagecut.trainer import private
from tests.support.models import batch_for
from tests.trainer.jobs import causal, launched, padded_rows

HOOKS = [name for name, value in vars(private.TrainerHooks).items() if inspect.isfunction(value)]


@pytest.mark.parametrize("name", HOOKS)
def test_the_trainer_still_calls_each_overridden_method_with_the_same_arguments(name):
    ours, theirs = (
        inspect.signature(getattr(each, name)) for each in (private.TrainerHooks, transformers.Trainer)
    )
    assert list(ours.parameters) in (list(theirs.parameters), ["self", "args", "kwargs"])
    assert f"self.{name}(" in Path(inspect.getfile(transformers.Trainer)).read_text(encoding="utf-8")


@launched()
def test_the_trainers_own_batches_and_loss(tmp_path):
    args = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=3, use_cpu=True)
    trainer = transformers.Trainer(causal(), args)
    batch = private.collator_of(trainer)([row | {"unused": 1} for row in padded_rows(3)])
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert private.rows_per_replica(trainer) == 3
    assert (
        private.loss_alone(trainer, trainer.model, batch)
        == trainer.prediction_step(trainer.model, batch, True)[0]
    )
    with mock.patch.object(type(args), "n_gpu", 2):
        private.keep_to_one_gpu(args)
    assert args.n_gpu == 1


@pytest.mark.parametrize(
    "outputs", [("log_probs",), ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")]
)
def test_trls_head_keeps_its_values_and_has_their_shapes_on_fake_tensors(outputs):
    from trl.trainer import utils

    model, batch = causal(), batch_for("llama", padded=True)
    batch["score_ids"] = batch["input_ids"][..., None] if len(outputs) > 1 else None
    assert private.fix_head_shapes(model) == {}
    utils.add_fused_lm_head(model, temperature=0.7, outputs=outputs)
    assert {"_use_triton", "_ChunkedLogProbFunction"} <= set(model.forward.__code__.co_names)
    expected = model(**batch, fused_lm_head=True)
    keywords = private.fix_head_shapes(model)
    torch.testing.assert_close(dict(model(**batch, **keywords)), dict(expected), rtol=0, atol=0)
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = model(**batch, **keywords)
    kinds = [
        {key: (each.shape, each.dtype, each.requires_grad) for key, each in out.items()}
        for out in (fake, expected)
    ]
    assert kinds[0] == kinds[1]
