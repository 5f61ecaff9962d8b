"""Experts that do more than the usual ones: each gives what the untouched model does, or is refused."""

import math
import random
import time
import types

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional

import stagecut as sc
from stagecut.compiler.model.moe_copies import Shapes
from stagecut.compiler.model.moe_settings import Verdict, Verdicts
from stagecut.compiler.model.placement import ExpertLayer
from stagecut.passes import ContextParallel
from stagecut.testing import example_batch, shrink_config
from tests.runtime.experts.test_exchange import expert_mesh
from tests.support.experts import exchange_tokens
from tests.support.layouts import Trial, passes_for

WIDTH, COUNT = 8, 4
TERMS = []


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (0.01 / (gradient.norm() + 1e-9)).clamp(max=1)


class Experts(nn.Module):
    def __init__(self, width=WIDTH, hidden=6):
        super().__init__()
        self.up = nn.Parameter(torch.randn(COUNT, width, hidden) / 2)
        self.down = nn.Parameter(torch.randn(COUNT, hidden, width) / 2)

    def kept(self, rows, slots, weights):
        return rows, slots

    def expert(self, index, rows):
        return (rows @ self.up[index]).tanh() @ self.down[index]

    def finish(self, total, indices):
        return total

    def forward(self, tokens, indices, weights):
        total = torch.zeros_like(tokens)
        for index in range(len(self.up)):
            rows, slots = self.kept(*torch.where(indices == index), weights)
            total = total.index_add(0, rows, self.expert(index, tokens[rows]) * weights[rows, slots, None])
        return self.finish(total, indices)


class Factors(Experts):
    """Numbers and a buffer that only look like those to narrow, and tables that are no buffers."""

    def __init__(self):
        super().__init__()
        self.top_k, self.num_experts, self.gains = 2, COUNT, torch.linspace(1, 2, COUNT)
        self.activations = [functional.relu, functional.gelu, torch.tanh, functional.silu]
        self.register_buffer("calls", torch.zeros(COUNT))

    def expert(self, index, rows):
        return self.activations[index](super().expert(index, rows)) * self.gains[index]

    def finish(self, total, indices):
        self.calls = self.calls + 1
        return total / self.top_k / math.sqrt(self.num_experts) * self.calls.mean()


class Capacity(Experts):
    def __init__(self, factor=1.0):
        super().__init__()
        self.config = types.SimpleNamespace(factor=factor)

    def kept(self, rows, slots, weights):
        most = math.ceil(self.config.factor * weights.numel() / len(self.up))
        return rows[:most], slots[:most]


class Latest(Experts):
    def kept(self, rows, slots, weights):
        return rows[-6:], slots[-6:]


class Rescaled(Experts):
    """Only large values mix."""

    def expert(self, index, rows):
        return super().expert(
            index, rows / (rows.detach().abs().amax() / 9).clamp(min=1) if len(rows) else rows
        )


class Clipped(Experts):
    def expert(self, index, rows):
        return super().expert(index, Clip.apply(rows))


class SecondChoice(Experts):
    def kept(self, rows, slots, weights):
        keeps = (slots == 0) | (weights[rows, slots] > 0.24)
        return rows[keeps], slots[keeps]


class Clamped(Experts):
    def finish(self, total, indices):
        return total.clamp(-0.9, 0.9)


class Numbered(Experts):
    def expert(self, index, rows):
        return super().expert(index, rows) * (1 + index)


class Penalty(Experts):
    def finish(self, total, indices):
        self.penalty = total.square().mean()
        return total


class GlobalPenalty(Experts):
    def finish(self, total, indices):
        TERMS.append(total.square().mean())
        return total


class Usage(Experts):
    def __init__(self):
        super().__init__()
        self.register_buffer("usage", torch.zeros(COUNT))

    def finish(self, total, indices):
        self.usage += indices.flatten().bincount(minlength=len(self.up))
        return total


class Overflow(Experts):
    """Takes a dropped choice for one of the last expert."""

    def forward(self, tokens, indices, weights):
        return super().forward(tokens, indices.clamp(max=len(self.up) - 1), weights)


class Centred(Experts):
    def forward(self, rows, counts):
        return torch.cat([self.expert(at, part - part.mean(0)) for at, part in enumerate(rows.split(counts))])


class Untidy(Experts):
    """Right, for all its dropout, rounding, scratch memory and clock."""

    def expert(self, index, rows):
        with torch.autocast("cpu", torch.bfloat16):
            return functional.dropout(super().expert(index, rows)).float() * random.uniform(1, 1.001)

    def finish(self, total, indices):
        self.scratch, self.ended = torch.ones(len(total), 1), time.perf_counter_ns()
        return total.bfloat16().float() * self.scratch


