"""State that no name leads to, objects of one call, and branches that lowering did not take."""

import collections
import enum
import hashlib
import io
import logging
import operator
import os
import random
import re
import signal
import socket
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction

HERE = r"test_unforeseen\.py:\d+"


class Record:
    def __init__(self, **fields):
        vars(self).update(fields)


def handing(run, forward):
    """Its blocks take a second argument."""
    return type("Net", (Stack,), {"run": run})(block=type("Layer", (Block,), {"forward": forward}))


def library(source, name):
    """It passes for a part of an installed library."""
    exec(source, space := {"__name__": "pytest"})
    return space[name]


def state_that_no_name_leads_to():
    find, schedule = operator.attrgetter("inner.meter"), io.StringIO("\n".join(map(str, range(1, 99))))
    registry = library("kept = {'calls': 0}\ndef registry(): return kept", "registry")
    source = "class Tally:\n  def add(self): self.inner.count += 1; return self.inner.count"
    tally = library(source, "Tally")()
    tally.inner = types.SimpleNamespace(count=0)
    holder = Record(of_train=Record(count=0), inner=Record(meter=Record(count=0)))

    def run(self, x):
        computed, found = getattr(holder, "of_" + self.split), find(holder)
        computed.count, found.count = computed.count + 1, found.count + 1
        registry()["calls"] += 1
        self.head.weight.uses.append(1)
        counts = [computed.count, found.count, registry()["calls"], tally.add(), len(self.head.weight.uses)]
        drawn = np.random.Generator(self.bits).random() + self.rng.spawn(1)[0].random()
        return Stack.run(self, x) * (drawn + 6 / (sum(counts) + int(schedule.readline())))

    model = net(run, split="train", bits=np.random.PCG64(0), rng=np.random.default_rng(0))
    model.head.weight.uses = []
    return Case(model)


def table_that_a_librarys_block_reads():
    scaled = nn.Identity()
    scaled.forward = types.MethodType(
        library("def scale(self, x): return x * self.table['gain']", "scale"), scaled
    )
    scaled.table = table = {"gain": 1.0}

    def run(self, x):
        self.calls += 1
        table["gain"] = 1 + self.calls // 4
        return Stack.run(self, x)

    model = net(run, lambda self, x, result: result, calls=0)
    model.blocks[0].norm = nn.Sequential(scaled, model.blocks[0].norm)
    return Case(model, lowerings=4)


def objects_that_change_between_blocks():
    def forward(self, x, given):
        context, damp, rates, rng = given
        return damp(Block.forward(self, x)) * next(rates) * rng.uniform(0.5, 1) / (1 + context.depth)

    def run(self, x):
        context, rates, rng, shift = (
            Record(),
            iter([1.0, 0.8, 0.6, 0.4]),
            random.Random(3),
            np.zeros(WIDTH, "f"),
        )
        for context.depth, block in enumerate(self.blocks):
            shift[context.depth] = 1
            x = block(x, (context, lambda each: each / (1 + context.depth), rates, rng)) + torch.from_numpy(
                shift
            )
        return x

    return Case(handing(run, forward))


def keyword_default_that_changes():
    def run(self, x):
        for block in self.blocks:
            x = block(x, lambda each, *, temperature=self.temperature: each / temperature)
        return x

    model = handing(run, lambda self, x, cool: cool(Block.forward(self, x)))
    model.temperature = 1.0
    return Case(model, edit=lambda step: setattr(model, "temperature", 1.0 + step), lowerings=3)


def with_terms(block):
    """The glue adds up what `block(self, result, terms)` puts in a list."""
    terms = []

    def run(self, x):
        terms.clear()
        return Stack.run(self, x) + sum(terms)

    return net(run, lambda self, x, result: (block(self, result, terms), result)[1]), terms


def block_that_is_tapped_by_identity():
    taps = set()
    model, _ = with_terms(lambda self, result, terms: self in taps and terms.append(result.square().mean()))
    taps.add(model.blocks[2])
    return Case(model)


