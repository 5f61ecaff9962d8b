"""Python state that a leaf changes is read in a way that its bytecode hardly shows."""

import collections
import contextlib
import functools
import io
import time
import types

import pytest
import torch
from torch import nn

import stagecut as sc
from tests.support.plain import WIDTH, Stack, rows
from tests.support.research import Case, compiled, matches, net


def spiky(step):
    """Takes a branch in the third step that lowering did not take."""
    x, y = rows(seed=step)
    return x * (40 if step == 2 else 1), y


def counter_beside_a_tensor():
    shared = {"count": 0}

    def block(self, x, result):
        shared["count"] += 1
        shared["last"] = result.detach()
        return result * (1 + shared["count"] % 3 / 4)

    return Case(net(block=block), lowerings=8)


def length_of_a_list_of_features():
    features = []

    def block(self, x, result):
        features.append(result.detach())
        return result / len(features)

    def run(self, x):
        features.clear()
        return Stack.run(self, x)

    return Case(net(run, block))


def number_that_a_leaf_wraps_in_a_tensor():
    class Counter(nn.Module):
        def forward(self, x):
            return torch.tensor(int((x > 0).sum()))

    def block(self, x, result):
        return result * (1 + self.counter(x).item() / 20)

    model = net(block=block)
    for each in model.blocks:
        each.counter = Counter()
    return Case(model)


def write_before_an_error_that_is_caught():
    class Failing(nn.Module):
        def forward(self, x):
            self.total += x.detach().mean()
            raise NotImplementedError

    def block(self, x, result):
        with contextlib.suppress(NotImplementedError):
            return self.fast(result)
        return result + self.fast.total

    model = net(block=block)
    for each in model.blocks:
        each.fast = Failing()
        each.fast.register_buffer("total", torch.zeros(()))
    return Case(model)


def function_whose_error_is_caught():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            raise NotImplementedError

    def block(self, x, result):
        with contextlib.suppress(NotImplementedError):
            return Fused.apply(result)
        return result.sin()

    return Case(net(block=block))


def counter_of_a_neighbour():
    def block(self, x, result):
        self.calls += 1
        return result * (1 + self.previous[0].calls % 3 / 4)

    model = net(block=block)
    for at, each in enumerate(model.blocks):
        each.calls, each.previous = 0, [model.blocks[max(at - 1, 0)]]
    return Case(model, lowerings=8)


def glue_and_blocks_count_under_one_name():
    def block(self, x, result):
        self.steps += 1
        return result

    def run(self, x):
        self.steps += 1
        return Stack.run(self, x) * (1 + self.blocks[0].steps / 4)

    model = net(run, block, steps=0)
    for each in model.blocks:
        each.steps = 0
    return Case(model, lowerings=8)


def first_writers_number_beside_a_cache():
    masks, first = {}, {}

    def block(self, x, result):
        if x.shape not in masks:
            masks[x.shape] = torch.ones(x.shape)
        return result * masks[x.shape] * first.setdefault("gain", self.gain)

    model = net(block=block)
    for at, each in enumerate(model.blocks):
        each.gain = 1 + at / 4
    return Case(model)


def log_that_is_read_back():
    log = io.StringIO()

    def block(self, x, result):
        log.write("x")
        return result * (1 + len(log.getvalue()) % 3 / 4)

    return Case(net(block=block))


def legacy_constructor_with_a_growing_size():
    def run(self, x):
        self.rows += 1
        return Stack.run(self, x) * torch.FloatTensor(self.rows, WIDTH).fill_(0.5).sum(0)

    return Case(net(run, rows=0), lowerings=8)


def ramp():
    calls = 0

    def ramped(x):
        nonlocal calls
        calls += 1
        return x * (1 + calls % 5 / 4)

    return ramped


def closure_that_a_library_calls():
    class Ramp:
        def __init__(self):
            self.__class__.__float__ = staticmethod(functools.partial(ramp(), 1.0))

    gain = Ramp()
    return Case(net(lambda self, x: Stack.run(self, x) * float(gain)), lowerings=8)


def closure_as_a_librarys_activation():
    model = net(lambda self, x: self.layer(Stack.run(self, x)[None])[0])
    model.layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, activation=ramp(), batch_first=True)
    return Case(model, lowerings=8)


def first_result_in_a_slot_that_begins_empty(read=lambda x: x):
    shared = types.SimpleNamespace(first=None)

    def block(self, x, result):
        if shared.first is None:
            shared.first = result
        return (result + read(shared.first)) / 2

    def run(self, x):
        shared.first = None
        return Stack.run(self, x)

    return Case(net(run, block))


def first_result_detached():
    return first_result_in_a_slot_that_begins_empty(torch.detach)


def counter_behind_a_property():
    def block(self, x, result):
        self.steps += 1
        return result

    def run(self, x):
        self.steps += 1
        return Stack.run(self, x) * self.blocks[0].progress

    model = net(run, block, steps=0)
    type(model.blocks[0]).progress = property(lambda self: min(1.0, self.steps / 10))
    for each in model.blocks:
        each.steps = 0
    return Case(model, lowerings=8)