def partitioned(experts, kind="fused"):
    """A call of this rank's half of them, with no pipeline around it."""
    model, mesh = nn.ModuleDict({"experts": experts}), expert_mesh()
    layer = ExpertLayer("experts", kind, COUNT, "experts", ("experts.up", "experts.down"), degree=2)
    exchange_tokens(model, [layer], mesh)
    experts.up, experts.down = (nn.Parameter(each.chunk(2)[mesh.rank]) for each in (experts.up, experts.down))
    tokens, (weights, indices) = torch.randn(12, experts.up.shape[1]), torch.rand(12, COUNT).topk(2)
    return lambda: experts(*((tokens, indices, weights) if kind == "fused" else (tokens, [3] * COUNT)))


def refusals():
    for experts, message in [
        (Capacity(), "mix the tokens"),
        (Rescaled(), "mix the tokens"),
        (Clipped(), "mix the tokens"),
        (SecondChoice(), "do more than add up"),
        (Clamped(), "do more than add up"),
        (Numbered(), "an expert's number"),
        (Numbered(1024, 512), "an expert's number"),
        (Penalty(), "leave the attribute penalty"),
        (GlobalPenalty(), "leave TERMS"),
        (Usage(), "leave the buffer usage"),
    ]:
        with pytest.raises(sc.StagecutError, match=message):
            partitioned(experts)()
    assert not TERMS
    with pytest.raises(sc.StagecutError, match="mix the tokens"):
        partitioned(Centred(), "grouped")()
    (call := partitioned(experts := Capacity(4.0)))()
    experts.config.factor = 1.0
    with pytest.raises(sc.StagecutError, match="mix the tokens"):
        call()


def dropped_choices():
    partitioned(experts := Overflow())
    tokens, indices = torch.randn(4, WIDTH), torch.tensor([[0, 2], [1, COUNT]]).repeat(2, 1)
    experts(tokens, indices, 0.5 * (indices < COUNT))
    with pytest.raises(sc.StagecutError, match="do more than add up"):
        experts(tokens, indices, torch.full((4, 2), 0.5))


def test_a_dropped_choice_must_add_nothing(ranks):
    ranks.run(2, dropped_choices)


def test_experts_that_an_exchange_would_change_are_refused_on_all_ranks(ranks):
    ranks.run(2, refusals)