def block_whose_counter_turns_on_a_term():
    def block(self, result, terms):
        self.calls = getattr(self, "calls", 0) + 1
        if self.calls > 3:
            terms.append(result.square().mean())

    return Case(with_terms(block)[0], lowerings=3)


def callback_and_forward_that_come_later():
    callbacks = []
    model, terms = with_terms(lambda self, result, terms: [each(result) for each in callbacks])

    def forward(x):
        terms.append(x.abs().mean())
        return Block.forward(model.blocks[1], x)

    def edit(step):
        if step == 1:
            model.blocks[1].forward = forward
        if step == 2:
            callbacks.append(lambda result: terms.append(result.square().mean()))

    return Case(model, edit=edit, lowerings=5)


def mode_that_changes_what_blocks_return():
    modes = enum.Enum("Mode", "PLAIN PENALISED")

    def forward(self, x, _):
        return (x := Block.forward(self, x)), x.square().mean() if self.mode is modes.PENALISED else None

    def run(self, x):
        for block in self.blocks:
            x, term = block(x, None)
            x = x if term is None else x + term
        return x

    def edit(step):
        for each in model.blocks:
            each.mode = modes.PENALISED if step > 1 else modes.PLAIN

    model = handing(run, forward)
    edit(0)
    return Case(model, edit=edit)


def tally_and_warning_in_a_rare_branch():
    tally, warned, said = collections.Counter(), Record(once=False), []

    def block(self, x, result):
        if result.norm().item() > 1:
            tally["large"] += 1
            if not warned.once:
                warned.once = True
                said.append("large")
        return result

    return Case(net(block=block), state=lambda: (dict(tally), len(said)))


def global_tensor_in_a_block_that_needs_real_ones():
    calls, model = torch.zeros(()), net()

    class Counted(Block):
        def forward(self, x):
            return super().forward(x) / calls.add_(1).item() * x.detach().clone().apply_(abs)

    model.blocks[1] = Counted()
    return Case(model, state=lambda: calls)


def state_on_a_librarys_module():
    module = types.ModuleType("pytest")
    module.table = {"calls": 0}

    def run(self, x):
        module.table["calls"] += 1
        return Stack.run(self, x) / module.table["calls"]

    return Case(net(run))


@pytest.mark.parametrize(
    "case",
    [
        state_that_no_name_leads_to,
        state_on_a_librarys_module,
        global_tensor_in_a_block_that_needs_real_ones,
        table_that_a_librarys_block_reads,
        objects_that_change_between_blocks,
        keyword_default_that_changes,
        block_that_is_tapped_by_identity,
        block_whose_counter_turns_on_a_term,
        callback_and_forward_that_come_later,
        mode_that_changes_what_blocks_return,
        tally_and_warning_in_a_rare_branch,
    ],
)
def test_two_stages(case):
    matches(case, 2, steps=3)


def view_of_a_buffer():
    model = net(lambda self, x: Stack.run(self, x) / self.scale)
    model.register_buffer("scale", torch.ones(1))
    view = model.scale.numpy()
    return Case(model, edit=lambda step: view.fill(step + 1))


def test_a_view_of_a_buffer_stays_one_on_several_ranks(ranks):
    ranks.run(2, matches, view_of_a_buffer, 2, 2)


def with_buffer(model):
    model.register_buffer("counts", torch.zeros(2))
    model.calls = model.counts[0]
    return model


def buffer_written_through_a_view(self, x):
    self.calls += 1
    return Stack.run(self, x) * (0.5 if self.counts[0] > 2 else 1.0)


def copy_of_a_buffer_that_changes(self, x):
    self.counts.add_(x.detach().mean())
    self.first = getattr(self, "first", self.counts.clone())
    return Stack.run(self, x + self.first.sum())


def generator_seeded_again(self, x):
    generator = torch.Generator()
    for block in self.blocks:
        x = block(x) + torch.randn(x.shape, generator=generator.manual_seed(0))
    return x


def labels_edited_through_numpy(self, x, y):
    (target := y.clone()).numpy()[:, 0] = 0
    return F.mse_loss(self.head(self.run(self.embed(x))), target)


