import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import stagecut as sc
from stagecut.passes import FusedLoss
from stagecut.passes.fused_loss.chunked_loss import ChunkedLoss
from stagecut.testing import check_pass
from tests.support.layouts import Trial, passes_for
from tests.support.models import batch_for, tiny


@pytest.mark.parametrize(
    ("name", "options"),
    [("gpt2", {}), ("bert", {}), ("t5", {}), ("gemma3_text", {"final_logit_softcapping": 0.1})],
)
def test_gradients_and_logits_are_the_models(name, options):
    batch = batch_for(name, padded=True)
    trial = Trial(tiny(name, **options), passes_for(2, extra=[FusedLoss(5)]), batch)
    assert "7 chunks" in str(trial.pipe.plan)
    trial.step(batch)
    expected = trial.reference.eval()(**batch)
    torch.testing.assert_close(trial.pipe(batch).logits, expected.logits, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(trial.pipe.eval_step(batch), expected.loss, rtol=1e-4, atol=1e-6)


def train_sharded():
    batch = batch_for("gpt2")
    trial = Trial(tiny("gpt2"), passes_for(1, extra=[FusedLoss(5)]), batch, zero=3)
    trial.train(batch, batch_for("gpt2", 2, 2), steps=2)
    assert trial.pipe(batch).logits.shape == (4, 8, 64)


def test_with_zero3_and_a_tied_head(ranks):
    ranks.run(2, train_sharded)


CLASSES = 11
BATCH = (torch.linspace(-1, 1, 48).view(2, 6, 4), torch.arange(12).view(2, 6) % CLASSES)


def classifier():
    return nn.Sequential(nn.Linear(4, 3), nn.Linear(3, CLASSES))


def flat(logits, labels, **options):
    return cross_entropy(logits.reshape(-1, CLASSES), labels.flatten(), **options)


@pytest.mark.parametrize(
    ("loss", "note"),
    [
        (lambda z, y: cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten(), ignore_index=3), "4 chunks"),
        (lambda z, y: cross_entropy((z / 2).transpose(1, 2), y, reduction="sum"), "4 chunks"),
        (lambda z, y: cross_entropy(z[:, -1, :], y[:, 0]), "one chunk"),
        (lambda z, y: cross_entropy(z[..., :7].flatten(0, 1), y.flatten() % 7), "go through getitem"),
        (lambda z, y: cross_entropy(z[:, 0, :7, ...], y[:, 0] % 7), "go through getitem"),
        (lambda z, y: cross_entropy(z[:, 0, ...], y[:, 0]), "one chunk"),
        (lambda z, y: (torch.sum(input=z), flat(z, y))[1], "sum also reads"),
        (lambda z, y: cross_entropy(z.flatten(0, 1), y.flatten(), label_smoothing=0.1), "label_smoothing"),
        (lambda z, y: cross_entropy(z.flatten(0, 1), y.flatten()) + z.mean(), "mean also reads the logits"),
        (lambda z, y: cross_entropy(z.flatten(0, 1), y.flatten()) * y.sum().item(), "cannot be opened"),
        (lambda z, y: z.square().mean(), "no cross_entropy"),
    ],
)
def test_it_applies_only_where_exact_and_says_so(loss, note):
    program = check_pass(
        classifier(), FusedLoss(), BATCH, loss=lambda z, batch: loss(z, batch[1]), loss_keys=[1]
    )
    assert note in " ".join(program.plan.to_dict()["notes"])


def test_a_metric_or_a_hook_that_takes_the_logits_gets_them():
    def step(model, **options):
        passes, loss = passes_for(1, extra=[FusedLoss()]), lambda z, batch: flat(z, batch[1])
        program = sc.compile(model, passes, example=BATCH, loss=loss, loss_keys=[1], **options)
        pipe = sc.Pipeline(program, microbatches=1)
        pipe.train_step(BATCH)
        return pipe

    model, seen = classifier(), []
    logits = model(BATCH[0])
    pipe = step(copy.deepcopy(model), metrics=lambda z, batch: {"logits": z})
    torch.testing.assert_close(pipe.metrics["logits"], logits)
    model.register_forward_hook(lambda module, args, output: seen.append(output))
    step(model)
    torch.testing.assert_close(seen[-1], logits)


def test_a_write_to_the_heads_input_after_the_head_is_not_seen_by_the_loss():
    class Overwriting(nn.Sequential):
        def forward(self, x, y):
            logits = self[1](hidden := self[0](x))
            if not torch.is_grad_enabled():
                hidden.mul_(3)
            return flat(logits, y)

    model = Overwriting(*classifier())
    expected = model(*BATCH)
    pipe = sc.Pipeline(sc.compile(model, passes_for(1, extra=[FusedLoss()]), example=BATCH))
    torch.testing.assert_close(pipe.eval_step(BATCH), expected)


def test_no_whole_logits_and_no_extra_product():
    class Watch(TorchDispatchMode):
        rows = work = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (CLASSES,):
                self.rows = max(self.rows, result.numel() // CLASSES)
            if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
                self.work += result.numel() * args[-1].shape[0]
            return result

    def watched(*extra):
        passes, loss = passes_for(1, extra=extra), lambda z, batch: flat(z, batch[1])
        pipe = Trial(classifier(), passes, BATCH, loss=loss, loss_keys=[1], microbatches=1).pipe
        pipe.train_step(BATCH)
        with Watch() as watch:
            pipe.train_step(BATCH)
        return watch

    plain, fused = watched(), watched(FusedLoss())
    assert (plain.rows, fused.rows, fused.work) == (12, 3, plain.work)


def test_a_head_that_a_patch_of_torch_changes_is_left_as_it_is(monkeypatch):
    linear = torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, weight, bias: linear(x, weight.sign(), bias))
    program = sc.compile(
        classifier(),
        passes_for(1, extra=[FusedLoss(5)]),
        example=BATCH,
        loss=lambda logits, microbatch: flat(logits, microbatch[1]),
        loss_keys=[1],
    )
    assert "a patch of torch" in str(program.plan)


def test_a_second_backward_through_it_is_refused():
    head, hidden = nn.Linear(3, CLASSES), torch.randn(4, 3, requires_grad=True)
    loss = ChunkedLoss((), -100, "mean", torch.float32, 2)(head, hidden, torch.arange(4))
    torch.autograd.grad(loss, hidden, retain_graph=True)
    with pytest.raises(sc.StagecutError, match="differentiated twice"):
        loss.backward()
