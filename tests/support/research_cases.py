"""Models as researchers write them. Those in `RIGHT` must train in two stages, and the others in one."""

import collections
import contextlib
import dataclasses
import functools
import io
import logging
import random
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from stagecut.passes import Recompute
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, error, net, prediction

RIGHT, ONE_STAGE = [], {}


def right(case):
    RIGHT.append(case)
    return case


def one_stage(cause):
    """Two stages are refused, with this in the message."""
    return lambda case: ONE_STAGE.setdefault(case, cause) and case


def scaled_by(value, **options):
    """The value is read before the first block and after the last."""
    return net(lambda self, x: Stack.run(self, x * value(self)) / (1 + value(self)), **options)


# Caches and logs


def cached_mask():
    return functools.lru_cache(lambda width: torch.ones(width, width).tril() / width)


@right
def lru_cache_in_a_block():
    mask = cached_mask()
    return Case(net(block=lambda self, x, result: result @ mask(WIDTH)), lowerings=3)


@right
def lru_cache_between_blocks():
    mask = cached_mask()
    model = net(lambda self, x: Stack.run(self, x @ mask(WIDTH)) @ mask(WIDTH))
    return Case(model, state=lambda: mask(WIDTH))


@right
def table_on_the_class():
    def block(self, x, result):
        if WIDTH not in self.tables:
            self.tables[WIDTH] = torch.arange(WIDTH, device=x.device).cos()
        return result * self.tables[WIDTH]

    model = net(block=block)
    tables = type(model.blocks[0]).tables = {}
    return Case(model, state=lambda: tables, lowerings=3)


@right
def cache_with_its_length():
    def run(self, x):
        if self.length != len(x):
            self.length, self.ramp = len(x), torch.linspace(1, 2, len(x))[:, None]
        return Stack.run(self, x * self.ramp) * self.ramp

    return Case(net(run, length=0, ramp=None), batch=lambda step: rows(5, step), lowerings=4)


@right
def tensor_hook_with_a_tensor():
    def run(self, x):
        keep = (x.detach() > 0).float()
        out = Stack.run(self, x)
        out.register_hook(lambda gradient: gradient * keep)
        return out

    return Case(net(run))


@right
def tensor_hook_that_is_removed():
    def run(self, x):
        out = Stack.run(self, x)
        handle = out.register_hook(lambda gradient: gradient * 3)
        if self.removes:
            handle.remove()
        return out

    model = net(run, removes=False)
    return Case(model, edit=lambda step: setattr(model, "removes", step % 2 == 1), lowerings=1)


@right
def hook_that_logs_numbers():
    log, model = [], net()
    model.head.register_forward_hook(lambda module, args, output: log.append(output.mean().item()))
    return Case(model, state=lambda: log)


@right
def hooks_that_count():
    counts, model = collections.Counter(), net()
    for index, block in enumerate(model.blocks):
        block.register_forward_hook(lambda *_, index=index: counts.update([index]))
    return Case(model, state=lambda: dict(counts))


@right
def loss_that_logs_numbers():
    log = []

    def loss(output, microbatch):
        result = error(output, microbatch)
        log.append(result.item())
        return result

    return Case(net(forward=prediction), loss, state=lambda: log, lowerings=1)


@right
def outputs_kept_for_the_user():
    def run(self, x):
        out = Stack.run(self, x)
        self.last = out.detach()
        self.history.append(out.detach().mean())
        return out

    model = net(run, history=[])
    return Case(model, state=lambda: (model.last, model.history))


@right
def text_that_glue_and_loss_write():
    file, logger = io.StringIO(), logging.Logger("training")
    logger.addHandler(logging.StreamHandler(file))

    def run(self, x):
        logger.warning("%d rows", len(x))
        return Stack.run(self, x)

    def loss(output, microbatch):
        result = error(output, microbatch)
        file.write("loss\n")
        print(f"{result:.2f}", file=file)
        return result

    model = net(run, forward=prediction)
    return Case(model, loss, state=lambda: collections.Counter(file.getvalue().splitlines()))


def with_log(summary, use):
    """Each block appends `summary(result)` to a list, which `use(log, x)` gets before the blocks run."""
    log = []

    def block(self, x, result):
        log.append(summary(result))
        return result

    return Case(net(lambda self, x: Stack.run(self, use(log, x)), block), state=lambda: (len(log), log[-1]))


