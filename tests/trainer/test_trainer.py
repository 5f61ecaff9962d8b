from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from accelerate import skip_first_batches
from torch import nn
from transformers import TrainingArguments

import stagecut as sc
from stagecut.passes import (
    FusedLoss,
)
from tests.support.layouts import passes_for
from tests.support.oracle import assert_same
from tests.trainer.jobs import (
    ARGUMENTS,
    assert_same_outcome,
    causal,
    counted_runs,
    launched,
    outcome,
    padded_rows,
    weights_of,
)


def build(folder, options, kind=transformers.Trainer, model=None, arguments=None, **keywords):
    """Without `options`, the plain trainer."""
    args = TrainingArguments(folder, **ARGUMENTS | (arguments or {}))
    keywords = {"train_dataset": padded_rows(44), "eval_dataset": padded_rows(11, seed=1)} | keywords
    kind = sc.pipelined(kind) if options else kind
    return kind(model or causal(), args, **keywords, **options or {})


def accuracy(prediction):
    logits, labels = prediction
    hits = logits[:, :-1].argmax(-1) == labels[:, 1:]
    return {"rows": len(logits), "hits": hits.sum(), "first": np.abs(logits[:, 0]).mean()}


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and its last rows do not fill a batch for each replica."""

    def __iter__(self):
        return iter(padded_rows(11, seed=1))


def noisy(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"] + torch.randint_like(batch["input_ids"], 2)}


class DrawsOnOneRank(transformers.TrainerCallback):
    def on_log(self, args, state, control, **_):
        if state.is_world_process_zero:
            torch.rand(1)


@launched()
def usual_job(folder, options, saved):
    arguments = {"warmup_steps": 1, "lr_scheduler_type": "cosine", "eval_strategy": "epoch"}
    arguments |= {"include_num_input_tokens_seen": "non_padding", "activation_checkpointing": True}
    trainer = build(
        folder,
        options,
        model=transformers.AutoModelForCausalLM.from_pretrained(saved),
        arguments=arguments,
        compute_metrics=accuracy,
        eval_dataset=Stream(),
        data_collator=noisy,
        callbacks=[DrawsOnOneRank()],
    )
    trainer.train()
    trainer.compute_metrics = None
    trainer.evaluate(padded_rows(11))
    trainer.save_model()
    if options:
        loader = trainer.get_eval_dataloader()
        with trainer._as_replicas():
            (resumed,) = skip_first_batches(loader, 1)
        assert resumed["labels"].equal(list(loader)[1]["labels"])
    assert not options or "recompute" in str(trainer.pipeline.plan).lower()
    return outcome(trainer)


def test_two_replicas_train_evaluate_log_and_save_as_the_plain_trainer(ranks, tmp_path):
    options = {"passes": passes_for(2, extra=[FusedLoss()]), "microbatches": 3}
    causal().save_pretrained(saved := tmp_path / "model")
    usual = ranks.run(2, usual_job, tmp_path / "plain", None, saved)[0]
    assert_same_outcome(ranks.run(4, usual_job, tmp_path, options, saved), usual)
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), usual[0])


class Ranking(transformers.Trainer):
    """Its loss compares rows with each other, calls the model twice, and gathers over the replicas."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        own = super().compute_loss(model, dict(inputs))
        scores = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, 0, 5]
        others = self.accelerator.gather(scores.detach()).to(model.device)
        return own.nan_to_num() + (scores.sort().values[-1] - others.mean()).exp() * self.args.world_size


@launched()
def ranking_job(folder, options):
    rows = [row | {"labels": row["input_ids"]} for row in padded_rows(44)]
    model = causal()
    optimizers = torch.optim.SGD(model.named_parameters(), lr=0.1, momentum=0.9), None
    arguments = {"gradient_accumulation_steps": 1}
    trainer = build(folder, options, Ranking, model, arguments, train_dataset=rows, optimizers=optimizers)
    trainer.train()
    return outcome(trainer)


def test_a_subclass_has_its_own_loss_and_an_optimizer_that_was_built_first(ranks, tmp_path):
    options = {"passes": passes_for(2), "microbatches": 2, "zero": 2, "schedule": "zb1p"}
    expected = ranks.run(2, ranking_job, tmp_path, None)[0]
    assert_same_outcome(ranks.run(4, ranking_job, tmp_path, options), expected)


@launched()
def resumed_job(folder, options):
    def trained(resume):
        arguments = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
        arguments |= {"max_steps": 4, "gradient_accumulation_steps": 1, "bf16": True}
        trainer = build(folder, options, model=causal(attention_dropout=0.3), arguments=arguments)
        trainer.train(resume)
        return weights_of(trainer)

    unbroken, resumed = trained(None), trained(str(folder / "checkpoint-2"))
    assert all(resumed[name].equal(each) and each.dtype == torch.float32 for name, each in unbroken.items())
    assert not any(each.equal(unbroken[name]) for name, each in causal().state_dict().items())


def test_a_resumed_run_with_dropout_bf16_and_zero_is_the_unbroken_one(ranks, tmp_path):
    ranks.run(4, resumed_job, tmp_path, {"passes": passes_for(2), "zero": 1})


