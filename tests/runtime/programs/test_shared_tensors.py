"""Lasting tensors and generators that several programs, views or stages use."""

import random
import threading
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from stagecut.testing import run_on_ranks
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, matches, net

HERE = r"test_shared_tensors\.py:\d+"


def counting(run, **buffers):
    """`run(self, x, odd)` takes another branch in every other microbatch."""

    def counted(self, x):
        self.calls += 1
        return run(self, x, self.calls % 2)

    model = net(counted, calls=0, noise=torch.Generator().manual_seed(0), kept=[])
    for name, value in buffers.items():
        model.register_buffer(name, value)
    return Case(model, state=lambda: model.kept, lowerings=9)


def centre_that_one_program_assigns():
    def run(self, x, odd):
        x = Stack.run(self, x) - self.centre
        if odd:
            self.centre = x.detach().mean(0)
        return x

    return counting(run, centre=torch.zeros(WIDTH))


def gain_that_another_program_overwrites():
    def run(self, x, odd):
        if not odd:
            self.gain.mul_(0.8)
        return Stack.run(self, x * self.gain)

    return counting(run, gain=torch.ones(WIDTH))


def copy_of_what_another_program_writes():
    def run(self, x, odd):
        x = Stack.run(self, x)
        self.total.add_(x.detach().mean(0)) if odd else self.kept.append(self.total.clone())
        return x

    return counting(run, total=torch.zeros(WIDTH))


def views_of_a_buffer():
    def run(self, x, odd):
        x = Stack.run(self, x)
        self.table.add_(0.1 * x.detach())
        return x + 2 * first

    case = counting(run, table=torch.zeros(2, WIDTH))
    first = case.model.table[0]
    return case


def negative_zero():
    return counting(lambda self, x, odd: Stack.run(self, x).copysign(torch.tensor(0.0 if odd else -0.0)))


def features_without_repeats():
    def run(self, x):
        features = []
        for block in self.blocks:
            features += [x := block(x), self.same(x)]
        return sum(dict.fromkeys(features)) / 4

    return Case(net(run, same=nn.Identity()))


def block_that_trains_after_a_warm_up():
    def block(self, x, result):
        self.calls = getattr(self, "calls", 0) + 1
        return result if self.calls > 2 else result.detach()

    return Case(net(block=block), lowerings=4)


def generator_given_by_position():
    def run(self, x, odd):
        x = Stack.run(self, x + torch.poisson(torch.ones(WIDTH), self.noise))
        return x + torch.poisson(torch.ones(WIDTH), self.noise)

    return counting(run)


def buffer_assigned_and_then_filled():
    def run(self, x, odd):
        x, self.total = x + self.total, torch.zeros(WIDTH)
        for block in self.blocks:
            self.total += (x := block(x)).detach().mean(0) / 4
        return x

    return counting(run, total=torch.ones(WIDTH))