def a_configs_number_and_a_leafs_log_under_one_name():
    def block(self, x, result):
        self.scale = result.abs().max().item()
        return result

    def run(self, x):
        self.scale = self.config.scale * 2
        return Stack.run(self, x) * self.scale

    model = net(run, block, scale=1.0, config=types.SimpleNamespace(scale=0.4))
    for each in model.blocks:
        each.scale = 1.0
    return Case(model)


def number_in_a_tuple_with_a_tensor():
    shared = {}

    def block(self, x, result):
        depth = shared.get("last", (0, None))[0] + 1
        shared["last"] = depth, result.detach()
        return result / depth

    def run(self, x):
        shared.clear()
        return Stack.run(self, x)

    return Case(net(run, block))


def word_beside_a_tensor():
    shared = {}

    def block(self, x, result):
        result = result / 2 if shared.get("kind") == "attention" else result
        shared.update(kind=self.kind, hidden=result.detach())
        return result

    model = net(block=block)
    for each, kind in zip(model.blocks, ["mlp", "attention"] * 2, strict=True):
        each.kind = kind
    return Case(model, lowerings=3)


def queue_that_fills_up_later():
    features = collections.deque(maxlen=11)

    def block(self, x, result):
        features.append(result.detach())
        return result * (1 if len(features) == features.maxlen else 0.5)

    return Case(net(block=block), lowerings=8)


def message_in_a_buffer_of_its_own():
    def run(self, x):
        (text := io.StringIO()).write(f"{len(x)} rows")
        return Stack.run(self, x) * len(text.getvalue()) / 6

    return Case(net(run))


def hook_before_a_block_that_reads_values():
    def block(self, x, result):
        self.peak = result.abs().max().item()
        return result

    def run(self, x):
        for block in self.blocks:
            (x := block(x)).register_hook(lambda gradient: gradient * 0.9)
        return x

    return Case(net(run, block))


RIGHT = [
    first_result_in_a_slot_that_begins_empty,
    first_result_detached,
    counter_behind_a_property,
    a_configs_number_and_a_leafs_log_under_one_name,
    number_in_a_tuple_with_a_tensor,
    word_beside_a_tensor,
    queue_that_fills_up_later,
    message_in_a_buffer_of_its_own,
    hook_before_a_block_that_reads_values,
    counter_beside_a_tensor,
    length_of_a_list_of_features,
    number_that_a_leaf_wraps_in_a_tensor,
    write_before_an_error_that_is_caught,
    function_whose_error_is_caught,
    counter_of_a_neighbour,
    glue_and_blocks_count_under_one_name,
    first_writers_number_beside_a_cache,
    legacy_constructor_with_a_growing_size,
    closure_that_a_library_calls,
    closure_as_a_librarys_activation,
]


@pytest.mark.parametrize("build", RIGHT)
def test_it_trains(build):
    matches(build, 2, steps=3)


@pytest.mark.parametrize("build", RIGHT)
def test_it_trains_on_two_ranks(ranks, build):
    ranks.run(2, matches, build, 2, 3)


def test_a_model_that_reads_its_log_stays_whole():
    matches(log_that_is_read_back, 1, steps=3)
    with pytest.raises(sc.StagecutError, match="reads back what it sends"):
        compiled(log_that_is_read_back(), 2)


def flagging(self, x, result):
    if x.abs().max().item() > 20:
        self.overflowed = True
    return result


def with_flags(run):
    model = net(run, flagging)
    for each in model.blocks:
        each.overflowed = False
    return Case(model, batch=spiky)


def flag_that_skips_a_result():
    def run(self, x):
        for block in self.blocks:
            result = block(x)
            if block.overflowed:
                print("skipped")
                continue
            x = result
        return x

    return with_flags(run)


def flag_in_glue_that_reads_the_clock():
    def run(self, x):
        x = Stack.run(self, x) + 0 * time.time()
        return x / 2 if self.blocks[0].overflowed else x

    return with_flags(run)


@pytest.mark.parametrize("build", [flag_that_skips_a_result, flag_in_glue_that_reads_the_clock])
def test_a_late_flag_that_the_glue_has_read_is_refused(build):
    with pytest.raises(sc.StagecutError, match="changed overflowed during the step"):
        matches(build, 2)


def with_a_penalty(late, ask):
    class Penalty(nn.Module):
        def forward(self, x):
            return x.square().mean() if x.abs().max() < 20 else late(x)

    def run(self, x):
        penalty = self.penalty(x)
        return Stack.run(self, x) + (penalty if ask(x, penalty) else 0)

    return Case(net(run, penalty=Penalty()), batch=spiky)


@pytest.mark.parametrize(
    "ask",
    [
        lambda x, penalty: penalty.requires_grad,
        lambda x, penalty: not penalty.is_leaf,
        lambda x, penalty: (penalty + penalty * 2).grad_fn is not None,
    ],
)
def test_a_result_that_stops_training_is_refused_if_the_glue_asked(ask):
    matches(lambda: with_a_penalty(torch.mean, ask), 2)
    with pytest.raises(sc.StagecutError, match="whether its result needs a gradient"):
        matches(lambda: with_a_penalty(lambda x: torch.ones(()), ask), 2)


def test_the_glue_may_ask_another_tensor_whether_it_trains():
    matches(lambda: with_a_penalty(lambda x: torch.ones(()), lambda x, it: (x + it).requires_grad), 2)