def precision_around_the_blocks(self, x):
    torch.set_float32_matmul_precision("high")
    x = Stack.run(self, x)
    torch.set_float32_matmul_precision("highest")
    return x


def flag_of_a_leaf():
    def block(self, x, result):
        self.large = result.norm().item() > 1
        return result

    return net(lambda self, x: Stack.run(self, x) / (1 + self.blocks[0].large), block)


def named_routes(self, x):
    for block in self.blocks:
        x, route = block(x, None)
        x = x / 2 if route == "skip" else x
    return x


def early_exit(self, x):
    for block in self.blocks:
        try:
            x = block(x)
        except StopIteration:
            x = x / 2
    return x


WHOLE = {
    "reads a tensor's value": lambda: with_buffer(net(buffer_written_through_a_view)),
    "a generator that is in use": lambda: net(generator_seeded_again),
    "shares with an array": lambda: net(forward=labels_edited_through_numpy),
    "torch's precision": lambda: net(precision_around_the_blocks),
    "shares large": flag_of_a_leaf,
    "on each element": lambda: net(lambda self, x: Stack.run(self, x * x.detach().clone().apply_(abs))),
    "a weight's gradient": lambda: net(
        lambda self, x: Stack.run(self, x * (1 + (self.head.bias.grad is None)))
    ),
    "Python values": lambda: handing(
        named_routes, lambda self, x, _: (Block.forward(self, x), "skip" if x.mean() > 0 else "keep")
    ),
    "raises an error": lambda: net(early_exit, lambda self, x, y: next(iter(())) if x.mean() > 0.05 else y),
}


@pytest.mark.parametrize("cause", WHOLE)
def test_what_no_graph_can_hold_stays_whole(cause):
    matches(lambda: Case(WHOLE[cause](), lowerings=4), 1, steps=2)
    with pytest.raises(sc.StagecutError, match=f"{re.escape(cause)}.*{HERE}"):
        compiled(Case(WHOLE[cause]()), 2)


def test_a_copy_of_a_buffer_that_changes_keeps_its_first_value():
    matches(lambda: Case(with_buffer(net(copy_of_a_buffer_that_changes)), lowerings=4), 2, steps=2)


def rarely(action):
    """Lowering guesses a norm of zero, so it never sees the action."""

    def block(self, x, result):
        if result.norm().item() > 1:
            action(self)
        return result

    return block


def flag_that_the_glue_resets():
    def run(self, x):
        self.blocks[0].hit = False
        return Stack.run(self, x) * (0.5 if self.blocks[0].hit else 1.0)

    model = net(run, rarely(lambda self: vars(self).update(hit=True)))
    model.blocks[0].hit = False
    return model


def scale_that_blocks_share():
    shared = {"scale": 1.0}
    lower = rarely(lambda self: shared.update(scale=shared["scale"] * 0.9))
    return net(block=lambda self, x, result: lower(self, x, result) * shared["scale"])


def buffer_that_the_glue_reads():
    model = net(
        lambda self, x: Stack.run(self, x) * self.blocks[0].gain.exp(),
        rarely(lambda self: self.gain.data.mul_(0.9)),
    )
    for each in model.blocks:
        each.register_buffer("gain", torch.ones(()))
    return model


def buffer_that_the_backward_pass_counts_in():
    model = with_buffer(net(lambda self, x: Stack.run(self, x) / (1 + int(self.counts[0]))))
    counts = model.counts
    model.head.weight.register_hook(lambda gradient: gradient + 0 * counts.add_(1).sum())
    return model


def reason_that_the_glue_reads():
    def run(self, x):
        for block in self.blocks:
            x, reason = block(x, None)
            x = x / 2 if reason else x
        return x

    return handing(run, lambda self, x, _: (Block.forward(self, x), "large" if x.norm().item() > 1 else None))


def argument_that_the_glue_reads():
    def run(self, x):
        for block in self.blocks:
            x = block(x, said := {}) / (1 + len(said))
        return x

    return handing(
        run, lambda self, x, said: rarely(lambda _: said.update(halt=1))(self, x, Block.forward(self, x))
    )


