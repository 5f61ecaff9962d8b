"""Ways of writing a forward that a tracer can get silently wrong. Each must match the untouched model."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from stagecut.compiler.model.conventions import Conventions
from tests.support.layouts import Trial, passes_for
from tests.support.plain import WIDTH, Block, MoEBlock, Stack, rows


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


def custom_backward(self, x):
    for block in self.blocks:
        x = Reverse.apply(block(x), 1.5)
    return x


def without_gradients(self, x):
    with torch.no_grad():
        teacher = self.blocks[0](x) * 2
    return self.blocks[3](self.blocks[2](self.blocks[1](x)) + teacher)


def autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        x = self.blocks[1](self.blocks[0](x)) @ self.head.weight
    return self.blocks[3](self.blocks[2](x.float()))


def in_place(self, x):
    x = x * 1
    for block in self.blocks:
        x += block(x * 2)
        x[:, 0] = 0.5
    return x


def write_through_a_view(self, x):
    total = x * 1
    half = total[:, :4]
    x = self.blocks[0](x)
    half.add_(x[:, :4])
    return self.blocks[3](self.blocks[2](self.blocks[1](x))) + total


def strided(self, x):
    for block in self.blocks:
        turned = x.t()
        x = block(x) + turned.t().view(-1).view_as(x)
    return x


def tensor_hook(self, x):
    for block in self.blocks:
        x = block(x)
        x.register_hook(lambda gradient: gradient * 0.5)
    return x


def detached(self, x):
    return self.blocks[3](self.blocks[2](self.blocks[1](self.blocks[0](x)).detach()))


def checkpointed(self, x):
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def checkpointed_reentrant(self, x):
    for block in self.blocks:
        x = checkpoint(lambda inner, block=block: block(inner) * 0.9, x, use_reentrant=True)
    return x


def forward_called_directly(self, x):
    for block in self.blocks:
        x = block.forward(x)
    return x


def one_block_repeatedly(self, x):
    for _ in range(4):
        x = self.blocks[0](x)
    return x


def boolean_indexing(self, x):
    x = Stack.run(self, x)
    return x + x[x > 0].sum() / 100


def tuple_operations(self, x):
    for block in self.blocks:
        largest = block(x).max(dim=-1, keepdim=True)
        x = torch.cat(x.chunk(2, -1)[::-1], -1) + largest.values / (1 + largest.indices)
    return x


@pytest.mark.parametrize(
    "run",
    [
        custom_backward,
        without_gradients,
        autocast,
        in_place,
        write_through_a_view,
        strided,
        tensor_hook,
        detached,
        checkpointed,
        checkpointed_reentrant,
        forward_called_directly,
        one_block_repeatedly,
        boolean_indexing,
        tuple_operations,
    ],
)
def test_glue(run):
    model = type("Glued", (Stack,), {"run": run})()
    Trial(model, passes_for(4), rows(2)).train(rows(), steps=2)


class Indexed(Block):
    def forward(self, x):
        return super().forward(x) / (1 + self.layer_idx)


class Branching(Block):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x * 2


class ThroughNumpy(Block):
    def forward(self, x):
        return super().forward(x) + torch.from_numpy(x.detach().numpy().round())


class Checking(Block):
    def forward(self, x):
        assert x.abs().sum().item() > 0
        return super().forward(x)


class Counting(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Remembering(Block):
    previous = None

    def forward(self, x):
        result = super().forward(x if self.previous is None else x + self.previous)
        self.previous = x.detach()
        return result


class Sizes(nn.Module):
    def forward(self, x):
        return F.one_hot(x[:, :2].argmax(-1), 2).sum(0).tolist()


class Parts(nn.Module):
    def forward(self, x, sizes):
        first, second = x.split(sizes)
        return torch.cat([first, -second])


class SplitByCounts(Block):
    def __init__(self):
        super().__init__()
        self.sizes, self.parts = Sizes(), Parts()

    def forward(self, x):
        return self.parts(super().forward(x), self.sizes(x))


@pytest.mark.parametrize("finer", [False, True])
@pytest.mark.parametrize(
    "block", [Indexed, Branching, ThroughNumpy, Checking, Counting, Remembering, MoEBlock, SplitByCounts]
)
def test_blocks(block, finer):
    model = Stack(block=block)
    for index, each in enumerate(model.blocks):
        each.layer_idx = index
    passes = passes_for(3, blocks=["head"] if finer else None)
    Trial(model, passes, rows(2)).train(rows(), steps=2)


PENALTIES = []


class ByAttribute(Block):
    def forward(self, x):
        self.penalty = self.linear(x).square().mean()
        return super().forward(x)


class ByGlobal(Block):
    def forward(self, x):
        PENALTIES.append(self.linear(x).square().mean())
        return super().forward(x)


class ResultByGlobal(Block):
    def forward(self, x):
        PENALTIES.append(super().forward(x))
        return PENALTIES[-1]


class Penalised(Stack):
    def forward(self, x, y):
        PENALTIES.clear()
        loss = super().forward(x, y)
        penalties = [vars(block).pop("penalty") for block in self.blocks if hasattr(block, "penalty")]
        return loss + sum(each.mean() for each in penalties + PENALTIES)


class Logged(Stack):
    def forward(self, x, y):
        return super().forward(x, y) + sum(block.penalty for block in self.blocks)


@dataclasses.dataclass
class Carry:
    hidden: torch.Tensor
    shared: dict


class Sharing(Block):
    def forward(self, carry):
        hidden = super().forward(carry.hidden) + carry.shared.get("first", 0)
        carry.shared.setdefault("first", self.linear(hidden))
        return Carry(hidden, carry.shared)


class Carried(Stack):
    def run(self, x):
        carry = Carry(x, {})
        for block in self.blocks:
            carry = block(carry)
        return carry.hidden


class Steered(Block):
    gain, bias = 1.0, None

    def forward(self, x):
        return super().forward(x) * self.gain + self.bias


class Steering(Stack):
    def run(self, x):
        first = x
        for index, block in enumerate(self.blocks):
            block.gain, block.bias = 1 / (index + 2), first
            x = block(x)
        return x


@pytest.mark.parametrize(
    ("model", "block"),
    [
        (Logged, ByAttribute),
        (Penalised, ByAttribute),
        (Penalised, ByGlobal),
        (Penalised, ResultByGlobal),
        (Carried, Sharing),
        (Steering, Steered),
    ],
)
def test_values_that_travel_by_the_side(model, block):
    Trial(model(block=block), passes_for(4), rows(2)).train(rows(), steps=2)


class BranchOnBatch(Stack):
    def forward(self, x, y):
        hidden = self.run(self.embed(x))
        return F.mse_loss(self.head(hidden * 3 if x.sum() > 0 else hidden)[y > 0], y[y > 0])


def test_a_branch_on_the_batch_follows_each_microbatch():
    x, y = rows()
    signs = torch.tensor([[1.0], [1.0], [-1.0], [-1.0]])
    Trial(BranchOnBatch(), passes_for(2), rows(2)).train((x.abs() * signs, y), steps=2)


def branch_on_activations(self, x):
    return Stack.run(self, x if x.sum() > 0 else -x)


def numbers_from_a_module(self, x):
    return Stack.run(self, x * self.sizes(x)[0])


def layer_drop(self, x):
    for block in self.blocks:
        x = x if torch.rand([]) < self.rate else block(x)
    return x


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (branch_on_activations, "reads a tensor's value"),
        (layer_drop, "reads a tensor's value"),
        (numbers_from_a_module, "returns Python values"),
    ],
)
def test_a_branch_that_cannot_be_recorded_is_never_frozen(run, cause):
    model = type("Glued", (Stack,), {"run": run, "rate": 0.5})()
    model.sizes = Sizes()
    with pytest.raises(sc.StagecutError, match=cause):
        sc.compile(model, passes_for(2), example=rows())
    assert cause in str(sc.compile(model, passes_for(1), example=rows()).plan)


def test_layer_drop_at_rate_zero_can_be_cut():
    model = type("Glued", (Stack,), {"run": layer_drop, "rate": 0.0})()
    Trial(model, passes_for(4), rows(2)).step(rows())


def test_attributes_and_hooks_set_after_compiling_count():
    model = type("Glued", (Stack,), {"run": lambda self, x: Stack.run(self, x / self.temperature)})()
    model.temperature = 1.0
    trial = Trial(model, passes_for(2), rows(2)).train(rows(), steps=1)
    for each in (model, trial.reference):
        each.temperature = 3.0
    trial.train(rows(), steps=1)
    for each in (model, trial.reference):
        each.register_forward_hook(lambda module, args, loss: loss * 2)
        each.blocks[1].register_forward_hook(lambda module, args, hidden: hidden.flip(-1))
    trial.step(rows())


class Converting(Block):
    dtype = torch.float32

    def forward(self, x):
        self.linear = self.linear.to(self.dtype)
        return x + self.linear(self.norm(x).to(self.dtype)).float()


def test_converting_a_child_to_the_dtype_it_has_is_traced():
    trial = Trial(Stack(block=Converting), passes_for(6, blocks=["*.norm", "*.linear"]), rows(2))
    trial.step(rows())


def test_converting_a_child_to_another_dtype_is_named():
    model = Stack(block=type("Widening", (Converting,), {"dtype": torch.float64}))
    plan = sc.compile(model, passes_for(2), example=rows(2)).plan
    assert "it converts blocks.0.linear.weight to torch.float64" in " ".join(str(plan).split())


def build_mask(like, rule):
    return torch.vmap(lambda scale: rule(like) * scale)(torch.ones(1))[0]


def masked_by_a_closure(self, x):
    limit = x.detach().mean()
    mask = build_mask(x.detach(), lambda values: values > limit)
    for block in self.blocks:
        x = block(x) * mask
    return x


def test_a_mask_builder_may_use_closures_and_vmap(monkeypatch):
    monkeypatch.setattr(Conventions, "mask_builders", lambda self: (build_mask,))
    model = type("Glued", (Stack,), {"run": masked_by_a_closure})()
    Trial(model, passes_for(4), rows(2)).train(rows(), steps=2)


def test_a_loss_may_read_the_models_weights():
    class Body(Stack):
        def forward(self, x):
            return self.head(self.run(self.embed(x)))

    def loss_of(model):
        return lambda output, batch: F.mse_loss(output, batch[1]) + model.embed.weight.square().sum()

    model = Body()
    trial = Trial(model, passes_for(3), rows(2), loss=loss_of(model), loss_keys=[1])
    trial.loss = loss_of(trial.reference)
    trial.step(rows())


def test_a_loss_runs_as_itself_on_every_step():
    gains = [1.0]

    def loss(output, batch):
        return output * gains[0] * (2 if output.item() > 0 else 1)

    trial = Trial(Stack(), passes_for(2), rows(2), loss=loss).train(rows(), steps=1)
    gains[0] = 0.25
    trial.step(rows())


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.wiring = wiring
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x, y):
        values = [x]
        for block, left, right, kind in self.wiring:
            left, right = values[left % len(values)], values[right % len(values)]
            mixed = [
                left + right,
                left * self.gain,
                left.detach() - right,
                (left * 1).add_(right),
                left * (right > 0),
            ]
            values.append(self.blocks[block](mixed[kind]))
        return F.mse_loss(values[-1], y)


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(-3, 5), st.integers(-3, 5), st.integers(0, 4)),
        min_size=3,
        max_size=6,
    ),
    st.integers(1, 3),
)
def test_any_wiring_of_blocks(wiring, stages):
    Trial(Wired(wiring), passes_for(stages), rows(2)).step(rows())