@right
def list_of_tensors_that_the_glue_clears():
    return with_log(torch.Tensor.detach, lambda log, x: log.clear() or x)


@one_stage("in the training loop")
def list_of_numbers_that_the_glue_clears():
    return with_log(lambda result: result.norm().item(), lambda log, x: log.clear() or x)


@one_stage("shares log with a call that needs real values")
def list_of_numbers_that_the_glue_reads():
    return with_log(lambda result: result.norm().item(), lambda log, x: x / max([1.0, *log]))


# Values that change between steps


def annealed(holder, model, name="temperature"):
    return Case(model, edit=lambda step: setattr(holder, name, 1.0 + step / 2))


@right
def class_as_config():
    class Config:
        temperature = 1.0

    return annealed(Config, scaled_by(lambda self: Config.temperature))


@right
def imported_module():
    settings = types.ModuleType("settings")
    exec("temperature = 1.0\ndef current(): return temperature", vars(settings))
    return annealed(settings, scaled_by(lambda self: settings.current()))


@right
def attribute_of_a_block():
    model = scaled_by(lambda self: self.blocks[2].temperature)
    model.blocks[2].temperature = 1.0
    return annealed(model.blocks[2], model)


@right
def callable_criterion():
    class Criterion:
        temperature = 1.0

        def __call__(self, output, target):
            return F.mse_loss(output / self.temperature, target)

    model = net(forward=lambda self, x, y: self.criterion(prediction(self, x, y), y), criterion=Criterion())
    return annealed(model.criterion, model)


@right
def dataclass_with_slots():
    options = dataclasses.make_dataclass("Options", ["temperature"], slots=True)(1.0)
    return annealed(options, scaled_by(lambda self: options.temperature))


@right
def argument_of_each_block():
    def run(self, x):
        for block in self.blocks:
            x = block(x, self.temperature)
        return x

    model = net(run, temperature=1.0)
    layer = type(model.blocks[0])
    layer.forward = lambda self, x, temperature: super(layer, self).forward(x) / temperature
    return dataclasses.replace(annealed(model, model), lowerings=3)


@right
def argument_of_a_custom_backward():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.strength = strength
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -ctx.strength * gradient, None

    model = net(lambda self, x: Stack.run(self, Reverse.apply(x, self.temperature)), temperature=1.0)
    return annealed(model, model)


@right
def flag_that_switches_a_branch():
    model = net(lambda self, x: Stack.run(self, x.tanh() if self.squash else x), squash=False)
    return Case(model, edit=lambda step: setattr(model, "squash", step % 2 == 1))


@right
def threshold_that_a_branch_reads():
    def forward(self, x, y):
        return Stack.forward(self, x, y) * (2 if (x.abs() > self.temperature * 1.5).any() else 1)

    model = net(forward=forward, temperature=1.0)
    return dataclasses.replace(annealed(model, model), lowerings=8)


@right
def weight_penalty_after_a_warm_up():
    model, schedule = net(forward=prediction), {"factor": 0.0}

    def loss(output, microbatch):
        penalty = schedule["factor"] * model.head.weight.norm() if schedule["factor"] else 0
        return error(output, microbatch) + penalty

    return Case(model, loss, lambda step: schedule.update(factor=step / 10), lowerings=3)


@right
def unread_attribute():
    model = net(step=0)
    return Case(model, edit=lambda step: setattr(model, "step", step), lowerings=1)


@right
def numpy_array_in_the_batch():
    def forward(self, x, y, weights, name):
        return Stack.forward(self, x * torch.as_tensor(weights), y)

    def batch(step):
        return *rows(seed=step), np.full(WIDTH, 1 + step, np.float32), f"batch {step}"

    return Case(net(forward=forward), batch=batch)


# State that forward changes


@right
def buffer_counted_at_the_top():
    def forward(self, x, y):
        self.step += 1
        return Stack.forward(self, x, y) * self.step

    model = net(forward=forward)
    model.register_buffer("step", torch.zeros(()))
    return Case(model)


def enqueue(self, out):
    at = int(self.pointer)
    self.queue[at : at + len(out)] = out.detach()
    self.pointer[0] = (at + len(out)) % len(self.queue)