class SamplesOnOneRank(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            model.generate(torch.tensor([[3, 4]]), max_new_tokens=1)


@launched()
def lonely_job(folder):
    arguments = {"gradient_accumulation_steps": 1, "ddp_timeout": 60}
    trainer = build(folder, {"passes": passes_for(2)}, arguments=arguments, callbacks=[SamplesOnOneRank()])
    with pytest.raises(sc.StagecutError, match=r"rank 0 is in Pipeline\.generate"):
        trainer.train()
    with pytest.raises(sc.StagecutError, match=r"rank 0 is in Pipeline\.save_pretrained"):
        trainer.save_model() if trainer.is_world_process_zero() else trainer.accelerator.wait_for_everyone()


def test_a_rank_that_generates_or_saves_alone_is_told_so(ranks, tmp_path):
    ranks.run(2, lonely_job, tmp_path)


def alone(folder, kind=transformers.Trainer, make=causal, **keywords):
    """Compares one process with the plain trainer, and returns the pipeline's runs."""
    with launched():
        plain = build(folder / "plain", None, kind, make(), **keywords)
        plain.train()
        trainer = build(
            folder / "ours", {"passes": passes_for(2), "microbatches": 2}, kind, make(), **keywords
        )
        with counted_runs(trainer) as runs:
            trainer.train()
    assert_same_outcome([outcome(trainer)], outcome(plain))
    return runs


def test_the_models_own_loss_soon_takes_one_run_a_batch(tmp_path):
    runs = alone(tmp_path, arguments={"max_steps": 4})
    assert runs[-5:] == [True] * 5
    assert runs.count(True) == 8


class Changing(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        return loss if self.state.global_step < 2 else loss.square()


def test_a_wrong_forecast_is_made_good(tmp_path):
    assert alone(tmp_path, Changing)[-6:] == [True, True, True, True, False, True]


def test_label_smoothing_and_the_best_model(tmp_path):
    arguments = {"label_smoothing_factor": 0.1, "load_best_model_at_end": True, "greater_is_better": True}
    arguments |= {
        "eval_strategy": "steps",
        "save_strategy": "steps",
        "save_steps": 1,
        "save_only_model": True,
    }
    alone(tmp_path, arguments=arguments)


@pytest.mark.parametrize("saved_only_model", [False, True])
@launched()
def test_a_run_resumes_with_what_the_checkpoint_has(tmp_path, saved_only_model):
    def resumed(folder, options):
        arguments = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
        arguments |= {"save_only_model": saved_only_model, "load_best_model_at_end": True}
        build(folder, options, arguments=arguments).train()
        trainer = build(folder, options, arguments={"save_only_model": not saved_only_model})
        trainer.train(str(folder / "checkpoint-2"))
        return outcome(trainer)

    assert_same_outcome([resumed(tmp_path / "ours", {"passes": passes_for(2)})], resumed(tmp_path, None))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(32, 8)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(8, 32)

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        logits = self.head(hidden)
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def test_a_plain_module_weighs_its_microbatches_by_targets(tmp_path):
    rows = [row for row in padded_rows(44) if row["labels"].max() > 0]
    alone(tmp_path, make=Tagger, train_dataset=rows)


class Squared(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(input_ids=inputs["input_ids"]).logits.square().mean()


@launched()
def test_the_backward_pass_has_the_dropout_and_noise_of_the_forward(tmp_path):
    """Along the gradient, the loss with the same draws must change as the gradient says."""
    options = {"passes": passes_for(2), "microbatches": 4}
    model = causal(attention_dropout=0.5).double()
    trainer = build(tmp_path, options, Squared, model)
    batch, pipe = transformers.default_data_collator(padded_rows(4)), trainer.pipeline

    def loss():
        trainer.state.global_step = 1
        trainer.compute_loss(model, batch)
        trainer.state.global_step = 0
        return trainer.compute_loss(model, batch)

    before = loss()
    assert trainer.compute_loss(model, batch) != before
    trainer.accelerator.backward(before)
    slope = sum(each.grad.square().sum() for each in pipe.parameters())
    torch.optim.SGD(pipe.parameters(), lr=1e-3).step()
    assert ((before - loss()) / 1e-3).item() == pytest.approx(slope.item(), rel=1e-2)


def penalty(model, inputs):
    return model(**inputs).loss + model.lm_head.weight.square().sum()


def backbone(model, inputs):
    return model.model(inputs["input_ids"]).last_hidden_state.mean()


def edited(model, inputs):
    with mock.patch.object(nn.functional, "silu", torch.cos):
        logits = model(input_ids=inputs["input_ids"]).logits
    return logits.square().mean()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (penalty, "reads lm_head.weight outside"),
        (backbone, "model was called by itself"),
        (edited, "another output"),
    ],
)
def test_a_loss_that_a_pipeline_would_get_wrong_is_refused(tmp_path, loss, message):
    class Own(sc.Trainer):
        def compute_loss(self, model, inputs, **_):
            return loss(model, inputs)

    with launched(), pytest.raises(sc.StagecutError, match=message):
        build(tmp_path, {"passes": passes_for(2)}, Own).train()
