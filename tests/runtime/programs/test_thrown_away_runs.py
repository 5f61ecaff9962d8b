"""Lowering and discarded rehearsals leave iterators, files and objects as they found them."""

import csv
import enum
import io
import itertools
import queue
import struct
import types

import numpy as np
import pytest
import torch
from torch import nn

import stagecut as sc
from tests.support.plain import WIDTH, Stack
from tests.support.research import Case, matches, net


def doing(action, state=lambda: None, **attributes):
    """`action(model)` runs before the blocks, and may give a factor."""

    def run(self, x):
        self.calls += 1
        return Stack.run(self, x * (action(self) or 1.0))

    return Case(net(run, calls=0, **attributes), state=state, lowerings=4)


def warm_up_that_runs_out(folder):
    return doing(lambda self: next(self.factors, 1.0), factors=iter([0.1]))


def log_with_a_header(folder):
    def action(self):
        is_new = not path.exists()
        with path.open("a") as file:
            file.write("0\n" * is_new + f"{self.calls}\n")

    path = folder / f"{len(list(folder.iterdir()))}"
    path.mkdir()
    path /= "log"
    return doing(action, lambda: list(map(int, path.read_text().split())))


def rows_from_one_array(folder):
    def action(self):
        usage[:] += 1
        writer.writerow(usage)

    usage, writer = np.zeros(2, int), csv.writer(text := io.StringIO())
    return doing(action, lambda: list(text.getvalue().encode()))


def record_filled_after_it_is_put(folder):
    def action(self):
        records.put(record := {"calls": self.calls})
        record["done"] = 1

    records = queue.Queue()
    return doing(action, lambda: list(records.queue))


def running_statistics(folder):
    def run(self, x):
        torch.batch_norm_update_stats(x.detach(), self.mean, self.variance, 0.1)
        return Stack.run(self, x - self.mean)

    model = net(run)
    model.register_buffer("mean", torch.zeros(WIDTH))
    model.register_buffer("variance", torch.ones(WIDTH))
    return Case(model)


def meters_that_are_equal(folder):
    class Recorder(nn.Module):
        def forward(self, x, meter):
            meter.total += x.abs().mean().item()
            return x * 1

    def run(self, x):
        self.calls += 1
        return self.recorder(Stack.run(self, x), meters[self.calls % 2])

    meters = [types.SimpleNamespace(total=0.0) for _ in range(2)]
    return Case(
        net(run, recorder=Recorder(), calls=0), state=lambda: [each.total for each in meters], lowerings=4
    )


@pytest.mark.parametrize(
    "case",
    [
        warm_up_that_runs_out,
        log_with_a_header,
        rows_from_one_array,
        record_filled_after_it_is_put,
        running_statistics,
        meters_that_are_equal,
    ],
)
def test_right(case, tmp_path):
    matches(lambda: case(tmp_path), 2, steps=2)


def test_a_binary_file_gets_one_record_for_each_microbatch(tmp_path):
    with open(tmp_path / "ours", "wb") as ours, open(tmp_path / "plain", "wb") as plain:
        files = [plain, ours]

        def build():
            file = files.pop()
            return doing(lambda self: file.write(struct.pack("b", self.calls)) and None)

        matches(build, 2, steps=2)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "plain").read_bytes() == bytes([1, 2, 3, 4])


def test_numpy_does_not_write_past_what_is_held(tmp_path):
    with open(tmp_path / "ours", "wb") as ours, open(tmp_path / "plain", "wb") as plain:
        files = [plain, ours]

        def build():
            file = files.pop()
            return doing(lambda self: np.save(file, np.arange(3.0) * self.calls))

        matches(build, 2, steps=1)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "plain").read_bytes()


def cycle_after_its_first_round():
    factors = itertools.cycle([0.5, 1.0, 1.5])
    for _ in range(4):
        next(factors)
    return doing(lambda self: sum(itertools.islice(factors, 2)))


def branch_on_an_array_that_it_writes():
    def action(self):
        self.seen += 1
        return 0.5 if torch.tensor(self.seen).sum() > 3 else 1.0

    return doing(action, seen=np.zeros(2, np.float32))


def queue_with_a_limit():
    records = queue.Queue()
    return doing(lambda self: records.put(1) if records.qsize() < 3 else None)


def tag_set_by_name():
    return Case(net(lambda self, x: Stack.run(self, vars(x).update(gain=0.5) or x)))


class Mode(enum.Enum):
    COLD, HOT = 1, 2


def after_a_late_change(action):
    class Monitor(nn.Module):
        def forward(self, x):
            if x.abs().sum().item() > 0:
                state.level, state.mode = state.level + 1, Mode.HOT
            return x * 1

    state = types.SimpleNamespace(level=0, mode=Mode.COLD)
    model = net(lambda self, x: self.monitor(Stack.run(self, x * action(self, state))), monitor=Monitor())
    model.history, model.phase, model.state = [], Mode.COLD, state
    return Case(model)


def level_kept_in_a_list():
    return after_a_late_change(lambda self, state: self.history.append(state.level) or 1.0)


def mode_kept_for_the_next_call():
    def action(self, state):
        previous, self.phase = self.phase, state.mode
        return previous.value

    return after_a_late_change(action)


def level_in_a_hook():
    def run(self, x):
        x, level = Stack.run(self, self.monitor(x)), state.level
        x.register_hook(lambda gradient: gradient / (1 + level))
        return x

    model = after_a_late_change(None).model
    state, type(model).run = model.state, run
    return Case(model)


def level_before_and_after():
    def run(self, x):
        before = self.state.level
        return Stack.run(self, self.monitor(x)) / (1 + (self.state.level > before))

    model = after_a_late_change(None).model
    type(model).run = run
    return Case(model)


def level_in_the_first_microbatch_alone():
    def action(self, state):
        self.calls = getattr(self, "calls", 0) + 1
        return 1 + state.level * (self.calls % 2)

    return after_a_late_change(action)


def level_that_the_step_passes():
    return after_a_late_change(lambda self, state: 1 + state.level % 2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (cycle_after_its_first_round, "takes items from the iterator"),
        (branch_on_an_array_that_it_writes, "follows from seen"),
        (queue_with_a_limit, "reads back what it sends"),
        (tag_set_by_name, "sets gain on a tensor"),
        (level_kept_in_a_list, "changed level"),
        (mode_kept_for_the_next_call, "changed mode"),
        (level_that_the_step_passes, "changed level"),
        (level_in_a_hook, "changed level"),
        (level_before_and_after, "changed level"),
        (level_in_the_first_microbatch_alone, "changed level"),
    ],
)
def test_refused(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        matches(case, 2, steps=1)
