"""What the model's Python does that no torch call shows: edits, swaps, identity, text and errors."""

import builtins
import collections
import contextlib
import io
import logging
import random
import re
import signal
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from stagecut.passes import Recompute
from tests.support.oracle import assert_same, gradients, reference_step, split
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction

HERE = r"test_unseen_by_torch\.py:\d+"


def sizes_edited_on_a_librarys_modules():
    def run(self, x):
        pooled = self.pool((x := Stack.run(self, x))[None])
        return x + pooled.sum() / pooled.shape[-1]

    def edit(step):
        model.pool[0].output_size, model.pool[1].scale_factor = 4 + (step > 0), 1.0 + (step > 1)

    model = net(run, pool=nn.Sequential(nn.AdaptiveAvgPool1d(4), nn.Upsample(scale_factor=1.0)))
    return Case(model, edit=edit, lowerings=3)


def children_that_forward_swaps():
    def run(self, x):
        self.calls += 1
        if self.calls == 2:
            self.blocks[2].dropout = nn.ReLU()
        block = self.blocks[3]
        block.linear, self.spare = self.spare, block.linear
        x = Stack.run(self, x)
        block.linear, self.spare = self.spare, block.linear
        return x

    torch.manual_seed(1)
    return Case(net(run, calls=0, spare=nn.Linear(WIDTH, WIDTH)), lowerings=4)


def tensors_compared_by_identity():
    def joined(new, old):
        return old if new is old else (new + old) / 2

    def run(self, x):
        for block in self.blocks:
            x = joined(block(x), x) * (1 if self.same(x) is x else 2)
        return x + (x.float() is x)

    return Case(net(run, same=nn.Identity()))


def gradients_switched_inside_checkpoints():
    def gated(block, x):
        with torch.no_grad() if block.is_frozen else contextlib.nullcontext():
            gate = x.sigmoid()
        return block(x) * gate

    def run(self, x):
        for place, block in enumerate(self.blocks):
            x = checkpoint(gated, block, x, use_reentrant=place % 2 == 0)
        return x

    def edit(step):
        for place, block in enumerate(model.blocks):
            block.is_frozen = place < step

    model = net(run)
    edit(0)
    return Case(model, edit=edit, lowerings=3)


def hook_that_begins_to_feed_the_loss():
    tap, model = types.SimpleNamespace(is_on=False, value=None), net(forward=prediction)

    def hook(module, arguments, result):
        if tap.is_on:
            tap.value = result

    def loss(output, microbatch):
        return error(output, microbatch) + (0 if tap.value is None else tap.value.square().mean())

    model.blocks[0].register_forward_hook(hook)
    return Case(model, loss, edit=lambda step: setattr(tap, "is_on", step > 0), lowerings=3)


def mask_that_varies_behind_a_module():
    def forward(self, x, y):
        chosen = prediction(self, x, y)[self.same(y > self.least)]
        return chosen.square().sum() / (1 + len(chosen))

    model = net(forward=forward, least=-9.0, same=nn.Identity())
    return Case(model, edit=lambda step: setattr(model, "least", (-9.0, -8.0, 0.0)[step]), lowerings=4)


def sizes_that_tensors_give():
    recent = collections.deque([1.0], maxlen=3)

    def forward(self, x, y):
        recent.append(random.random())
        left = (x := prediction(self, x, y)).tensor_split(y[:1].argmax(1), 1)[0]
        first = x[:, : torch.tensor(self.count)]
        return (left.sum() / (1 + left.shape[1]) + first.sum() / first.shape[1]) * torch.tensor(recent).mean()

    def batch(step):
        return rows()[0], torch.eye(WIDTH)[[2 + (step > 3)] * 4]

    model = net(forward=forward, count=1)
    return Case(model, edit=lambda step: setattr(model, "count", min(step + 1, 4)), batch=batch, lowerings=9)


def test_sizes_that_tensors_give():
    matches(sizes_that_tensors_give, 2, steps=5)


def loss_that_counts_for_the_glue():
    seen = {"tokens": 0}

    def loss(output, microbatch):
        seen["tokens"] += int(microbatch[1].isfinite().sum())
        return error(output, microbatch)

    model = net(lambda self, x: Stack.run(self, x) / (1 + seen["tokens"] / 50), forward=prediction)
    return Case(model, loss, state=lambda: seen)


def loss_that_reads_the_batch_and_later_aux():
    def block(self, x, result):
        self.aux = result.square().mean()
        return result

    def loss(output, microbatch):
        result = error(output, microbatch) / int(microbatch[1].isfinite().sum())
        return result + sum(each.aux for each in model.blocks) if model.is_warm else result

    model = net(block=block, forward=prediction, is_warm=False)
    return Case(model, loss, edit=lambda step: setattr(model, "is_warm", step > 0), lowerings=4)


