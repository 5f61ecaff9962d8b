"""Writes that no kernel on a fake tensor shows, and code that is idle when it is lowered."""

import contextlib
import functools
import io
import threading
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction

HERE = r"test_quiet_writes\.py:\d+"


def statistics_of_a_cumulative_norm():
    def forward(self, x, y):
        self.norm(y)  # Fake tensors cannot run it.
        centred = y - self.norm.running_mean
        return F.mse_loss(prediction(self, x, y), centred)

    return Case(net(forward=forward, norm=nn.BatchNorm1d(WIDTH, momentum=None)))


def write_and_hook_in_a_module_that_needs_real_tensors():
    class Halving(nn.Module):
        def forward(self, x, mask):
            x.data_ptr()
            x.register_hook(lambda gradient: gradient * 2)
            return x * mask.mul_(0.5)

    def run(self, x):
        x = self.halving(self.blocks[0](x), mask := torch.ones(WIDTH))
        return self.blocks[3](self.blocks[2](self.blocks[1](x))) * mask

    return Case(net(run, halving=Halving()))


class Binary(nn.Linear):
    def forward(self, x):
        x.data = x.data.sign()
        return super().forward(x)


def new_data_for_the_batch():
    def forward(self, x, y):
        before = x.clone()
        return F.mse_loss(prediction(self, x, y), x + before)

    return Case(net(forward=forward, embed=Binary(WIDTH, WIDTH)))


def new_data_for_what_the_block_before_has_saved():
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.tap = Binary(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            return (x := self.linear(x)), self.tap(x).square().mean()

    class Net(Stack):
        def forward(self, x, y):
            x, total = self.embed(x), 0
            for block in self.blocks:
                x, term = block(x)
                total = total + term
            return F.mse_loss(self.head(x), y) + total

    return Case(Net(block=Tapped))


def seeded(build):
    """For a case that makes a layer before `net` has seeded torch."""
    torch.manual_seed(1)
    return build()


class Body(nn.Sequential):
    def forward(self, x, scale=1.0):
        return super().forward(x) * scale


def with_body():
    model = net(lambda self, x: self.blocks(x))
    model.blocks = Body(*model.blocks)
    return model


def keywords_that_a_hook_adds_later():
    model, extra = with_body(), {}
    model.blocks.register_forward_pre_hook(lambda _, args, kwargs: kwargs.update(extra), with_kwargs=True)
    return Case(model, edit=lambda step: extra.update({"scale": 2.0} if step else {}))


def result_that_a_hook_patches_later():
    model, patches = with_body(), {}
    model.blocks.register_forward_hook(lambda *_: patches.get("result"))
    return Case(
        model, edit=lambda step: patches.update({"result": torch.ones(2, WIDTH)} if step == 2 else {})
    )


def view_that_is_made_without_gradients():
    def run(self, x):
        with torch.no_grad():
            first = x[:, :1]
        return Stack.run(self, x) * first

    return Case(net(run))


def gradients_that_a_plain_call_switches_off():
    def run(self, x):
        self.calls += 1
        x = self.blocks[0](x)
        torch.set_grad_enabled(self.calls != 3)
        inner = self.blocks[2](self.blocks[1](x))
        torch.set_grad_enabled(True)
        return self.blocks[3](inner + x)

    return Case(net(run, calls=0))


def forces_from_a_tensor_of_the_batch():
    class Forces(nn.Linear):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).tanh().sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    def forward(self, x, y):
        return F.mse_loss(prediction(self, self.forces(x), y), x.detach())

    return Case(net(forward=forward, forces=Forces(WIDTH, WIDTH)))


def long_list_of_prototypes():
    def run(self, x):
        self.calls += 1
        self.prototypes[self.calls % 3].lerp_(x.detach().mean(0), 0.5)
        return Stack.run(self, x)

    model = net(run, calls=0, prototypes=[torch.zeros(WIDTH) for _ in range(100)])
    return Case(model, state=lambda: model.prototypes[:3])


def later_blocks_inside(scope, block, **options):
    def run(self, x):
        x = self.blocks[0](x)
        with scope():
            return self.blocks[3](self.blocks[2](self.blocks[1](x)))

    return Case(net(run, block), **options)


def blocks_that_ask_for_anomaly_mode():
    return later_blocks_inside(
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda self, x, result: result / 2 if torch.is_anomaly_enabled() else result,
    )


