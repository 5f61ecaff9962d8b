"""State that a model reaches indirectly, changes late, or sends out of the program."""

import argparse
import contextlib
import contextvars
import csv
import io
import itertools
import multiprocessing
import os
import queue
import re
import sqlite3
import statistics
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import stagecut as sc
from tests.support.plain import WIDTH, Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction


class Meter:
    def __init__(self):
        self.count = 0

    def tick(self):
        self.count += 1
        return self.count


def meters_behind_other_objects():
    meters, variable = [Meter() for _ in range(7)], contextvars.ContextVar("meter")
    variable.set(meters[4])

    def run(self, x):
        found = [*self.members, *self.keyed, self.reference(), self.proxy, variable.get(), self.view["meter"]]
        found.append(getattr(self.options, "of_" + self.split).meter)
        return Stack.run(self, x) * 7 / sum(each.tick() for each in found)

    model = net(
        run,
        members={meters[0]},
        keyed={meters[1]: 1},
        reference=weakref.ref(meters[2]),
        proxy=weakref.proxy(meters[3]),
        view=types.MappingProxyType({"meter": meters[5]}),
        options=argparse.Namespace(of_train=types.SimpleNamespace(meter=meters[6])),
        split="train",
    )
    return Case(model, state=lambda: [each.count for each in meters])


def state_that_only_methods_show():
    def run(self, x):
        self.raw.value += 1
        self.locked.value += 1
        scale = (0.5 if self.started.is_set() else 0.1) / (self.raw.value + self.locked.value)
        self.started.set()
        return Stack.run(self, x) * (scale + np.random.default_rng(self.seeds.spawn(1)[0]).random())

    shared = {"raw": multiprocessing.RawValue("i", 0), "locked": multiprocessing.Value("i", 0)}
    return Case(net(run, started=threading.Event(), seeds=np.random.SeedSequence(3), **shared))


def draw_by_a_library():
    return Case(net(lambda self, x: Stack.run(self, x * statistics.NormalDist(1, 0.1).samples(1)[0])))


def counting_iterators():
    def run(self, x):
        return Stack.run(self, x) * (next(self.scales) / next(self.steps) + next(self.doubles))

    doubles = map(lambda each: each / 50, [*range(99)])  # noqa: C417
    model = net(run, steps=itertools.count(1), scales=itertools.cycle([1.0, 0.5, 0.2]), doubles=doubles)
    return Case(model, state=lambda: next(model.steps))


def iterator_of_a_range():
    model = net(lambda self, x: Stack.run(self, x) / next(self.steps), steps=iter(range(1, 99)))
    return Case(model, state=lambda: next(model.steps))


def switches_around_the_blocks():
    def run(self, x):
        torch.set_default_dtype(torch.float64)
        ramp = torch.linspace(0, 1, WIDTH) + 1e9
        torch.set_default_dtype(torch.float32)
        with sdpa_kernel(SDPBackend.MATH):
            return Stack.run(self, x + (ramp - 1e9).float())

    return Case(net(run, lambda self, x, result: result / (1 + torch.backends.cuda.flash_sdp_enabled())))


def tag_on_a_parameter():
    def run(self, x):
        decayed = [each for each in self.head.parameters() if not hasattr(each, "no_decay")]
        return Stack.run(self, x) + sum(each.square().sum() for each in decayed)

    model = net(run)
    model.head.bias.no_decay = True
    return Case(model)


def transform_in_a_block():
    return Case(net(block=lambda self, x, result: torch.func.grad(lambda z: z.sin().sum())(result)))


def everything_that_is_sent():
    # The class passes for one of an installed library.
    library = {"__name__": "pytest", "sent": []}
    exec("class Writer:\n  def add_scalar(self, name, value): sent.append(float(value))", library)
    writer, numbers, quick, text = library["Writer"](), queue.Queue(), queue.SimpleQueue(), io.StringIO()
    table, database = csv.writer(text), sqlite3.connect(":memory:")
    database.execute("create table log (loss)")

    def run(self, x):
        self.calls += 1
        table.writerow([self.calls])
        return Stack.run(self, x)

    def loss(output, microbatch):
        result = error(output, microbatch)
        numbers.put(result.item()), quick.put(result.item())
        writer.add_scalar("loss", result.detach())
        database.execute("insert into log values (?)", (result.item(),))
        return result

    def state():
        stored = database.execute("select loss from log").fetchall()
        calls = list(map(int, text.getvalue().split()))
        return list(numbers.queue), quick.qsize(), library["sent"], calls, stored

    return Case(net(run, forward=prediction, calls=0), loss, state=state)


def late(model, **options):
    """Its blocks are `warm` from the third step on."""

    def edit(step):
        for each in model.blocks:
            each.warm = step > 1

    edit(0)
    return Case(model, edit=edit, lowerings=4, **options)


def block_that_returns_fewer_rows_later():
    def run(self, x):
        kept = Stack.run(self, x)
        return kept.sum(0).expand(len(x), -1) / len(kept)

    return late(net(run, lambda self, x, result: result[:1] if self.warm else result))


def blocks_that_count_later():
    seen = set()

    def block(self, x, result):
        if self.warm:
            seen.add(len(seen))
        return result

    return late(net(lambda self, x: Stack.run(self, x) / (1 + len(seen)), block))


def leaf_with_a_later_aux_loss():
    def block(self, x, result):
        self.aux = result.square().mean() if self.warm and result.abs().max().item() < 1e9 else None
        return result.clamp(max=x.abs().max().item() + 1e9)

    def run(self, x):
        return Stack.run(self, x) + sum(each.aux for each in self.blocks if each.aux is not None)

    return late(net(run, block))