def copy_of_a_slice():
    def run(self, x):
        half = self.blocks[0](x)[:, : WIDTH // 2]
        return Stack.run(self, x) + torch.cat([half, half.contiguous().relu_()], 1)

    return Case(net(run))


def counter_outside_the_model():
    def run(self, x):
        return Stack.run(self, x * count.add_(1).reciprocal())

    count = torch.zeros(())
    return Case(net(run), state=lambda: count)


def blocks_that_return_a_setting():
    def run(self, x):
        for block in self.blocks:
            x, factor = block(x)
            x = x * factor
        return x

    settings = {"factor": 1.0}
    model = net(run, lambda self, x, result: (result, settings["factor"]))
    return Case(model, edit=lambda step: settings.update(factor=1 - step / 8), lowerings=4)


def hook_that_begins_to_draw():
    def hook(module, arguments, result):
        if settings["is_on"]:
            result.mul_(0.5 + random.random())

    model, settings = net(), {"is_on": False}
    for block in model.blocks:
        block.register_forward_hook(hook)
    return Case(model, edit=lambda step: settings.update(is_on=step > 0), lowerings=6)


def questions_of_identity():
    def run(self, x):
        states = [Stack.run(self, x)]
        states.append(self.same(states[0]))
        weight = self.head.bias.float()
        return states[1] * (states[0] is states[1]) + weight * isinstance(weight, nn.Parameter)

    return Case(net(run, same=nn.Identity()))


def hooks_with_a_variable_of_the_call():
    def run(self, x):
        depth = 0

        def hook(gradient):
            nonlocal depth
            depth += 1
            return gradient / depth

        for block in self.blocks:
            (x := block(x)).register_hook(hook)
        return x

    return Case(net(run))


def constant_that_a_backward_writes():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            ctx.total = total
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.total.add_(1), None

    return Case(net(lambda self, x: Scale.apply(Stack.run(self, x), torch.ones(WIDTH))))


def log_that_a_module_hands_its_hook():
    class Watch(nn.Module):
        def forward(self, x, log):
            (x := x * 1).register_hook(lambda gradient: log.append(gradient.norm().item()))
            return x

    model = net(lambda self, x: self.watch(Stack.run(self, x), self.norms), watch=Watch(), norms=[])
    return Case(model, state=lambda: model.norms)


def loop_that_reads_a_kept_tensor():
    def run(self, x):
        self.means["input"] = x.detach().mean(0)
        return Stack.run(self, x) - self.centre

    model = net(run, means={"input": torch.zeros(WIDTH)}, centre=torch.zeros(WIDTH))
    return Case(model, edit=lambda step: model.centre.copy_(model.means["input"]), lowerings=3)


def write_through_data_after_a_use():
    def run(self, x):
        result = self.blocks[3](self.blocks[2](hidden := self.blocks[1](self.blocks[0](x))))
        hidden.data.mul_(0.5)
        return result

    return Case(net(run))


def default_device():
    def run(self, x):
        with torch.device(x.device):
            return Stack.run(self, x + torch.ones(WIDTH))

    return Case(net(run))


def two_buffers_with_one_tensor():
    def run(self, x, odd):
        self.latest = self.best = x.detach().mean(0)
        return Stack.run(self, x)

    return counting(run, latest=torch.zeros(WIDTH), best=torch.zeros(WIDTH))


def sizes_of_a_librarys_layer():
    def run(self, x):
        pooled = self.pool(x[:, None, None])
        return Stack.run(self, x + pooled.sum((1, 2, 3))[:, None] / pooled.shape[-1])

    model = net(run, pool=nn.AdaptiveAvgPool2d([1, np.int64(2)]))
    return Case(
        model, edit=lambda step: model.pool.output_size.__setitem__(1, np.int64(2 + step)), lowerings=6
    )


def assignment_without_a_call():
    def run(self, x, odd):
        x = Stack.run(self, x) - self.centre
        mean = x.detach().mean(0)
        if self.calls % 3 == 2:
            self.centre = mean
        return x

    return counting(run, centre=torch.zeros(WIDTH))


def code_that_only_looks_suspect():
    def hook(module, arguments, result):
        found = {}
        total = 0
        for each in [result] if isinstance(result, torch.Tensor) else result:
            total += each.item()
        found["total"] = total
        log.append(found)

    def run(self, x, scale=2.0):
        gain = scale if type(scale) is torch.Tensor else torch.FloatTensor([scale])
        return Stack.run(self, x if isinstance(x, tuple) else x * gain)

    model, log = net(run), []
    model.register_forward_hook(hook)
    return Case(model, state=lambda: log, lowerings=3)


def hook_that_gets_a_subscriber():
    def run(self, x):
        features.clear()
        return Stack.run(self, x) + sum(features)

    def hook(module, arguments, result):
        for subscriber in subscribers:
            subscriber(result)

    model, features, subscribers = net(run), [], []
    model.blocks[1].register_forward_hook(hook)
    return Case(model, edit=lambda step: step == 1 and subscribers.append(features.append), lowerings=6)


def blocks_that_an_event_switches():
    event = threading.Event()
    model = net(block=lambda self, x, result: result * random.random() if event.is_set() else result.detach())
    return Case(model, edit=lambda step: step and event.set(), lowerings=6)


RIGHT = [
    hook_that_gets_a_subscriber,
    blocks_that_an_event_switches,
    code_that_only_looks_suspect,
    assignment_without_a_call,
    two_buffers_with_one_tensor,
    sizes_of_a_librarys_layer,
    default_device,
    loop_that_reads_a_kept_tensor,
    write_through_data_after_a_use,
    hooks_with_a_variable_of_the_call,
    constant_that_a_backward_writes,
    log_that_a_module_hands_its_hook,
    buffer_assigned_and_then_filled,
    copy_of_a_slice,
    counter_outside_the_model,
    blocks_that_return_a_setting,
    hook_that_begins_to_draw,
    questions_of_identity,
    generator_given_by_position,
    centre_that_one_program_assigns,
    gain_that_another_program_overwrites,
    copy_of_what_another_program_writes,
    views_of_a_buffer,
    negative_zero,
    features_without_repeats,
    block_that_trains_after_a_warm_up,
]


@pytest.mark.parametrize("case", RIGHT)
def test_on_one_process(case):
    matches(case, 2)


def all_match():
    for case in RIGHT:
        matches(case, 2, steps=2)


def test_on_two_ranks(ranks):
    ranks.run(2, all_match)


def memory_on_both_sides():
    def run(self, x, odd):
        x = Stack.run(self, x if odd else x + self.memory)
        if odd:
            self.memory.copy_(x.detach().mean(0))
        return x

    return counting(run, memory=torch.zeros(WIDTH))


def branch_on_what_another_program_counts():
    def run(self, x, odd):
        if odd:
            self.seen += 1
        return Stack.run(self, x if odd else x / (1 + int(self.seen)))

    return counting(run, seen=torch.zeros(()))


def replayed_noise():
    def run(self, x, odd):
        twin = self.noise.clone_state()
        x = Stack.run(self, x * torch.rand(x.shape, generator=self.noise))
        return x + torch.rand(x.shape, generator=twin)

    return counting(run)


def checkpoint_that_draws():
    def run(self, x, odd):
        def noisy(x):
            return x * torch.rand(x.shape, generator=self.noise)

        return checkpoint(noisy, Stack.run(self, x), use_reentrant=False)

    return counting(run)


def checkpoint_of_a_passing_setting():
    def run(self, x):
        self.factor = 0.5
        x = checkpoint(lambda x: (Stack.run(self, x) * self.factor).tanh(), x, use_reentrant=True)
        self.factor = 1.0
        return x

    return Case(net(run, factor=1.0))


def probe_for_a_gradient():
    def run(self, x):
        self.probe = torch.zeros_like(x, requires_grad=True)
        return Stack.run(self, x + self.probe)

    model = net(run)
    return Case(model, state=lambda: model.probe.grad)


def block_that_begins_to_raise():
    def block(self, x, result):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls == 3:
            raise FloatingPointError
        return result

    def run(self, x):
        try:
            return Stack.run(self, x)
        except FloatingPointError:
            return x

    return Case(net(run, block), lowerings=4)


def hook_that_reads_a_later_stages_buffer():
    def run(self, x, odd):
        x.register_hook(lambda gradient: gradient * self.level)
        x = Stack.run(self, x)
        self.level.copy_(x.detach().abs().mean(0))
        return x

    return counting(run, level=torch.ones(WIDTH))


def numpy_view_of_a_buffer():
    def run(self, x, odd):
        self.count.add_(1)
        return Stack.run(self, x / float(view[0]))

    case = counting(run, count=torch.ones(1))
    view = case.model.count.numpy()
    return case


def checkpoint_of_a_librarys_setting():
    def run(self, x):
        self.slope.negative_slope = 0.5
        x = checkpoint(self.slope, Stack.run(self, x), use_reentrant=True)
        self.slope.negative_slope = 0.1
        return x

    return Case(net(run, slope=nn.LeakyReLU(0.1)))


def size_of_selected_rows():
    return Case(net(lambda self, x: Stack.run(self, x * (1 + x[x[:, 0] > 0].is_same_size(x)))))


def exact_class_of_a_result():
    def run(self, x):
        result = Stack.run(self, x)
        return result if type(result) is torch.Tensor else -result

    return Case(net(run))


def late_hook_that_reads_a_log():
    def run(self, x):
        self.log.append(random.random())
        return Stack.run(self, x)

    def edit(step):
        if step == 1:
            model.head.weight.register_hook(lambda gradient: gradient * model.log[-1])

    model = net(run, log=[])
    return Case(model, edit=edit, lowerings=6)


def hooks_that_draw():
    def block(self, x, result):
        result.register_hook(lambda gradient: gradient * random.random())
        return result

    return Case(net(block=block), lowerings=4)


def dict_that_a_backward_changes():
    class Count(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, counts):
            ctx.counts = counts
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            ctx.counts["calls"] += 1
            return gradient / ctx.counts["calls"], None

    return Case(net(lambda self, x: Count.apply(Stack.run(self, x), self.counts), counts={"calls": 0}))


def array_written_through_a_tensor():
    def run(self, x):
        array = np.ones(WIDTH, np.float32)
        torch.from_numpy(array)[:3] = 0
        return Stack.run(self, x * float(array.mean()))

    return Case(net(run))


def checkpoint_before_an_update():
    def run(self, x, odd):
        x = checkpoint(lambda x: (x - self.centre).tanh(), Stack.run(self, x), use_reentrant=False)
        self.centre.lerp_(x.detach().mean(0), 0.5)
        return x

    return counting(run, centre=torch.zeros(WIDTH))


def checkpoint_of_a_growing_list():
    def run(self, x):
        features = [x]
        for block in self.blocks:
            features.append(
                checkpoint(lambda block, past: block(past[-1]), block, features, use_reentrant=False)
            )
        return features[-1]

    return Case(net(run))


def cached_parametrizations():
    def run(self, x):
        with parametrize.cached():
            return Stack.run(self, x)

    model = net(run, lambda self, x, result: self.linear(result))
    for block in model.blocks:
        parametrizations.spectral_norm(block.linear)
    return Case(model)


def block_with_a_built_in_hook(make_hook):
    def block(self, x, result):
        result.register_hook(make_hook(self))
        return result + self.past[-1] + self.last

    model = net(block=block)
    for each in model.blocks:
        each.past, each.last = [torch.zeros(2, WIDTH)], torch.zeros(2, WIDTH)
    return Case(model, lowerings=9)


def late_read_of_a_gradient():
    def block(self, x, result):
        is_known = x.abs().max().item() > 0.1 and self.linear.bias.grad is not None
        return result - self.linear.bias.grad if is_known else result

    return Case(net(block=block))


def buffer_reset_to_another():
    def run(self, x, odd):
        if not odd:
            self.state = self.first
        return Stack.run(self, x * self.state.add_(0.1).clone())

    return counting(run, first=torch.ones(WIDTH), state=torch.ones(WIDTH))


def history_of_a_buffer():
    def run(self, x, odd):
        self.kept.append(self.centre)
        self.centre = x.detach().mean(0)
        return Stack.run(self, x)

    return counting(run, centre=torch.zeros(WIDTH))


def checkpoint_that_begins_late():
    def run(self, x):
        x = Stack.run(self, x)
        return x + (checkpoint(self.norm, x, use_reentrant=False) if self.saves else self.norm(x))

    model = net(run, norm=nn.BatchNorm1d(WIDTH, eps=0.1), saves=False)
    return Case(model, edit=lambda step: setattr(model, "saves", step > 0))


def seeding_that_begins_late():
    def run(self, x, odd):
        if self.calls > 2:
            self.noise.manual_seed(7)
        return Stack.run(self, x + torch.rand(x.shape, generator=self.noise))

    return counting(run)


def write_by_another_thread():
    def run(self, x):
        factor = torch.zeros(WIDTH)
        (thread := threading.Thread(target=factor.fill_, args=(0.5,))).start()
        thread.join()
        return Stack.run(self, x * factor)

    return Case(net(run))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (write_by_another_thread, f"another thread writes .*{HERE}"),
        (buffer_reset_to_another, f"makes state and first one tensor, and writes to that .*{HERE}"),
        (history_of_a_buffer, f"keeps the buffer centre, which it then replaces .*{HERE}"),
        (checkpoint_that_begins_late, f"a second time .*{HERE}"),
        (seeding_that_begins_late, f"sets the state of a generator .*{HERE}"),
        (checkpoint_before_an_update, f"reads another centre .*{HERE}"),
        (checkpoint_of_a_growing_list, f"reads another list as its argument .*{HERE}"),
        (cached_parametrizations, f"caches parametrized weights .*{HERE}"),
        (lambda: block_with_a_built_in_hook(lambda block: block.past.append), "changed past"),
        (lambda: block_with_a_built_in_hook(lambda block: partial(setattr, block, "last")), "last"),
        (late_read_of_a_gradient, f"begun to read a weight's gradient .*{HERE}"),
        (dict_that_a_backward_changes, f"changes counts, which it is handed .*{HERE}"),
        (array_written_through_a_tensor, f"shares with an array .*{HERE}"),
        (numpy_view_of_a_buffer, f"writes to through view .*{HERE}"),
        (checkpoint_of_a_librarys_setting, f"reads another negative_slope .*{HERE}"),
        (size_of_selected_rows, f"reads a size that depends on tensor values .*{HERE}"),
        (exact_class_of_a_result, f"exact class .*{HERE}"),
        (late_hook_that_reads_a_log, f"changes log, which the backward pass reads .*{HERE}"),
        (hooks_that_draw, f"drew from random .*{HERE}"),
        (memory_on_both_sides, f"use memory on different sides of a cut .*{HERE}"),
        (branch_on_what_another_program_counts, f"reads a tensor's value .*{HERE}"),
        (replayed_noise, f"reads the state of a generator .*{HERE}"),
        (checkpoint_that_draws, f"changes a generator a second time .*{HERE}"),
        (checkpoint_of_a_passing_setting, f"reads another factor .*{HERE}"),
        (probe_for_a_gradient, f"gradient of its own .*{HERE}"),
        (block_that_begins_to_raise, f"may catch an error .*{HERE}"),
        (hook_that_reads_a_later_stages_buffer, "changed level"),
    ],
)
def test_right_on_one_stage_and_refused_on_two(case, message):
    matches(case, 1, steps=2)
    with pytest.raises(sc.StagecutError, match=message):
        matches(case, 2, steps=2)


