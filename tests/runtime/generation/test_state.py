"""`pipe.generate` where the user's code keeps state, takes gradients, or patches `generate` itself."""

import collections
import dataclasses
import functools
import itertools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import stagecut as sc
from stagecut.runtime.generation import weights
from tests.runtime.generation.test_generate import messages_a_token
from tests.support.generation import assert_generates_alike, prompts, sharpened
from tests.support.layouts import passes_for
from tests.support.models import batch_for, tiny
from tests.support.plain import Block, Stack, rows
from tests.support.research import seed


class Layer(Block):
    def forward(self, x, *state):
        return super().forward(x) if self.training else self.use(super().forward(x), *state)

    def use(self, x):
        return x


class Net(Stack):
    def __init__(self):
        super().__init__(block=Layer)

    def generate(self, x, count=3):
        state = self.start()
        for _ in range(count):
            x = self.embed(x)
            for block in self.blocks:
                x = self.between(block(x, *state), *state)
            x = self.head(x)
        return x

    def forward(self, x, y=None):
        return x + 0.1 * self.blocks[0].seen if y is None else super().forward(x, y)

    def start(self):
        return ()

    def between(self, x, *state):
        return x


def equip(model, use=Layer.use, each=dict, **methods):
    """One pipeline serves all cases, since generate lowers nothing."""
    for name in ("start", "between", "generate"):
        setattr(model, name, types.MethodType(methods.get(name, getattr(Net, name)), model))
    for index, block in enumerate(model.blocks):
        for name, value in {**each(), "index": index, "use": types.MethodType(use, block)}.items():
            setattr(block, name, value)


def pair(stages=2, extra=(), **options):
    model = Net()
    program = sc.compile(model, passes_for(stages, extra=extra), example=rows())
    return sc.Pipeline(program, **options), model, Net().eval()


def assert_alike(pipe, model, reference, case):
    equip(reference, **case())
    seed(0)
    with torch.no_grad():
        expected = reference.generate(rows()[0]), random.random(), np.random.rand()
    equip(model, **case())
    seed(0)
    actual = pipe.generate(rows()[0]), random.random(), np.random.rand()
    torch.testing.assert_close(actual, expected, msg=lambda text: f"{case}: {text}")


def glue_reads_a_count():
    def use(self, x):
        self.seen += 1
        return x

    return {"use": use, "each": lambda: {"seen": 0}, "between": lambda self, x: x + 0.1 * self.blocks[0].seen}


def glue_reads_a_new_attribute():
    def use(self, x):
        self.gate = x.sigmoid().mean()
        return x

    return {"use": use, "between": lambda self, x: x * self.blocks[0].gate}


def glue_collects_an_attribute():
    def note(self, x):
        self.gates.append(self.blocks[0].gate)
        return x

    def generate(self, x):
        self.gates = []
        return Net.generate(self, x), self.gates

    return {**glue_reads_a_new_attribute(), "between": note, "generate": generate}


def blocks_keep_lists_by_name():
    store = {}

    def use(self, x):
        if self.index not in store:
            store[self.index] = []
        store[self.index].append(x.data)
        return x

    return {"use": use, "generate": lambda self, x: (Net.generate(self, x), store)}


def glue_has_the_object_in_a_variable():
    def use(self, x):
        self.sink.append(x.mean())
        self.slot += x.mean()
        return x

    def generate(self, x):
        for _ in range(2):
            found, table = [], torch.zeros(4)
            for block in self.blocks:
                block.sink, block.slot = found, table[block.index]
                x = block(x) + 0.1 * sum(found) + 0.1 * table.sum()
        return x

    return {"use": use, "generate": generate}


def forward_reads_a_count():
    return {**glue_reads_a_count(), "between": lambda self, x: self(x)}


class Clock(nn.Module):
    def __init__(self):
        super().__init__()
        self.ticks = 0

    def forward(self, x):
        self.ticks += 1
        return x + 0.1 * self.ticks


def glue_calls_a_blocks_module():
    return {
        "use": lambda self, x: self.clock(x),
        "each": lambda: {"clock": Clock()},
        "between": lambda self, x: self.blocks[0].clock(x),
    }


def blocks_share_a_closure():
    calls, first, total = 0, {}, torch.zeros(8)

    def use(self, x):
        nonlocal calls
        calls += 1
        total.data.add_(x.mean(0))
        if self.index == 0:
            first["x"] = x
        return x + first["x"] / calls + 0.1 * total

    return {"use": use}


