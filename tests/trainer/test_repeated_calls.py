"""A call runs twice on the pipeline, and nobody may be able to tell. Each case builds a `Job`."""

import contextlib
import functools
import io
import itertools
import random
import types
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.nn.utils import prune

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, Recompute, StageAssignment
from stagecut.trainer import later_writes
from tests.support.oracle import assert_same
from tests.support.plain import WIDTH, Stack, rows
from tests.support.research import net
from tests.trainer.jobs import ARGUMENTS, launched, weights_of

STEPS = 3


@dataclass
class Job:
    model: nn.Module
    #: Gets the model, the batch and the step's number.
    loss: Callable = lambda model, batch, step: model(**batch)["logits"].square().mean()
    #: Python state that must end as under the plain trainer, on the last stage.
    state: Callable = lambda model: None
    passes: tuple = ()


def forward(self, x, labels):
    logits = self.head(self.run(self.embed(x)))
    return {"loss": F.mse_loss(logits, labels), "logits": logits}


def model_with(run=None, block=None, in_blocks=dict, **attributes):
    model = net(run, block, forward, **attributes)
    del model.blocks[2:]
    for each in model.blocks:
        for name, value in in_blocks().items():
            setattr(each, name, value)
    return model


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def two_calls(before=lambda model: None, between=lambda model: None):
    def loss(model, batch, step):
        before(model)
        first = model(**batch)["logits"].square().mean()
        between(model)
        return first + model(x=batch["x"] / 2, labels=batch["labels"])["loss"]

    return loss


def reweighted(model, batch, step):
    return model(**batch)["loss"] * (1 if step < 2 else 0.25)


def counters_and_generators():
    def run(self, x):
        self.calls += 1
        print("glue", self.calls)
        x = Stack.run(self, x) * random.uniform(0.8, 1.2) * (1 + next(self.ticks) / 10)
        return Scaled.apply(x, self.draws.random() - self.calls / 4)

    def block(self, x, result):
        self.mean = (self.mean + result.detach().mean()) / 2
        self.seen += 1
        return result

    in_blocks = lambda: {"mean": torch.zeros(()), "seen": 0}  # noqa: E731
    model = model_with(
        run, block, in_blocks, calls=0, draws=np.random.default_rng(0), ticks=itertools.count()
    )
    last = model.blocks[1]
    return Job(model, two_calls(), lambda model: [model.calls, last.seen, round(last.mean.item(), 4)])


def block_prints_and_makes_an_object():
    def block(self, x, result):
        self.tally = self.tally or types.SimpleNamespace(calls=0)
        self.tally.calls += 1
        print("block", next(self.ticks))
        self.text.write(b"x")
        return result

    model = model_with(
        block=block, in_blocks=lambda: {"tally": None, "ticks": itertools.count(), "text": io.BytesIO()}
    )
    return Job(
        model, two_calls(), lambda model: (model.blocks[1].tally.calls, model.blocks[1].text.getvalue())
    )


def batch_norm_in_views_without_a_gradient():
    def loss(model, batch, step):
        logits, labels = model(**batch)["logits"], batch["labels"]
        detached = model(x=batch["x"] + 1, labels=labels)["logits"].detach()
        with torch.no_grad():
            other = model(x=batch["x"].mul_(2), labels=labels)["logits"]
        return F.mse_loss(logits, detached + other)

    block = lambda self, x, result: self.statistics(result)  # noqa: E731
    job = Job(model_with(None, block, lambda: {"statistics": nn.BatchNorm1d(WIDTH)}), loss)
    job.model.embed.weight.requires_grad_(False)  # Otherwise autograd would refuse the write to `x`.
    return job