def blocks_that_ask_for_a_lock():
    lock = threading.Lock()
    return later_blocks_inside(lambda: lock, lambda self, x, result: result / 2 if lock.locked() else result)


def blocks_whose_output_is_redirected():
    text = io.StringIO()
    return later_blocks_inside(
        lambda: contextlib.redirect_stdout(text),
        lambda self, x, result: print("block") or result,
        state=lambda: len(text.getvalue()),
    )


def sizes_that_stay_sizes():
    def block(self, x, size):
        return Block.forward(self, x) * x.new(size).fill_(2) / size.numel()

    def run(self, x):
        for each in self.blocks:
            x = each(x, x.shape[1:]) + x.new(x.shape[1:]).fill_(0.5)
        return x

    model = net(run)
    type(model.blocks[0]).forward = block
    return Case(model)


def masks_from_numpy():
    def run(self, x):
        self.calls += 1
        self.mask[:] = np.arange(WIDTH) < self.calls % 3 + 1
        x = Stack.run(self, x) * torch.as_tensor(self.mask) + torch.tensor(np.arange(WIDTH) % 2 == 0)
        return x / x[:, self.mask.astype(np.uint8)].shape[1]

    return Case(net(run, calls=0, mask=np.zeros(WIDTH, bool)), lowerings=6)


def table_that_is_moved_to_where_it_is():
    def run(self, x):
        self.table = self.table.to(x.device)
        return Stack.run(self, x * self.table) * self.table

    return Case(net(run, table=torch.linspace(1, 2, WIDTH)))


def frozen_embedding_before_reentrant_checkpoints():
    def run(self, x):
        x.requires_grad_()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x

    model = net(run)
    model.embed.requires_grad_(False)
    return Case(model)


def buffer_that_a_late_branch_of_the_loss_writes_to():
    def run(self, x):
        x, self.earlier = Stack.run(self, x) * self.earlier, self.gain * 1
        return x

    def loss(output, microbatch):
        if (value := error(output, microbatch)).item() > 20:
            model.gain.mul_(0.5)
        return value

    def batch(step):
        x, y = rows(seed=step)
        return x, y + 10 * (step == 1)

    model = net(run, forward=prediction, gain=nn.Buffer(torch.ones(())), earlier=torch.ones(()))
    return Case(model, loss, batch=batch, lowerings=3)


def cached_number_that_follows_from_a_setting():
    settings = types.SimpleNamespace(shift=1.0)
    gain = functools.cache(lambda size: 1 / (size + settings.shift))
    model = net(block=lambda self, x, result: result * (1 + gain(len(x) + self.offset)))
    for index, block in enumerate(model.blocks):
        block.offset = index // 2
    return Case(
        model,
        edit=lambda step: setattr(settings, "shift", 1.0 + step),
        batch=lambda step: rows(4 + 2 * step, step),
        lowerings=5,
    )


def running_mean_that_begins_as_none():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", None)

        def forward(self, x):
            if self.centre is None:
                self.centre = torch.zeros(WIDTH)
            return x - self.centre.lerp_(x.detach().mean(0), 0.3)

    return Case(net(lambda self, x: Stack.run(self, self.centred(x)), centred=Centred()))


CASES = [
    buffer_that_a_late_branch_of_the_loss_writes_to,
    cached_number_that_follows_from_a_setting,
    running_mean_that_begins_as_none,
    sizes_that_stay_sizes,
    masks_from_numpy,
    table_that_is_moved_to_where_it_is,
    frozen_embedding_before_reentrant_checkpoints,
    statistics_of_a_cumulative_norm,
    write_and_hook_in_a_module_that_needs_real_tensors,
    new_data_for_the_batch,
    new_data_for_what_the_block_before_has_saved,
    keywords_that_a_hook_adds_later,
    result_that_a_hook_patches_later,
    view_that_is_made_without_gradients,
    gradients_that_a_plain_call_switches_off,
    forces_from_a_tensor_of_the_batch,
    long_list_of_prototypes,
    blocks_that_ask_for_anomaly_mode,
    blocks_that_ask_for_a_lock,
    blocks_whose_output_is_redirected,
]


def trains(case):
    matches(lambda: seeded(case), 2, steps=3)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_right_on_ranks(case, ranks):
    ranks.run(2, trains, case)