def blocks_share_a_default():
    def use(self, x, seen=[]):  # noqa: B006
        seen.append(x.mean())
        return x + 0.1 * sum(seen)

    return {"use": use}


def glue_reads_by_another_name():
    cleared = read = {"means": []}

    def use(self, x):
        cleared["means"].append(x.mean())
        return x

    def generate(self, x):
        cleared["means"].clear()
        return Net.generate(self, x)

    return {"use": use, "generate": generate, "between": lambda self, x: x + 0.1 * sum(read["means"])}


def an_argument_is_shared_too():
    means = []

    def use(self, x, same):
        means.append(x.mean())
        return x + 0.1 * sum(means) + 0.1 * len(same)

    return {"use": use, "start": lambda self: [means]}


def blocks_make_an_object():
    class Note:
        def __init__(self, x):
            self.sums = [x.mean()]

    shared = types.SimpleNamespace(note=None)

    def use(self, x):
        if self.index == 0:
            shared.note = Note(x)
        shared.note.sums.append(x.mean())
        return x + 0.1 * sum(shared.note.sums)

    return {"use": use}


def blocks_draw():
    own = np.random.default_rng(0)
    return {"use": lambda self, x: x * np.random.uniform(0.5, 1.5) + random.random() + own.random()}


def glue_asks_for_the_class():
    return {"between": lambda self, x: x if type(x) is torch.Tensor else x[0]}


def gradient_in_the_glue():
    @torch.enable_grad()
    def generate(self, x):
        x = self.head(self.run(x))
        shift = torch.zeros(8, requires_grad=True)
        return x.detach() - torch.autograd.grad((x + shift).square().sum(), shift)[0]

    return {"generate": generate}


def given(make, use, **more):
    return lambda: {"use": use, "start": lambda self: [make()], **more}


def fill(self, x, table):
    table[self.index] = x
    return x + 0.2 * table.sum(0)


def add_up(self, x, state):
    state.total = state.total + x
    return x + 0.2 * state.total


def queue(self, x, last):
    last.append(x)
    return x + 0.2 * sum(last)


def add_later(self, x, notes):
    if notes["calls"] > 4:
        notes["late"] = x.mean()
    return x


def write_later(self, x, total):
    self.calls += 1
    if self.calls > 1:
        total += x.mean()
    return x


def write_later_through_a_view(self, x, totals):
    self.calls += 1
    first, _ = totals[:2]
    if self.calls > 1:
        first.add_(x.mean())
    return x


def count_calls(self, x, notes):
    notes["calls"] += 1
    return x + notes["late"]


def with_buffer():
    module = nn.Module()
    module.total = nn.Buffer(torch.zeros(4, 8))
    return module


@dataclasses.dataclass(slots=True)
class Slotted:
    total: float = 0.0


CASES = [
    glue_reads_a_count,
    glue_reads_a_new_attribute,
    glue_collects_an_attribute,
    blocks_keep_lists_by_name,
    glue_has_the_object_in_a_variable,
    forward_reads_a_count,
    glue_calls_a_blocks_module,
    blocks_share_a_closure,
    blocks_make_an_object,
    blocks_share_a_default,
    glue_reads_by_another_name,
    an_argument_is_shared_too,
    blocks_draw,
    glue_asks_for_the_class,
    gradient_in_the_glue,
    given(lambda: torch.zeros(4, 4, 8), fill, generate=torch.inference_mode()(Net.generate)),
    given(lambda: torch.zeros(4, 4, 8), lambda self, x, table: fill(self, x, table.data)),
    given(Slotted, add_up),
    given(with_buffer, add_up),
    given(lambda: collections.deque(maxlen=3), queue),
    given(lambda: np.zeros(1), lambda self, x, n: x + float(np.add(n, 0.1, out=n)[0])),
    given(lambda: torch.Generator().manual_seed(1), lambda self, x, g: x + torch.randn(8, generator=g)),
    given(lambda: iter([*range(99)]), lambda self, x, numbers: x + 0.1 * next(numbers)),
    given(lambda: {"calls": 0, "late": 0.0}, add_later, between=count_calls),
    given(
        lambda: torch.zeros(()), write_later, each=lambda: {"calls": 0}, between=lambda _, x, total: x + total
    ),
    given(
        lambda: torch.zeros(3),
        write_later_through_a_view,
        each=lambda: {"calls": 0},
        between=lambda _, x, totals: x + totals[0],
    ),
]