def with_queue(module):
    module.register_buffer("queue", torch.zeros(6, WIDTH))
    module.register_buffer("pointer", torch.zeros(1, dtype=torch.long))
    return module


@one_stage("reads a tensor's value")
def queue_of_past_outputs():
    def run(self, x):
        out = Stack.run(self, x) + self.queue.clone().mean(0)
        enqueue(self, out)
        return out

    return Case(with_queue(net(run)))


@right
def queue_in_a_module_of_its_own():
    class Memory(nn.Module):
        def forward(self, x):
            out = x + self.queue.clone().mean(0)
            enqueue(self, out)
            return out

    return Case(net(lambda self, x: self.memory(Stack.run(self, x)), memory=with_queue(Memory())))


@right
def counter_in_a_dict():
    def run(self, x):
        self.stats["calls"] += 1
        return Stack.run(self, x / self.stats["calls"]) * min(1.0, self.stats["calls"] / 5)

    model = net(run, stats={"calls": 0})
    return Case(model, state=lambda: model.stats)


@right
def counter_that_blocks_read():
    clock = types.SimpleNamespace(now=0)

    def run(self, x):
        clock.now += 1
        return Stack.run(self, x)

    return Case(net(run, lambda self, x, result: result * (1 + 1 / clock.now)), state=lambda: clock.now)


@right
def counter_that_blocks_share():
    calls = [0]

    def block(self, x, result):
        calls[0] += 1
        return result * (1 + 1 / calls[0])

    return Case(net(block=block), state=lambda: calls)


@right
def flag_set_around_a_block():
    mode = {"halved": False}

    @contextlib.contextmanager
    def halved():
        mode["halved"] = True
        yield
        mode["halved"] = False

    def run(self, x):
        with halved():
            x = self.blocks[1](self.blocks[0](x))
        return self.blocks[3](self.blocks[2](x))

    return Case(net(run, lambda self, x, result: result / 2 if mode["halved"] else result))


@right
def array_that_forward_writes():
    def run(self, x):
        self.counts[0] += 1
        return Stack.run(self, x * torch.from_numpy(self.counts) / 8)

    model = net(run, counts=np.ones(WIDTH, np.float32))
    return Case(model, state=lambda: model.counts)


@right
def blocks_that_are_steered_after_a_warm_up():
    def run(self, x):
        self.calls += 1
        for block in self.blocks if self.calls > 3 else ():
            block.gain = 0.5
        return Stack.run(self, x)

    model = net(run, lambda self, x, result: result * self.gain, calls=0)
    for block in model.blocks:
        block.gain = 1.0
    return Case(model, lowerings=5)


@right
def tensor_in_a_closure():
    total = torch.zeros(())

    def run(self, x):
        total.add_(1)
        return Stack.run(self, x * total.clone())

    return Case(net(run))


@right
def list_of_past_outputs():
    def run(self, x):
        out = Stack.run(self, x) + sum(self.past[-2:]) / 2
        self.past.append(out.detach())
        return out

    model = net(run, past=[])
    return Case(model, state=lambda: model.past, lowerings=6)


@one_stage("an earlier forward call kept")
def list_that_is_read_once_it_is_long():
    def run(self, x):
        out = Stack.run(self, x)
        self.past.append(out.detach())
        return out + self.past[-4] if len(self.past) > 3 else out

    model = net(run, past=[])
    return Case(model, state=lambda: model.past, lowerings=4)


@right
def child_that_assigns_a_buffer():
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(WIDTH))

        def update(self, x):
            self.mean = 0.5 * self.mean + 0.5 * x.detach().mean(0)

    def run(self, x):
        out = Stack.run(self, x)
        self.average.update(out)
        return out - self.average.mean

    return Case(net(run, average=Average()))


def counting(run=Stack.run, **options):
    """`calls` counts the forward calls."""

    def counted(self, x):
        self.calls += 1
        return run(self, x)

    return net(counted, calls=0, **options)


@one_stage("shares calls with a call that needs real values")
def counter_that_a_logging_loss_reads():
    model, log = counting(forward=prediction), []

    def loss(output, microbatch):
        result = error(output, microbatch)
        log.append(result.item())
        return result / model.calls

    return Case(model, loss, state=lambda: log)