def test_a_batch_whose_gaps_would_spare_it_is_refused():
    def forward(self, x, y):
        halved = y.contiguous().mul_(0.5)
        return Stack.forward(self, x, y + halved)

    pipe, (x, y) = sc.Pipeline(compiled(Case(net(forward=forward)), 1), microbatches=2), rows()
    pipe.train_step((x, y))
    with pytest.raises(sc.StagecutError, match=f"{HERE}.*not contiguous"):
        pipe.train_step((x, y.repeat(1, 2)[:, :WIDTH]))


def test_popping_from_a_set_is_refused():
    model = net(lambda self, x: Stack.run(self, x) * self.tasks.pop(), tasks={1, 2, 3})
    with pytest.raises(sc.StagecutError, match=f"takes items from the set `tasks` .*{HERE}"):
        compiled(Case(model), 1)
    assert model.tasks == {1, 2, 3}


def test_a_uniform_draw_may_become_negative():
    def case():
        return Case(net(lambda self, x: Stack.run(self, -x if torch.rand(1).sub_(1) < 0 else x)))

    matches(case, 1, steps=1)


def generator_that_changes_sides():
    def run(self, x):
        x = x if self.is_late else x + torch.randn(x.shape, generator=self.noise)
        x = Stack.run(self, x)
        return x + torch.randn(x.shape, generator=self.noise) if self.is_late else x

    model = net(run, noise=torch.Generator().manual_seed(0), is_late=False)
    return Case(model, edit=lambda step: setattr(model, "is_late", step > 0))