def private_state():
    log = []

    def use(self, x):
        self.calls += 1
        self.past = x if self.past is None else self.past + x
        self.keys[self.calls % 2] = x
        log.append(sys._getframe())  # No rank could send this.
        return x + (self.past + self.keys.sum(0)) / self.calls

    def start(self):
        for block in self.blocks:
            block.past, block.calls = None, 0
            block.keys.zero_()
        return ()

    return {"use": use, "start": start, "each": lambda: {"keys": torch.ones(2, 4, 8)}}


def with_state():
    pipe, model, reference = pair()
    for case in (*CASES, private_state):
        assert_alike(pipe, model, reference, case)
    assert messages_a_token(functools.partial(pipe.generate, rows()[0])) == 3, "as without any state"

    # As a step leaves an attribute that a block changes.
    equip(model, **glue_reads_a_count())
    equip(reference, **glue_reads_a_count())
    reference.blocks[0].seen, model.blocks[0].seen = 5, 5 * (pipe.stage == 0)
    for each in (model, reference):
        each.generate = types.MethodType(lambda self, x: self.run(x + self.blocks[0].seen), each)
    torch.testing.assert_close(pipe.generate(rows()[0]), reference.generate(rows()[0]))


def test_state_reaches_the_ranks_that_depend_on_it(ranks):
    ranks.run(2, with_state)


def counting(module, forward, environment, calls):
    def run(x):
        calls[0] += 1
        return forward(x) + 0.1 * calls[0]

    return run


def with_override():
    ours, theirs = (functools.partial(counting, calls=[0]) for _ in range(2))

    def count(ir):
        for index in range(4):
            ir.override(f"blocks.{index}", "counted", ours)

    pipe, _, reference = pair(extra=[count])
    for block in reference.blocks:
        block.forward = theirs(block, block.forward, None)
    with pytest.warns(UserWarning, match="changed in the graph"):
        torch.testing.assert_close(pipe.generate(rows()[0]), reference.generate(rows()[0]))


def test_an_override_may_keep_state(ranks):
    ranks.run(2, with_override)


def controlled(model):
    """Hooks inside the blocks count layers and steps, and a logits processor reads what they keep."""
    state = types.SimpleNamespace(layer=0, step=0, last=None)

    def hook(state, module, args, output):
        state.last, state.layer = output[:, -1], state.layer + 1
        if state.layer == len(model.model.layers):
            state.layer, state.step = 0, state.step + 1
        return output * (2.0 if state.step < 2 else 1.0)

    handles = [each.mlp.register_forward_hook(functools.partial(hook, state)) for each in model.model.layers]
    return handles, lambda ids, scores: scores + state.last.sum(-1, True) * torch.arange(scores.shape[1]) / 9


def in_a_librarys_model():
    model, reference = (sharpened(tiny("llama", num_hidden_layers=4)) for _ in range(2))
    pipe = sc.Pipeline(sc.compile(model, passes_for(2), example=batch_for("llama")))
    results, log = [], []
    for each, generate in ((model, pipe.generate), (reference.eval(), reference.generate)):
        handles, processor = controlled(each)
        if each is model and pipe.rank == 0:
            handles += [
                layer.mlp.register_forward_hook(lambda *call: log.append(call)) for layer in each.model.layers
            ]
        options = {"max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True}
        output = generate(**prompts(), **options, logits_processor=[processor])
        results.append((output.sequences, output.scores))
        for handle in handles:
            handle.remove()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    library = sys.modules[type(model).__module__]
    rotate = library.rotate_half
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "rotate_half", lambda x: rotate(x) * random.random())
        generate = reference.generate
        reference.generate = lambda **options: (generate(**options), random.seed(0))[0]
        random.seed(0)
        assert_generates_alike(pipe, reference, prompts())


def test_hooks_and_patches_inside_a_librarys_blocks_share_state(ranks):
    ranks.run(2, in_a_librarys_model)


def langevin():
    @torch.enable_grad()
    def generate(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.run(x).sum() + x.square().sum(), x)[0]

    return {"generate": generate}


def endless_count():
    numbers = itertools.count()
    return {"use": lambda self, x: x + next(numbers)}