@pytest.mark.parametrize("case", CASES)
def test_right_in_one_process(case):
    trains(case)


def test_a_hook_that_reads_values_and_begins_to_edit_is_refused():
    model, extra, seen = with_body(), {}, []

    def hook(module, args, kwargs):
        seen.append(args[0].sum().item())
        kwargs.update(extra)

    model.blocks.register_forward_pre_hook(hook, with_kwargs=True)
    pipe = sc.Pipeline(compiled(Case(model), 2), microbatches=2)
    pipe.train_step(rows())
    extra["scale"] = 2.0
    with pytest.raises(sc.StagecutError, match="A hook on blocks has begun to change"):
        pipe.train_step(rows())


def reading_what_is_printed(self, x):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        return Stack.run(self, x) + len(text.getvalue())


def counting_warnings(self, x):
    with warnings.catch_warnings(record=True) as seen:
        return Stack.run(self, x) + len(seen)


@pytest.mark.parametrize("run", [reading_what_is_printed, counting_warnings])
def test_code_that_reads_messages_back_stays_whole(run):
    with pytest.raises(sc.StagecutError, match=rf"reads back what its calls print or warn of .*{HERE}"):
        compiled(Case(net(run)), 2)


def test_a_mask_that_autograd_may_have_saved_must_not_change():
    def run(self, x):
        for place in range(2):
            self.mask[:] = np.arange(WIDTH) == place
            x = x + x[:, self.mask]
        return Stack.run(self, x)

    with pytest.raises(sc.StagecutError, match=rf"changes a ndarray after handing it to getitem .*{HERE}"):
        compiled(Case(net(run, mask=np.zeros(WIDTH, bool))), 2)


def centre_from_a_kept_tensor():
    def run(self, x):
        self.kept = x.detach()
        return Stack.run(self, x) - self.centre

    model = net(run, centre=nn.Buffer(torch.zeros(WIDTH)))
    pipe = sc.Pipeline(compiled(Case(model), 2), microbatches=2)
    pipe.train_step(rows())
    assert model.kept.is_meta == bool(pipe.stage)
    refusal = pytest.raises(sc.StagecutError, match=rf"add_ \(.*{HERE}.*pipe\.gather")
    with refusal if pipe.stage else contextlib.nullcontext():
        model.centre.add_(0.1 * model.kept.mean(0))
    assert pipe.gather(model.kept)[0].isfinite().all()


def test_an_update_from_another_stages_kept_tensor_is_refused(ranks):
    ranks.run(2, centre_from_a_kept_tensor)


def tensor_that_begins_to_train():
    gain = torch.ones(WIDTH)
    pipe = sc.Pipeline(compiled(Case(net(block=lambda self, x, result: result * gain)), 2), microbatches=2)
    pipe.train_step(rows())
    gain.requires_grad_()
    pipe.train_step(rows())


def hooks_that_compute_one_key():
    gains = {}

    def run(self, x):
        for index, block in enumerate(self.blocks):

            def scaled(gradient, index=index):
                key = f"group {index % 2}"
                gains[key] = gain = gains.get(key, 1.0) * 0.9
                return gradient * gain

            (x := block(x)).register_hook(scaled)
        return x

    matches(lambda: Case(net(run)), 2)


@pytest.mark.parametrize(
    ("function", "cause"),
    [(tensor_that_begins_to_train, "no parameter"), (hooks_that_compute_one_key, "changed gains")],
)
def test_refused_on_ranks(function, cause, ranks):
    with pytest.raises(sc.StagecutError, match=rf"(?s){cause}.*{HERE}"):
        ranks.run(2, function)


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_the_fix_for_an_assignment_to_data_works(kind):
    def build(write):
        def run(self, x):
            write(self.scale, 0.5 * self.scale.data.clamp(0, 2))
            return Stack.run(self, x * self.scale)

        return Case(net(run, scale=kind(torch.full((WIDTH,), 3.0))))

    with pytest.raises(sc.StagecutError, match=r"test_quiet_writes.*Write with `\.data\.copy_"):
        matches(lambda: build(lambda scale, value: setattr(scale, "data", value)), 2)
    matches(lambda: build(lambda scale, value: scale.data.copy_(value)), 2, steps=2)