def settings_for_one_call():
    def before(model):
        model.head.requires_grad_(False)
        model.factor, model.blocks[0].norm.eps = -1.0, 0.01
        hooks.append(model.blocks[1].register_forward_hook(lambda _, x, result: Scaled.apply(result, 3.0)))

    def between(model):
        model.head.requires_grad_(True)
        model.embed.bias.requires_grad_(not model.embed.bias.requires_grad)
        model.factor, model.blocks[0].norm.eps = 1.0, 1e-5
        hooks.pop().remove()

    hooks, run = [], lambda self, x: Scaled.apply(Stack.run(self, x), self.factor)
    return Job(model_with(run, factor=1.0), two_calls(before, between))


def hook_reads_and_writes_state():
    def block(self, x, result):
        def hook(gradient):
            self.norms.append(round(gradient.norm().item(), 4))
            return gradient * self.factor

        result.register_hook(hook)
        return result * self.factor

    def set_to(factor):
        return lambda model: [setattr(each, "factor", factor) for each in model.blocks]

    model = model_with(block=block, in_blocks=lambda: {"factor": 1.0, "norms": []})
    return Job(model, two_calls(set_to(0.5), set_to(1.5)), lambda model: model.blocks[1].norms)


def backward_and_zero_grad_in_the_loss():
    def loss(model, batch, step):
        model(**batch)["logits"].square().mean().backward()
        model.zero_grad()
        return model(**batch)["loss"]

    return Job(model_with(), loss)


def zero_grad_after_a_foreseen_call():
    def loss(model, batch, step):
        own = model(**batch)["loss"]
        model.head.zero_grad()
        return own

    return Job(model_with(), loss)


class WithPenalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, penalty, log):
        ctx.log = log
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.log.append(round(gradient.norm().item(), 4))
        return gradient, torch.ones(()), None


def backward_that_is_not_linear():
    def block(self, x, result):
        if not self.is_hooked:
            self.is_hooked = bool(self.linear.weight.register_hook(lambda gradient: gradient * 2))
        return WithPenalty.apply(result, result.square().mean(), self.log)

    model = model_with(block=block, in_blocks=lambda: {"is_hooked": False, "log": []})
    return Job(model, reweighted, lambda model: model.blocks[1].log)


def hook_that_comes_with_a_wrong_forecast():
    def loss(model, batch, step):
        if step == 2:
            model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
        own = reweighted(model, batch, step)
        model.embed.requires_grad_(step < 2)
        return own

    return Job(model_with(), loss)


def then(change, model=None, field="logits", zeroed=lambda model: ()):
    """The loss changes the model between the call and its backward pass."""

    def loss(model, batch, step):
        for each in zeroed(model):
            each.data.zero_()
        own = model(**batch)[field]
        with torch.no_grad():
            change(model, step)
        return own if field == "loss" else own.square().mean()

    return Job(model or model_with(), loss)


def changes_that_the_output_does_not_show():
    def block(self, x, result):
        return result + self.gain * (x + self.queue[0] + self.shift)

    def change(model, step):
        for each in model.blocks:
            each.queue[0] += 1
            each.shift += 1

    def in_blocks():
        gain, shift = (nn.Parameter(torch.zeros(WIDTH)) for _ in range(2))
        return {"gain": gain, "shift": shift, "queue": nn.Buffer(torch.zeros(1 << 16, WIDTH))}

    return then(change, model_with(None, block, in_blocks), zeroed=lambda it: [b.gain for b in it.blocks])


def changes_to_weights():
    model = model_with()
    return then(lambda *_: model.embed.bias.mul_(0.5), model)


def writes_that_only_the_backward_pass_sees():
    """Autograd has saved these tensors, and does not notice `.data`."""

    def change(model, step):
        model.head.weight.data *= 1 + step // 2
        model.scale.data *= 1 + step // 2

    run = lambda self, x: Stack.run(self, x) * self.scale  # noqa: E731
    return then(change, model_with(run, scale=nn.Buffer(torch.ones(WIDTH))), "loss")


def write_to_a_pruning_mask():
    prune.l1_unstructured((model := model_with()).head, "bias", 0.25)
    return then(lambda model, step: model.head.bias_mask.data[step].zero_(), model)


def gated(self, x):
    return x + F.linear(x, self.weight) * self.config.inner.gain * self.scaling["a"]