@one_stage("which the backward pass reads")
def counter_that_a_custom_backward_reads():
    class Damp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient / model.calls

    model = counting(lambda self, x: Stack.run(self, Damp.apply(x)))
    return Case(model)


@one_stage("which the backward pass reads")
def counter_that_a_parameter_hook_reads():
    model = counting()
    model.head.weight.register_hook(lambda gradient: gradient / model.calls)
    return Case(model)


@one_stage("which the backward pass reads")
def counter_that_a_tensor_hook_reads_through_a_method():
    def run(self, x):
        out = Stack.run(self, x)
        out.register_hook(lambda gradient: gradient * self.scale())
        return out

    model = counting(run)
    type(model).scale = lambda self: 1 / self.calls
    return Case(model)


@right
def counter_that_a_helper_reads_after_a_warm_up():
    def damped(output):
        return output / model.calls

    model = counting(warm=False)
    model.blocks[1].register_forward_hook(
        lambda block, args, output: damped(output) if model.warm else output
    )
    return Case(model, edit=lambda step: setattr(model, "warm", step > 1), lowerings=4)


@right
def block_that_starts_to_count_later():
    shared = types.SimpleNamespace(on=False, calls=0)

    def count():
        shared.calls += 1

    def block(self, x, result):
        if shared.on:
            count()
        return result

    model = net(lambda self, x: Stack.run(self, x) * (1 + shared.calls / 50), block)
    return Case(model, edit=lambda step: setattr(shared, "on", step > 1), lowerings=5)


@right
def block_that_returns_its_count():
    def block(self, x, result):
        self.calls = getattr(self, "calls", 0) + 1
        return result, self.calls

    def run(self, x):
        for each in self.blocks:
            x, calls = each(x)
            x = x / calls
        return x

    return Case(net(run, block))


@one_stage("shares size with a call that needs real values")
def number_that_a_block_leaves():
    def block(self, x, result):
        self.size = result.abs().mean().item()
        return result

    return Case(net(lambda self, x: Stack.run(self, x) * (1 + self.blocks[0].size), block))


@one_stage("shares weight with a call that needs real values")
def loss_that_feeds_the_next_call():
    model = net(lambda self, x: Stack.run(self, x) * self.weight, forward=prediction, weight=1.0)

    def loss(output, microbatch):
        result = error(output, microbatch)
        model.weight = 1 / (1 + result.item())
        return result

    return Case(model, loss)


@one_stage("which the backward pass sets")
def gradient_that_feeds_the_next_call():
    def run(self, x):
        out = Stack.run(self, x) * self.weight
        out.register_hook(lambda gradient: setattr(self, "weight", 1 / (1 + gradient.norm().item())))
        return out

    return Case(net(run, weight=1.0))


@one_stage("retains a gradient")
def retained_gradient():
    def run(self, x):
        self.features = Stack.run(self, x)
        self.features.retain_grad()
        return self.features

    model = net(run)
    return Case(model, state=lambda: model.features.grad)


@one_stage("switches the mode")
def batch_norm_that_forward_switches():
    model = counting(lambda self, x: Stack.run(self, self.norm.train(self.calls % 2 == 0)(x)))
    model.norm = nn.BatchNorm1d(WIDTH)
    return Case(model, batch=lambda step: rows(8, step))


@right
def statistics_that_glue_and_leaves_write():
    statistics = {}

    def block(self, x, result):
        statistics[id(self)] = result.norm().item()
        return result

    def run(self, x):
        statistics["rows"] = len(x)
        return Stack.run(self, x)

    return Case(net(run, block))


@right
def attribute_whose_name_a_leaf_also_uses():
    def run(self, x):
        self.shape = tuple(x.shape)
        return Stack.run(self, x)

    return Case(net(run, lambda self, x, result: result / x.shape[0] if result.norm() > 0 else result))


@right
def new_object_that_blocks_count_in():
    def run(self, x):
        context = types.SimpleNamespace(depth=0)
        for block in self.blocks:
            x = block(x, context)
        return x

    def forward(self, x, context):
        context.depth += 1
        return super(layer, self).forward(x) / context.depth

    model = net(run)
    layer = type(model.blocks[0])
    layer.forward = forward
    return Case(model)