def rank_that_values_decide():
    def forward(self, x, y):
        entries = len(x.relu().to_sparse().values())
        return Stack.forward(self, x, y) * (1 + (y[0] > 0).nonzero().squeeze().dim()) / entries

    def batch(step):
        return rows()[0], (torch.arange(WIDTH) < 2 - step % 2).float().repeat(4, 1)

    return Case(net(forward=forward), batch=batch, lowerings=5)


def operator_that_only_logs():
    seen = []

    @torch.library.custom_op(f"unseen_{id(seen)}::log", mutates_args=())
    def log(value: torch.Tensor) -> None:
        seen.append(value.sum().item())

    log.register_fake(lambda value: None)
    model = net(lambda self, x: [x := Stack.run(self, x), log(x.detach())][0])
    return Case(model, state=lambda: seen)


def spy_and_a_log_that_is_off():
    spy = mock.Mock()

    def run(self, x):
        spy(len(x))
        logging.getLogger("quiet").debug(f"{x}")
        return Stack.run(self, x)

    return Case(net(run), state=lambda: (len(spy.call_args_list), len(spy.mock_calls)))


def effects_of_recomputed_blocks():
    log, calls = [], torch.zeros(())

    class Initialised(Block):
        is_ready = False

        def forward(self, x):
            if not self.is_ready:
                self.linear.bias.data.sub_(x.detach().mean(0))
                self.is_ready = True
            log.append(len(x))
            calls.add_(1)
            return super().forward(x)

    model = net()
    model.blocks[3] = Initialised()
    return Case(model, passes=[Recompute()], state=lambda: (log, calls))


@pytest.mark.parametrize(
    "case",
    [
        sizes_edited_on_a_librarys_modules,
        children_that_forward_swaps,
        tensors_compared_by_identity,
        gradients_switched_inside_checkpoints,
        hook_that_begins_to_feed_the_loss,
        mask_that_varies_behind_a_module,
        loss_that_counts_for_the_glue,
        loss_that_reads_the_batch_and_later_aux,
        rank_that_values_decide,
        operator_that_only_logs,
        spy_and_a_log_that_is_off,
        effects_of_recomputed_blocks,
    ],
)
def test_two_stages(case):
    matches(case, 2, steps=3)


def number_that_the_loss_gets():
    def forward(self, x, y):
        self.calls += 1
        return prediction(self, x, y), 1 / self.calls

    return Case(net(forward=forward, calls=0), lambda output, batch: error(output[0], batch) * output[1])


def number_beside_the_loss():
    return Case(net(forward=lambda *given: {"loss": (loss := Stack.forward(*given)), "value": loss.item()}))


@pytest.mark.parametrize("case", [number_that_the_loss_gets, number_beside_the_loss])
def test_numbers_in_the_output_of_one_stage(case):
    matches(case, 1, steps=2)


def blocks_that_number_themselves():
    count = [0]

    def block(self, x, result):
        if not hasattr(self, "number"):
            self.number, count[0] = count[0], count[0] + 1
        return result / (1 + self.number)

    return Case(net(block=block), lowerings=3)


def test_a_first_call_that_counts_on_two_ranks(ranks):
    ranks.run(2, matches, blocks_that_number_themselves, 2, 2)


def through_data(labels):
    labels.data.masked_fill_(labels == 1, -100)
    return labels


def through_views(labels):
    for row in range(len(labels)):
        labels[row : row + 1].masked_fill_(labels[row] == 1, -100)
    return labels


TABLE = torch.tensor([0, -100, *range(2, WIDTH)])


@pytest.mark.parametrize("hide", [through_data, through_views, TABLE.__getitem__, None])
def test_targets_are_counted_as_the_loss_sees_them(hide):
    def forward(self, x, y):
        return self.criterion(prediction(self, x, y), hide(y.clone()) if hide else y)

    ours, reference = (net(forward=forward, criterion=nn.CrossEntropyLoss()) for _ in range(2))
    batch = rows()[0], torch.tensor([1, 7, 6, 7])
    pipe = sc.Pipeline(compiled(Case(ours, batch=lambda step: batch), 2), microbatches=2)
    if not hide:
        pipe.eval_step(batch), pipe.train_step(batch), pipe.zero_grad()
        ours.criterion.ignore_index = reference.criterion.ignore_index = 1
    pipe.train_step(batch)
    reference_step(reference, split(batch, 1))
    assert_same(pipe.full_gradients(), gradients(reference))