class Gated(nn.Linear):
    """As a library's module, whose settings no code of the user's names."""

    __module__ = nn.Linear.__module__
    forward = types.FunctionType(gated.__code__, vars(torch.nn.modules.linear))


def a_librarys_settings():
    def change(model, step):
        model.head.config.inner.gain += 1.0
        model.head.scaling["a"] += 1.0

    model = model_with(head=Gated(WIDTH, WIDTH))
    model.head.config = transformers.PreTrainedConfig(inner=transformers.PreTrainedConfig(gain=1.0))
    model.head.scaling = {"a": 1.0}
    return then(change, model, zeroed=lambda model: [model.head.weight])


def edits_of_gradients_through_data():
    def change(model, step):
        for weight, factor in ((model.head.weight, 0.0), (model.embed.weight, 0.5)):
            if weight.grad is not None:
                weight.grad.data.mul_(factor)

    return then(change, field="loss")


def late_zeroing_through_data():
    def loss(model, batch, step):
        for each in model.parameters():
            each.grad = torch.ones_like(each)
        own = model(**batch)["loss"]
        if step == 2:
            model.head.weight.grad.data.zero_()
        return own

    return Job(model_with(), loss)


def trainer_for(job, folder, **options):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return job.loss(model, inputs, self.state.global_step)

    arguments = {"max_steps": STEPS, "gradient_accumulation_steps": 1, "optim": "sgd", "learning_rate": 0.1}
    args = transformers.TrainingArguments(folder, **ARGUMENTS | arguments | {"max_grad_norm": 0})
    data = [{"x": x, "labels": y} for x, y in zip(*rows(4 * STEPS), strict=True)]
    trainer = (sc.pipelined(Own) if options else Own)(job.model, args, train_dataset=data, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def pipelined(job, folder, stages=2, **options):
    passes = [LeafFusion(), BlockGrouping(), *job.passes, StageAssignment(stages)]
    return trainer_for(job, folder, passes=passes, microbatches=1, **options)


@launched()
def trained(case, folder, make):
    trainer = make(job := case(), folder)
    with contextlib.redirect_stdout(io.StringIO()) as text:
        trainer.train()
    return weights_of(trainer), job.state(job.model), text.getvalue(), random.random()


@pytest.mark.parametrize(
    "case",
    [
        counters_and_generators,
        block_prints_and_makes_an_object,
        settings_for_one_call,
        hook_reads_and_writes_state,
        backward_and_zero_grad_in_the_loss,
        backward_that_is_not_linear,
        hook_that_comes_with_a_wrong_forecast,
        changes_that_the_output_does_not_show,
        writes_that_only_the_backward_pass_sees,
        write_to_a_pruning_mask,
        a_librarys_settings,
        edits_of_gradients_through_data,
        late_zeroing_through_data,
    ],
)
def test_weights_state_and_output_are_the_plain_trainers(tmp_path, case):
    (weights, *rest), (expected, *wanted) = (
        trained(case, tmp_path, each) for each in (pipelined, trainer_for)
    )
    assert_same(weights, expected)
    assert rest == wanted


def plus(term):
    return lambda model, batch, step: model(**batch)["loss"] + term(model)


def glue_keeps_a_term():
    def run(self, x):
        x = Stack.run(self, x)
        self.penalty = x.square().mean()
        return x

    return Job(model_with(run), plus(lambda model: model.penalty))


def own_backward_of_a_kept_term():
    job = glue_keeps_a_term()
    job.loss = plus(lambda model: model.penalty.backward() or 0)
    return job


def block_keeps_a_term():
    def block(self, x, result):
        self.penalty = result.square().mean()
        return result

    return Job(model_with(block=block), plus(lambda model: sum(each.penalty for each in model.blocks)))


def hook_keeps_features():
    model, features = model_with(), {}
    model.head.register_forward_hook(lambda _, x, result: features.update(head=result))
    return Job(model, plus(lambda _: features["head"].square().mean()))


def block_keeps_a_weight_for_the_loss():
    def block(self, x, result):
        self.spread = result.detach().std()
        return result

    model = model_with(block=block, in_blocks=lambda: {"spread": 1.0})
    return Job(model, lambda model, batch, step: model(**batch)["loss"] * model.blocks[0].spread)


def recomputed_block_and_its_hook_share_a_setting():
    job = hook_reads_and_writes_state()
    job.passes = (Recompute(),)
    return job


def recomputed_block_and_a_write_through_data():
    job = writes_that_only_the_backward_pass_sees()
    job.passes = (Recompute(),)
    return job


def late_branch_writes_to_a_weight():
    def block(self, x, result):
        self.seen += 1
        if result.isfinite().all() and self.seen == STEPS:
            with torch.no_grad():
                self.extra.mul_(0.9)
        return result + self.extra

    return Job(model_with(block=block, in_blocks=lambda: {"seen": 0, "extra": nn.Parameter(torch.ones(()))}))


@launched()
def refused(folder, cases):
    for case, message in cases:
        with pytest.raises(sc.StagecutError, match=message):
            pipelined(case(), folder).train()


def test_what_cannot_be_repeated_or_was_not_returned_is_refused(tmp_path):
    cases = [
        (own_backward_of_a_kept_term, r"reads penalty, which the model has kept \(.*repeated_calls.py:\d+\)"),
        (hook_keeps_features, "reads features, which the model has kept"),
        (recomputed_block_and_its_hook_share_a_setting, "factor has changed between"),
        (late_branch_writes_to_a_weight, r"writes to blocks\.\d\.extra"),
    ]
    refused(tmp_path, cases)


def test_a_write_that_the_repeat_cannot_take_back_is_refused(tmp_path, monkeypatch):
    refused(tmp_path, [(recomputed_block_and_a_write_through_data, "head.weight has changed.*`.data`")])
    monkeypatch.setattr(later_writes, "_ROOM", 0)
    refused(tmp_path, [(changes_that_the_output_does_not_show, r"blocks\.\d\.queue has changed.*no room")])
    # The model reads neither.
    model = model_with(bank=nn.Buffer(torch.zeros(1 << 19)), spare=nn.Linear(1, 1))
    with launched():
        pipelined(then(lambda it, _: (it.bank.add_(1), it.spare.bias.add_(1)), model), tmp_path).train()


def on_two_stages(folder, cases):
    kept = [(each, "reads penalty") for each in (glue_keeps_a_term, block_keeps_a_term)]
    refused(folder, [*kept, (block_keeps_a_weight_for_the_loss, "different losses.*spread")])
    return [trained(case, folder, pipelined)[0] for case in cases]


def test_two_ranks_refuse_and_train_alike(ranks, tmp_path):
    cases = [batch_norm_in_views_without_a_gradient, zero_grad_after_a_foreseen_call]
    for case, weights in zip(cases, ranks.run(2, on_two_stages, tmp_path, cases)[1], strict=True):
        assert_same(weights, trained(case, tmp_path, trainer_for)[0])


def with_shards(folder):
    (weights, *_), (expected, *_) = (
        trained(changes_to_weights, folder, make)
        for make in (functools.partial(pipelined, stages=1, zero=3), trainer_for)
    )
    assert_same(weights, expected)


def test_the_repeat_takes_back_a_write_to_a_shard(ranks, tmp_path):
    ranks.run(2, with_shards, tmp_path)


@launched()
def test_a_patch_of_the_classes_generate_applies_beneath_one_of_the_models(tmp_path):
    model, x = model_with(), rows()[0]
    type(model).generate = lambda self, x: x
    pipe = pipelined(Job(model), tmp_path).pipeline
    inner = model.generate
    model.generate = lambda x: inner(x) * 2
    type(model).generate = lambda self, x, again=True: inner(x + 1, False) if again else x + 2
    torch.testing.assert_close([model.generate(x), pipe.generate(x)], [(x + 3) * 2] * 2)