@right
def objects_in_an_lru_cache():
    @functools.lru_cache
    def settings(section):
        return types.SimpleNamespace(scale=1.0, calls=0)

    def run(self, x):
        settings("model").calls += 1
        return Stack.run(self, x) * settings("model").scale * settings("other").scale

    settings("model").scale = 0.5
    return Case(net(run), state=lambda: settings("model").calls)


@right
def scheduler_that_forward_steps():
    def run(self, x):
        self.schedule.step()
        return Stack.run(self, x) * self.schedule.get_last_lr()[0]

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    return Case(net(run, schedule=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)))


@right
def iterator_that_forward_does_not_take_from():
    def run(self, x):
        return Stack.run(self, x.data.to(next(self.parameters()).dtype) * 0 + x)

    return Case(net(run, data=(each for each in range(9))))


@right
def large_containers_that_forward_writes():
    counts, totals, raw = [0] * 200_000, np.zeros(3_000_000), bytearray(1)
    records = [types.SimpleNamespace(seen=0) for _ in range(5000)]

    def run(self, x):
        counts[3] += 1
        totals[5] += 1
        records[7].seen += 1
        raw[0] += 1
        return Stack.run(self, x) / (counts[3] + float(totals[5]) + records[7].seen + raw[0])

    return Case(net(run), state=lambda: (counts[3], totals[5], records[7].seen, raw[0]))


def checkpointed(self, x):
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


@one_stage("Use the Recompute pass")
def counter_under_checkpoint():
    def block(self, x, result):
        self.calls = getattr(self, "calls", 0) + 1
        return (result * (1 + 1 / self.calls)).tanh()

    model = net(checkpointed, block)
    return Case(model, state=lambda: model.blocks[3].calls)


@one_stage("Use the Recompute pass")
def batch_norm_under_checkpoint():
    model = net(checkpointed, lambda self, x, result: self.statistics(result))
    for block in model.blocks:
        block.statistics = nn.BatchNorm1d(WIDTH)
    return Case(model, batch=lambda step: rows(16, step))


@right
def hook_that_removes_itself():
    def once(module, args):
        module.calls += 1
        handle.remove()

    model = net()
    model.head.calls, handle = 0, model.head.register_forward_pre_hook(once)
    return Case(model, state=lambda: model.head.calls)


# Randomness


def mixup(draw):
    def forward(self, x, y):
        share, order = draw(self, len(x))
        output = prediction(self, share * x + (1 - share) * x[order], y)
        return share * F.mse_loss(output, y) + (1 - share) * F.mse_loss(output, y[order])

    return forward


@right
def mixup_from_its_own_generator():
    forward = mixup(lambda self, count: (self.rng.beta(1, 1), torch.from_numpy(self.rng.permutation(count))))
    model = net(forward=forward, rng=np.random.default_rng(0))
    return Case(model, state=lambda: model.rng.random(), lowerings=3)


@right
def mixup_from_the_global_generators():
    forward = mixup(lambda self, count: (random.random(), np.random.permutation(count)))
    return Case(net(forward=forward), lowerings=3)


@right
def blocks_that_draw_from_random():
    return Case(net(block=lambda self, x, result: result * random.uniform(0.9, 1.1)))


@right
def block_that_the_example_skips():
    def run(self, x):
        for index, block in enumerate(self.blocks):
            x = x if index == self.skipped else block(x)
        return x

    model = net(run, skipped=3)
    return Case(model, edit=lambda step: setattr(model, "skipped", 3 - step), lowerings=4)


@right
def leaves_that_draw_from_random():
    class Layer(Block):
        def forward(self, x):
            return super().forward(x) * random.uniform(0.9, 1.1) if x.norm() > 0 else x

    return Case(Stack(block=Layer))


@one_stage("sets the state of a generator")
def seeded_inside_fork_rng():
    def run(self, x):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            noise = torch.randn(x.shape)
        return Stack.run(self, x + noise)

    return Case(net(run))


@right
def new_generator_in_each_call():
    def run(self, x):
        return Stack.run(self, x + torch.randn(x.shape, generator=torch.Generator().manual_seed(self.seed)))

    model = net(run, seed=0)
    return Case(model, edit=lambda step: setattr(model, "seed", step))