def leaves_no_trace():
    call, heard, results = partitioned(Untidy()), [], []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: heard.append(module)):
        for _ in range(2):
            torch.manual_seed(1), random.seed(1)
            results.append((call(), torch.rand(1), random.random()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(heard) == 2


def test_the_trial_allows_dropout_and_rounding_and_leaves_no_trace(ranks):
    ranks.run(2, leaves_no_trace)


def test_alike_layers_share_a_verdict_and_a_schedule_asks_for_few():
    verdicts, judged, layers = Verdicts(), [], [Capacity() for _ in range(3)]
    for index, layer in enumerate(layers):
        layer.layer_index = index
        (verdict := Verdict(layer, verdicts)).get("form", lambda: judged.append(None))
    assert len(judged) == 1
    for step in range(1000):
        layer.config.factor = 2.0 + step
        verdict.get("form", lambda: judged.append(None))
    assert 5 < len(judged) < 15
    layer.eval()
    assert verdict.get("form", lambda: "new") == "new"


def test_a_copy_is_small_and_keeps_a_gate_twice_as_wide():
    shapes = Shapes({"in": (256, 4096, 7168), "out": (256, 7168, 2048)}, ["in", "out"], 256)
    widths = shapes.narrower(8)
    assert [shapes.narrowed(name, widths) for name in shapes.whole] == [[256, 32, 24], [256, 24, 16]]


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.mixer, self.router, self.experts = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, COUNT), experts()

    def forward(self, stream):
        tokens = self.mixer(stream.cumsum(1)).flatten(0, 1)
        weights, indices = self.router(tokens).softmax(-1).topk(2)
        return stream + self.routed(tokens, indices, weights).view_as(stream)

    def routed(self, tokens, indices, weights):
        return self.experts(tokens, indices, weights)


class Net(nn.Module):
    def __init__(self, block, experts):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(block(experts), block(experts))

    def forward(self, stream):
        return self.blocks(stream).square().mean()


def batch(seed):
    return {"stream": 3 * torch.randn(2, 6, WIDTH, generator=torch.Generator().manual_seed(seed))}


def by_experts(block, experts):
    return Trial(Net(block, experts), passes_for(1, 2), batch(0), microbatches=1)


def factors_match():
    trial = by_experts(Block, Factors)
    # One reference serves both replicas, so its count is put back for the second.
    for block in trial.reference.blocks:
        block.experts.register_forward_hook(lambda experts, *_: setattr(experts, "calls", torch.zeros(COUNT)))
    trial.step(batch(0), batch(1))
    assert trial.model.blocks[0].experts.calls.tolist() == [1] * COUNT


def test_only_what_must_be_narrowed_is(ranks):
    ranks.run(2, factors_match)


class Member(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.shift, self.table = 0.0, None

    def forward(self, rows):
        if self.table is None:
            self.table = torch.linspace(1, 2, WIDTH)
        return super().forward(rows - self.shift).tanh() * self.table


class Counting(Member):
    def forward(self, rows):
        self.shift += 0.1
        return super().forward(rows)


class Telling(Member):
    def forward(self, rows):
        self.size = rows.abs().mean()
        return super().forward(rows)


class Loop(Block):
    def __init__(self, member):
        super().__init__(lambda: nn.ModuleList(member() for _ in range(COUNT)))

    def routed(self, tokens, indices, weights):
        total = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(indices == index)
            if len(rows):
                total = total.index_add(0, rows, self.ask(expert, tokens[rows]) * weights[rows, slots, None])
        return total

    def ask(self, expert, rows):
        with torch.autocast("cpu", torch.bfloat16, enabled=expert is self.experts[3]):
            return expert(rows).to(rows.dtype)


class Conditioning(Loop):
    def ask(self, expert, rows):
        expert.shift = rows.detach().mean(0)
        return expert(rows)


def members_match():
    trial = by_experts(Loop, Member)
    trial.train(batch(0), batch(1), steps=1)
    for module in (*trial.model.modules(), *trial.reference.modules()):
        if isinstance(module, Member):
            module.shift = 0.5
            if module.table is not None:
                module.table.mul_(1)
    trial.step(batch(0), batch(1))


def test_a_listed_expert_has_its_callers_autocast_and_may_have_a_cache_and_a_schedule(ranks):
    ranks.run(2, members_match)


def members_are_refused(block, member, message):
    trial = by_experts(block, member)
    with pytest.raises(sc.StagecutError, match=message):
        trial.pipe.train_step(batch(dist.get_rank()))


@pytest.mark.parametrize(
    ("block", "member", "message"),
    [
        (Loop, Counting, "changes the attribute shift"),
        (Loop, Telling, "changes the attribute size"),
        (Conditioning, Member, "has other attributes"),
    ],
)
def test_a_listed_expert_with_state_of_one_replica_is_refused(ranks, block, member, message):
    ranks.run(2, members_are_refused, block, member, message)


def by_tokens(block, experts):
    *passes, assignment = passes_for(1)
    return Trial(Net(block, experts), [*passes, ContextParallel(2), assignment], batch(0), microbatches=1)


class LateClip(nn.Module):
    def __init__(self, has_weights=False):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH)) if has_weights else 1.0

    def forward(self, tokens):
        return self.scale * (tokens.tanh() if tokens.abs().max() < 1000 else Clip.apply(tokens))


class Unrouted(Block):
    def routed(self, tokens, indices, weights):
        return self.experts(tokens) * weights[:, :1]


def context_matches():
    for experts in (Latest, Rescaled):
        by_tokens(Block, experts).step(batch(0))
    trial = by_tokens(Unrouted, LateClip)
    trial.step({"stream": 1000 * batch(0)["stream"]})


def test_context_ranks_give_all_tokens_and_whole_gradients_to_code_that_needs_them(ranks):
    ranks.run(2, context_matches)


def test_divided_experts_may_take_routing_weights_that_are_made_whole():
    model = transformers.AutoModelForCausalLM.from_config(
        shrink_config(transformers.PhimoeConfig(), layers=2)
    )
    *passes, assignment = passes_for(1)
    example = example_batch(model, length=16)
    program = sc.compile(
        model, [*passes, ContextParallel(2), assignment], example=example, target=sc.Target()
    )
    assert "on its own tokens" in str(program.ir)


def test_context_ranks_refuse_what_they_cannot_divide():
    with pytest.raises(sc.StagecutError, match="backward of their own that mixes tokens"):
        by_tokens(Block, Clipped)
    trial = by_tokens(Block, lambda: Capacity(4.0))
    trial.step(batch(0))
    trial.model.blocks[1].experts.config.factor = 1.0
    with pytest.raises(sc.StagecutError, match="After a change of their attributes"):
        trial.pipe.train_step(batch(0))
    trial = by_tokens(Unrouted, lambda: LateClip(has_weights=True))
    trial.step(batch(0))
    with pytest.raises(sc.StagecutError, match="has begun to use the autograd function Clip"):
        trial.pipe.train_step({"stream": 1000 * batch(0)["stream"]})