def view_of_another_stages_weight():
    model = net(lambda self, x: Stack.run(self, x) @ view)
    view = model.embed.weight.detach()
    return Case(model)


def gates_that_are_no_parameters():
    gate = torch.ones((), requires_grad=True)
    return Case(net(lambda self, x: Stack.run(self, x * self.gate) * self.gate, gate=gate))


def refused(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        matches(case, 2, steps=2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (generator_that_changes_sides, f"an earlier one use one generator .*{HERE}"),
        (view_of_another_stages_weight, f"a view of embed.weight .*{HERE}"),
        (gates_that_are_no_parameters, f"no parameter requires a gradient .*{HERE}"),
    ],
)
def test_refusals_on_two_ranks(ranks, case, message):
    ranks.run(2, refused, case, message)


def step_with_an_absent_weight():
    class Last(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return F.linear(x, model.embed.weight.detach()) if self.calls > 2 else super().forward(x)

    model = net()
    model.blocks[3] = Last()
    pipe = sc.Pipeline(compiled(Case(model), 2), microbatches=2)
    pipe.train_step(rows())
    with pytest.raises(sc.StagecutError, match=r"uses embed\.weight .*does not have"):
        pipe.train_step(rows())


def test_a_late_branch_does_not_compute_with_an_absent_weight():
    run_on_ranks(2, step_with_an_absent_weight)