def setting_lent_to_blocks_later():
    shared = {"scale": 1.0}

    def run(self, x):
        old, shared["scale"] = shared["scale"], self.scale
        x = Stack.run(self, x)
        shared["scale"] = old
        return x

    model = net(run, lambda self, x, result: result * shared["scale"], scale=shared["scale"])
    return Case(model, edit=lambda step: step == 2 and setattr(model, "scale", 0.5), lowerings=4)


@pytest.mark.parametrize(
    "case",
    [
        meters_behind_other_objects,
        state_that_only_methods_show,
        draw_by_a_library,
        counting_iterators,
        iterator_of_a_range,
        switches_around_the_blocks,
        tag_on_a_parameter,
        transform_in_a_block,
        everything_that_is_sent,
        block_that_returns_fewer_rows_later,
        blocks_that_count_later,
        leaf_with_a_later_aux_loss,
        setting_lent_to_blocks_later,
    ],
)
def test_two_stages(ranks, case):
    ranks.run(2, matches, case, 2)


def test_a_file_that_the_loss_appends_to_gets_only_real_values(tmp_path):
    paths = iter([tmp_path / "ours", tmp_path / "reference"])

    def case():
        path = next(paths)

        def loss(output, microbatch):
            with open(path, "a") as file:
                print((result := error(output, microbatch)).item(), file=file)
            return result

        return Case(net(forward=prediction), loss, state=lambda: list(map(float, path.read_text().split())))

    matches(case, 2)


class Softer(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {})) / 2 if func is F.linear else func(*args, **(kwargs or {}))


def within(scope):
    def run(self, x):
        with scope():
            return Stack.run(self, x)

    return net(run)


def halved_linear():
    linear = F.linear
    return mock.patch.object(F, "linear", lambda *args: linear(*args) / 2)


def rounded_saved_tensors():
    return torch.autograd.graph.saved_tensors_hooks(lambda each: (each * 4).round() / 4, lambda each: each)


@contextlib.contextmanager
def variable_set():
    os.environ["STAGECUT_TEST_SCALE"] = "1"
    yield
    del os.environ["STAGECUT_TEST_SCALE"]


def dual_numbers(self, x):
    with forward_ad.dual_level():
        x, slope = forward_ad.unpack_dual(forward_ad.make_dual(x, torch.ones_like(x)).sin())
    return Stack.run(self, x + slope)


def hook_on_a_grad_fn(self, x):
    x = Stack.run(self, x) * 2
    x.grad_fn.register_prehook(lambda gradients: (gradients[0] / 10,))
    return x


def tag_on_an_activation(self, x):
    x.gain = 2.0
    return Stack.run(self, x)


def scale_from_the_backward_pass():
    state = {"scale": 1.0}

    def run(self, x):
        x = Stack.run(self, x) * state["scale"]
        x.register_hook(lambda gradient: state.update(scale=1 / (1 + gradient.norm().item())))
        return x

    return net(run)


def buffer_written_through_numpy():
    def run(self, x):
        self.counts.numpy()[0] += 1
        return Stack.run(self, x * self.counts.clone())

    model = net(run)
    model.register_buffer("counts", torch.ones(WIDTH))
    return model


WHOLE = {
    "function mode": lambda: within(Softer),
    "library's linear": lambda: within(halved_linear),
    "saved tensors": lambda: within(rounded_saved_tensors),
    "environment variable": lambda: within(variable_set),
    "forward mode": lambda: net(dual_numbers),
    "grad_fn": lambda: net(hook_on_a_grad_fn),
    "gain on a tensor": lambda: net(tag_on_an_activation, lambda self, x, y: y * getattr(x, "gain", 1)),
    "the backward pass changes": scale_from_the_backward_pass,
    "needs real tensors": buffer_written_through_numpy,
}


@pytest.mark.parametrize("cause", WHOLE)
def test_what_no_graph_can_hold_stays_whole(cause):
    matches(lambda: Case(WHOLE[cause]()), 1, steps=2)
    with pytest.raises(sc.StagecutError, match=re.escape(cause)):
        compiled(Case(WHOLE[cause]()), 2)


def loss_that_steers_the_model():
    model = net(lambda self, x: Stack.run(self, x) * self.boost, forward=prediction, boost=1.0)

    def loss(output, microbatch):
        result = error(output, microbatch)
        if result.item() > 0.01:
            model.boost *= 0.9
        return result

    return Case(model, loss)


def test_state_that_a_branch_on_values_changes_is_right_or_refused():
    matches(loss_that_steers_the_model, 1)
    with pytest.raises(sc.StagecutError, match=r"changed boost during the step.*test_indirect_state\.py:\d+"):
        matches(loss_that_steers_the_model, 2)


def test_a_loop_over_an_iterator_that_cannot_be_put_back_is_refused():
    def run(self, x):
        return Stack.run(self, x) * sum(itertools.islice(self.scales, 2))

    with pytest.raises(sc.StagecutError, match="iterator `scales`"):
        compiled(Case(net(run, scales=itertools.chain([0.1, 0.2, 0.3], itertools.repeat(1.0)))), 1)


def test_a_refused_step_takes_no_item():
    case = counting_iterators()
    pipe = sc.Pipeline(compiled(case, 2))
    with pytest.raises(sc.StagecutError):
        pipe.train_step(sc.Microbatches([rows(), (torch.ones(2, 3), torch.ones(2, 3))]))
    assert case.state() == 1


def test_backward_inside_forward_is_refused_with_its_line():
    with pytest.raises(sc.StagecutError, match=r"calls backward itself \(.*test_indirect_state\.py:\d+"):
        compiled(Case(net(lambda self, x: x.sum().backward() or x)), 1)