def mask_written_through_data(self, x, y):
    (mask := torch.ones_like(y)).data[y > 0] = 0
    return (mask * (prediction(self, x, y) - y) ** 2).sum() / mask.sum().item()


def test_a_guard_sees_a_write_through_data():
    matches(lambda: Case(net(forward=mask_written_through_data), lowerings=4), 2, steps=2)


def buffers_lent_to_a_call(self, x):
    lent = {"running_mean": torch.ones(WIDTH), "running_var": torch.ones(WIDTH) * 3}
    return torch.func.functional_call(self.norm, lent, Stack.run(self, x))


def hooks_that_talk(self, x):
    said = {}
    x.register_hook(lambda gradient: gradient + said["gradient"])
    (x := Stack.run(self, x)).register_hook(lambda gradient: said.update(gradient=gradient))
    return x


def printing():
    text = io.StringIO()

    def forward(self, x, y):
        print(y[0], f"{y[1]}", file=text)
        return Stack.forward(self, x, y)

    return Case(net(forward=forward), state=lambda: list(text.getvalue().encode()))


WHOLE = {
    "puts the buffer": lambda: Case(net(buffers_lent_to_a_call, norm=nn.BatchNorm1d(WIDTH).eval())),
    "hooks share said": lambda: Case(net(hooks_that_talk)),
    "prints a tensor": printing,
}


@pytest.mark.parametrize("cause", WHOLE)
def test_what_no_graph_can_hold_stays_whole(cause):
    matches(WHOLE[cause], 1, steps=2)
    with pytest.raises(sc.StagecutError, match=f"{re.escape(cause)}.*{HERE}"):
        compiled(WHOLE[cause](), 2)


def with_a_fallback(self, x):
    x = Stack.run(self, x)
    try:
        return x + torch.linalg.cholesky(x @ x.T - 99 * torch.eye(len(x))).mean()
    except RuntimeError:
        return x / 2


def test_an_error_that_the_model_catches_is_caught_on_one_stage():
    matches(lambda: Case(net(with_a_fallback)), 1, steps=1)


def is_large(tensor):
    """Lowering guesses that it is not."""
    return tensor.norm().item() > 1


def by_dtype(self, x):
    for block in self.blocks:
        x = block(x)
    return x.float() * x.dtype.itemsize


def by_identity(self, x):
    for block in self.blocks:
        new = block(x)
        x = x if new is x else new / 2
    return x


class Widening(Block):
    def forward(self, x):
        return x.double() if is_large(x) else x * 1


def with_another_dtype():
    model = net(by_dtype)
    model.blocks[3] = Widening()
    return model


LATE = {
    "may catch an error": lambda: net(with_a_fallback),
    "another dtype": with_another_dtype,
    "its own argument": lambda: net(by_identity, lambda self, x, result: x if is_large(x) else result),
    "drew from random": lambda: net(block=lambda self, x, y: y * random.random() if is_large(x) else y),
}


@pytest.mark.parametrize("cause", LATE)
def test_what_only_a_step_shows_is_refused(cause):
    pipe = sc.Pipeline(compiled(Case(LATE[cause]()), 2), microbatches=2)
    with pytest.raises(sc.StagecutError, match=f"{cause}.*{HERE}"):
        pipe.train_step(rows())


def test_a_print_that_begins_later_shows_values():
    def run(self, x):
        if self.is_verbose:
            print(x, file=text)
        return Stack.run(self, x)

    model, text = net(run, is_verbose=False), io.StringIO()
    pipe = sc.Pipeline(compiled(Case(model), 1), microbatches=1)
    pipe.train_step(rows())
    model.is_verbose = True
    pipe.train_step(rows())
    assert text.getvalue() == f"{F.linear(rows()[0], model.embed.weight, model.embed.bias)}\n"


def test_state_in_the_builtins_is_put_back(monkeypatch):
    def run(self, x):
        RUN.calls += 1  # noqa: F821
        return Stack.run(self, x)

    monkeypatch.setattr(builtins, "RUN", state := types.SimpleNamespace(calls=0), raising=False)
    sc.Pipeline(compiled(Case(net(run)), 2), microbatches=2).train_step(rows())
    assert state.calls == 2


def test_what_a_signals_handler_sets_stays():
    model = net(lambda self, x: signal.raise_signal(signal.SIGUSR1) or Stack.run(self, x), signals=0)

    class Handler:
        def __call__(self, *given):
            model.signals += 1

    before = signal.signal(signal.SIGUSR1, Handler())
    try:
        pipe = sc.Pipeline(compiled(Case(model), 2), microbatches=1)
        assert model.signals
        pipe.train_step(rows())
        model.signals = 0
        pipe.train_step(rows())
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert model.signals == 1