def train_while_generating():
    def use(self, x):
        self.linear.bias.data.add_(0.1 * x.mean(0))
        return x

    return {"use": use}


def averaged_weights():
    def generate(self, x):
        weight = self.blocks[3].linear.weight
        old = weight.data.clone()
        weight.data.copy_(torch.eye(8))
        x = Net.generate(self, x)
        weight.data.copy_(old)
        return x

    return {"generate": generate}


def refused(case, cause):
    pipe, model, _ = pair()
    equip(model, **case())
    with pytest.raises(sc.StagecutError, match=cause):
        pipe.generate(rows()[0])


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (langevin, r"gradient through blocks.3 \(.*plain.py:\d+\).*one stage"),
        (endless_count, r"blocks.0 changed numbers .*test_state.py:\d+"),
    ],
)
def test_what_cannot_reach_another_rank_is_refused(ranks, case, cause):
    ranks.run(2, refused, case, cause)


def after_a_hook_has_measured_in_training():
    pipe, model, reference = pair()
    for each in (model, reference):
        peaks = {"peak": 0.0}

        def measure(module, args, output, peaks=peaks):
            if module.training:
                peaks["peak"] = output.abs().max().item()

        each.blocks[3].linear.register_forward_hook(measure)
        equip(each, between=lambda self, x, peaks=peaks: x / (1 + peaks["peak"]))
    with torch.no_grad():
        torch.testing.assert_close(pipe.generate(rows()[0]), reference.generate(rows()[0]))
    pipe.train_step(rows())
    with pytest.raises(sc.StagecutError, match=r"generate reads peaks.*test_state\.py:\d+.*pipe\.gather"):
        pipe.generate(rows()[0])


def test_a_variable_that_training_has_left_on_one_stage_is_refused(ranks):
    ranks.run(2, after_a_hook_has_measured_in_training)


def with_hooks_that_collect(hooked):
    model, reference = (tiny("llama", num_hidden_layers=2) for _ in range(2))
    pipe = sc.Pipeline(sc.compile(model, passes_for(2), example=batch_for("llama")))
    calls, numbers = {}, itertools.count()

    def tally(module, *_):
        calls[module] = calls.get(module, 0) + 1

    def number(module, *_):
        calls[next(numbers)] = 1

    for each in model.modules():
        if isinstance(each, nn.Linear) and (hooked == "all" or each is not model.lm_head):
            each.register_forward_hook(tally if hooked == "all" else number)
    given = {"input_ids": torch.tensor([[3, 4]]), "max_new_tokens": 2}
    assert torch.equal(pipe.generate(**given), reference.eval().generate(**given))
    assert calls


@pytest.mark.parametrize("hooked", ["all", "in blocks"])
def test_hooks_that_only_collect_may_keep_anything(ranks, hooked):
    ranks.run(2, with_hooks_that_collect, hooked)


def with_gathered_weights(has_room):
    pipe, model, reference = pair(stages=1, zero=3)
    with pytest.MonkeyPatch.context() as patch:
        if not has_room:
            patch.setattr(weights, "room_for_weights", lambda device: 0)
        for case in (averaged_weights, langevin):
            assert_alike(pipe, model, reference, case)
        equip(model, **train_while_generating())
        with pytest.raises(sc.StagecutError, match=r"blocks.0.linear.bias in generate \(.*test_state.py:\d+"):
            pipe.generate(rows()[0])


@pytest.mark.parametrize("has_room", [True, False])
def test_a_write_to_a_gathered_weight_applies_and_is_never_lost(ranks, has_room):
    ranks.run(2, with_gathered_weights, has_room)


def test_a_later_patch_of_generate_applies_once(monkeypatch):
    (pipe, model, reference), x = pair(), rows()[0]
    expected, original = reference.generate(x), Net.generate
    monkeypatch.setattr(Net, "generate", lambda self, x: original(self, x) + 1)
    torch.testing.assert_close(pipe.generate(x), expected + 1)
    model.generate = lambda x: original(model, x) + 2
    torch.testing.assert_close(pipe.generate(x), expected + 2)
    for patch, added in ((pipe.generate, 1), (lambda x: pipe.generate(x) + 2, 3)):
        model.generate = patch
        torch.testing.assert_close([pipe.generate(x), model.generate(x)], [expected + added] * 2)