@pytest.mark.parametrize(
    "build",
    [
        flag_that_the_glue_resets,
        scale_that_blocks_share,
        buffer_that_the_glue_reads,
        buffer_that_the_backward_pass_counts_in,
        argument_that_the_glue_reads,
        reason_that_the_glue_reads,
    ],
)
def test_a_step_that_goes_another_way_than_lowering_saw_leaves_no_gradient(build):
    pipe = sc.Pipeline(compiled(Case(build()), 2), microbatches=2)
    with pytest.raises(sc.StagecutError, match=f"(changed|returned).*{HERE}"):
        pipe.train_step(rows())
    assert all(each.grad is None for each in pipe.parameters())


def clamping():
    def run(self, x):
        self.head.weight.data.clamp_(-0.2, 0.2)
        return Stack.run(self, x)

    return Case(net(run))


def test_a_write_to_a_weight_reaches_its_only_copy_or_is_refused(ranks):
    ranks.run(2, matches, clamping, 2, 2)
    with pytest.raises(sc.StagecutError, match=rf"both sides use head\.weight.*{HERE}"):
        compiled(clamping(), 3)
    with pytest.raises(sc.StagecutError, match=rf"wrote to its parameter head\.weight.*{HERE}"):
        sc.Pipeline(compiled(clamping(), 1), precision="bf16").train_step(rows())


def test_a_working_copy_has_the_class_and_tags_of_its_weight():
    seen, gain = [], type("Gain", (nn.Parameter,), {})
    model = net(block=lambda self, x, result: seen.append(self.linear.bias) or result)
    model.blocks[0].linear.bias = gain(torch.zeros(WIDTH))
    model.blocks[0].linear.bias.multiplier = 0.5
    sc.Pipeline(compiled(Case(model), 1), precision="bf16").train_step(rows())
    assert (type(seen[0]), seen[0].dtype, seen[0].multiplier) == (gain, torch.bfloat16, 0.5)


def test_a_logger_that_forward_asks_for_logs_once_for_each_microbatch(caplog):
    model = net(lambda self, x: logging.getLogger("model").warning("called") or Stack.run(self, x))
    sc.Pipeline(compiled(Case(model), 2), microbatches=2).train_step(rows())
    assert caplog.messages == ["called"] * 2


def test_a_signal_handler_is_no_part_of_the_model():
    signals = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: signals.append(number))
    try:
        compiled(Case(net(lambda self, x: signal.raise_signal(signal.SIGUSR1) or Stack.run(self, x))), 2)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert signals


def test_a_draw_that_goes_unused_still_moves_the_generator():
    matches(
        lambda: Case(net(lambda self, x: Stack.run(self, x + [torch.randn_like(x) for _ in "ab"][1]))),
        1,
        steps=1,
    )


def test_state_that_nothing_can_put_back_is_refused():
    digest = hashlib.sha1()
    model = net(block=lambda self, x, result: digest.update(b"call") or result * digest.digest()[0])
    with pytest.raises(sc.StagecutError, match=f"cannot put back, perhaps through hashlib .*{HERE}"):
        compiled(Case(model), 1)


def test_no_made_up_number_stays_in_a_file_or_is_sent(tmp_path):
    best, last = tmp_path / "best", tmp_path / "last"
    best.write_text("2.5")
    ours, theirs = socket.socketpair()

    def loss(output, microbatch):
        value = (result := error(output, microbatch)).item()
        with open(last, "w") as file:
            file.write(str(value))
        os.replace(last, best)
        np.save(last, value)
        ours.sendall(f"{value} ".encode())
        return result

    with ours, theirs:
        program = compiled(Case(net(forward=prediction), loss), 2)
        assert (list(tmp_path.iterdir()), best.read_text()) == ([best], "2.5")
        value = sc.Pipeline(program, microbatches=1).train_step(rows()).item()
        assert [float(each) for each in (best.read_text(), *theirs.recv(999).split())] == [value] * 2