@right
def generator_of_a_recomputed_block():
    model = net(block=lambda self, x, result: result * torch.rand(x.shape, generator=self.generator))
    for index, block in enumerate(model.blocks):
        block.generator = torch.Generator().manual_seed(index)
    return Case(model, passes=[Recompute()])


@right
def counter_of_a_recomputed_block():
    def block(self, x, result):
        self.stats["calls"] += 1
        return result * (1 + 1 / self.stats["calls"])

    model = net(block=block)
    for each in model.blocks:
        each.stats = {"calls": 0}
    return Case(model, passes=[Recompute()], state=lambda: model.blocks[3].stats)


@right
def input_dropout_raised_from_zero():
    def forward(self, x, y):
        # Whatever is drawn, the two cancel if both stages see the same draw.
        dropped = self.dropout(x)
        hidden = self.embed(x)
        early = dropped + 0 * hidden
        return F.mse_loss(self.head(self.run(hidden)) + (early - dropped), y)

    model = net(forward=forward, dropout=nn.Dropout(0.0))
    return Case(model, edit=lambda step: setattr(model.dropout, "p", step / 8), lowerings=3)


# Edits, autograd and values that travel by the side


@right
def another_criterion():
    model = net(forward=lambda self, x, y: self.criterion(prediction(self, x, y), y), criterion=nn.MSELoss())
    return Case(model, edit=lambda step: step == 2 and setattr(model, "criterion", nn.L1Loss()))


def gradient_penalty(self, x):
    out = Stack.run(self, x)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True, allow_unused=True)
    return out if slope is None else out + slope.square().mean()


@one_stage("calls autograd.grad")
def penalty_from_autograd():
    return Case(net(gradient_penalty))


@right
def autograd_inside_a_block():
    def block(self, x, result):
        return result + torch.autograd.grad(result.square().sum(), x, create_graph=True)[0] / 10

    return Case(net(block=block))


@right
def hook_on_an_earlier_value():
    def run(self, x):
        early = self.blocks[1](self.blocks[0](x))
        out = self.blocks[3](self.blocks[2](early))
        early.register_hook(lambda gradient: gradient * 3)
        return out

    return Case(net(run))


def leave_aux(self, x, result):
    self.aux = result.square().mean()
    return result


@right
def new_object_that_blocks_fill():
    class Memory:
        def __init__(self):
            self.seen, self.places = [], [types.SimpleNamespace(value=0) for _ in range(4)]

    def run(self, x):
        memory = Memory()
        for block in self.blocks:
            x = block(x, memory)
        return x

    def forward(self, x, memory):
        place = memory.places[len(memory.seen)]
        place.value = place.value + super(layer, self).forward(x)
        memory.seen.append(place.value)
        return sum(memory.seen) / len(memory.seen)

    model = net(run)
    layer = type(model.blocks[0])
    layer.forward = forward
    return Case(model)


@right
def loss_that_sums_aux():
    model = net(block=leave_aux, forward=prediction)
    return Case(model, lambda *given: error(*given) + sum(block.aux for block in model.blocks))


@one_stage("loss= reads a value that the model leaves behind")
def loss_that_sums_aux_and_logs():
    model, log = net(block=leave_aux, forward=prediction), []

    def loss(output, microbatch):
        total = error(output, microbatch) + sum(block.aux for block in model.blocks)
        log.append(total.item())
        return total

    return Case(model, loss, state=lambda: log)


@one_stage("may read its aux")
def logging_loss_that_sums_aux_later():
    model = net(block=leave_aux, forward=prediction, warm=False)

    def loss(output, microbatch):
        total = error(output, microbatch)
        total.item()
        return total + sum(getattr(each, "aux", 0) for each in model.blocks) if model.warm else total

    return Case(model, loss, lambda step: setattr(model, "warm", step > 1))


@right
def aux_that_starts_later():
    def block(self, x, result):
        self.aux = result.square().mean() if self.wants_aux else None
        return result

    def forward(self, x, y):
        return Stack.forward(self, x, y) + sum(each.aux for each in self.blocks if each.aux is not None)

    model = net(block=block, forward=forward)

    def edit(step):
        for each in model.blocks:
            each.wants_aux = step > 1

    for each in model.blocks:
        each.aux, each.wants_aux = None, False
    return Case(model, edit=edit, lowerings=3)
