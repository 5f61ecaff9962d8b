"""Single operations between a column and a row product, with all ranks in one process."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import stagecut as sc
from stagecut.passes import (
    BlockGrouping,
    ContextParallel,
    KernelRule,
    LeafFusion,
    StageAssignment,
    TensorParallel,
)
from tests.support.layouts import Trial

WIDTH, HIDDEN = 4, 12


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.up, self.down = middle, nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.gain = nn.Parameter(torch.randn(HIDDEN))

    def forward(self, x):
        return x + self.down(self.middle(self.up(x.tanh()), self.gain)) / 4


class Stack(nn.Sequential):
    def forward(self, x):
        return super().forward(x).square().mean()


def trial(middles, degree=2, kind=TensorParallel, length=5, **options):
    torch.manual_seed(0)
    model, example = Stack(*map(Block, middles)), (torch.randn(2, length, WIDTH),)
    passes = [LeafFusion(), BlockGrouping([Block]), kind(degree, **options), StageAssignment()]
    done = Trial(model, passes, example, microbatches=1)
    done.step(example)
    return done.pipe.plan.to_dict()


def heads(x):
    return x.unflatten(-1, (6, 2))


def scan_merged_heads(x, gain):
    merged = heads(x).transpose(1, 2).reshape(12, 5, 2)
    return merged.cumsum(1).view(2, 6, 5, 2).movedim(1, 2).flatten(2)


def write_slices(x, gain):
    buffer = heads(x).new_empty(2, 5, 6, 2)
    buffer[..., :1].copy_(heads(x)[..., 1:])
    buffer[..., 1] = heads(x).sum(-1)
    return buffer.flatten(-2)


def write_in_place(x, gain):
    x += gain
    return functional.relu(x, inplace=True)


def write_to_a_view(x, gain):
    x[:, 0].mul_(2)
    return x


def hook(x, gain):
    x.register_hook(lambda gradient: gradient / gradient.norm())
    return x.sin() + x


def write_under_no_grad(x, gain):
    with torch.no_grad():
        x.clamp_(-0.3, 0.3)
    return x.sin()


def write_after_a_copy(x, gain):
    x += gain
    copied = x.unflatten(-1, (2, 6)).transpose(1, 2).contiguous()  # With one head, it is a view.
    x *= 2
    return x + copied.transpose(1, 2).flatten(2)


def write_through_a_reshape(x, gain):
    x = x.sin()
    x.reshape(-1)[:50].mul_(2)
    return x


def name_strides(x, gain):
    return x.transpose(0, 1).sin().as_strided((2, 5, HIDDEN), (5 * HIDDEN, HIDDEN, 1))


class ScaleByShape(nn.Module):
    def forward(self, x):
        return (x * (x.shape[-1] / x.shape[-2])).sin() + x


class WithoutGain(nn.Sequential):
    def forward(self, x, gain):
        return super().forward(x)


@pytest.mark.parametrize("kind", [TensorParallel, ContextParallel])
def test_a_view_whose_shape_depends_on_data_keeps_its_own_arguments(kind):
    trial([lambda x, gain: x * x[x[..., 0] > 0].view(-1, 2).square().mean()] * 2, kind=kind)


class Fusing(nn.Module):
    """As MobileViT, it joins a value to a branch from it, so that one rank needs all of the value."""

    def __init__(self):
        super().__init__()
        self.first, self.branch = (
            nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), nn.BatchNorm1d(WIDTH)) for _ in range(2)
        )
        self.fuse = nn.Conv1d(2 * WIDTH, WIDTH, 1)

    def forward(self, x):
        x = self.first(x).tanh()
        return self.fuse(torch.cat([x, self.branch(x)], 1))


def test_no_rank_convolves_zero_channels():
    torch.manual_seed(0)
    passes = [LeafFusion(), BlockGrouping([Fusing]), TensorParallel(2), StageAssignment()]
    example = (torch.randn(2, WIDTH, 5),)
    Trial(Stack(Fusing(), Fusing()), passes, example, microbatches=1).step(example)


DIVIDED = [
    lambda x, gain: torch.stack([x[..., 1::2].sin(), x[..., ::2]], -1).flatten(-2),
    lambda x, gain: torch.cat([x[..., 7:], x[..., :7].sin()], -1),
    lambda x, gain: torch.cat(x.split([3, 4, 5], -1)[::-1], -1),
    lambda x, gain: x.chunk(3, -1)[1].repeat_interleave(3, -1),
    lambda x, gain: x.narrow(-1, 3, 6)[..., None].expand(-1, -1, -1, 2).reshape_as(x),
    lambda x, gain: torch.view_as_real(torch.view_as_complex(heads(x)) * 1j).flatten(2),
    scan_merged_heads,
    lambda x, gain: torch.einsum("bshd,bthd,bthe->bshe", heads(x), heads(x.sin()), heads(x)).flatten(2),
    lambda x, gain: functional.layer_norm(heads(x), (2,), gain[:2], eps=0.5).flatten(2),
    lambda x, gain: functional.layer_norm(x, (HIDDEN,), gain, gain.sin()),
    lambda x, gain: functional.rms_norm(x, (HIDDEN,), gain),
    lambda x, gain: x * x.square().mean(-1, keepdim=True).rsqrt() * (1 + gain),
    lambda x, gain: functional.conv1d(x.mT, gain.view(-1, 1, 1).repeat(1, 1, 3), padding=1, groups=HIDDEN).mT,
    lambda x, gain: (heads(x) - heads(x).max(-1, keepdim=True).values).softmax(1).flatten(2),
    lambda x, gain: functional.pad(x[:, [0, 2, 1]], (0, 0, 1, 1)).flip(1).where(x > 0, gain),
    write_slices,
    write_in_place,
    write_after_a_copy,
    WithoutGain(ScaleByShape()),
]  # fmt: skip
WHOLE = [
    lambda x, gain: x.softmax(-1),
    lambda x, gain: x.roll(1, -1),
    lambda x, gain: x[..., torch.arange(HIDDEN).flip(0)],
    lambda x, gain: x / x.amax(),
    lambda x, gain: x.flip(1, 2),
    lambda x, gain: x.cumsum(axis=2),
    write_to_a_view,
    hook,
    write_under_no_grad,
    write_through_a_reshape,
    name_strides,
    lambda x, gain: x + torch.embedding(x[0, :4], torch.tensor([0, 3, 1, 0, 2])),
]


def gathers(plan):
    return sum(row["forward"] for row in plan["collectives"] if row["kind"] == "all-gather")


def test_operations_with_a_rule_need_no_gather():
    plan = trial(DIVIDED)
    assert gathers(plan) == 0
    assert not [note for note in plan["notes"] if "no rule" in note]


@pytest.mark.slow
def test_uneven_parts_of_units_and_of_tokens():
    trial(DIVIDED + WHOLE, degree=5, sequence=True)


def test_an_operation_without_a_rule_is_computed_whole_and_named():
    notes = "\n".join(trial(WHOLE)["notes"])
    for name in ("softmax", "roll"):
        assert f"{name} (test_rules.py:" in notes
    assert "% of the blocks' work" in notes


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(y := x.tanh(), gain)
        return y * gain

    @staticmethod
    def backward(ctx, gradient):
        y, gain = ctx.saved_tensors
        return gradient * gain * (1 - y**2), (gradient * y).sum((0, 1))


class ClipGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient / gradient.norm())


@torch.library.custom_op("stagecut_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda ctx, gradient: 2 * gradient)
KERNELS = [lambda x, gain: Squash.apply(x, gain), lambda x, gain: doubled(x)]


def test_a_kernel_is_divided_only_by_a_rule_since_its_backward_may_mix():
    plan = trial([*KERNELS, lambda x, gain: ClipGradient.apply(x)])
    assert gathers(plan) == 3
    rules = {Squash: KernelRule({0: "...c", 1: "c"}, "...c"), doubled: KernelRule({0: "..."}, "...")}
    plan = trial(KERNELS, rules=rules | {heads: rules[doubled]})
    assert gathers(plan) == 0
    assert [note for note in plan["notes"] if "is not used" in note and ".heads" in note]


class Mix(nn.Module):
    def forward(self, x, everything):
        return x * everything.sum(-1, keepdim=True)


class MixWithItself(nn.Sequential):
    def forward(self, x, gain):
        return self[0](x, x)


def test_a_tensor_that_is_also_passed_without_a_pattern_is_whole():
    trial([MixWithItself(Mix())], rules={Mix: KernelRule({0: "..."}, "...")})


class Experts(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.finish, self.num_experts = finish, 5
        self.up, self.down = (nn.Parameter(torch.randn(5, *each)) for each in [(8, HIDDEN), (HIDDEN, 8)])

    def forward(self, x, indices, weights):
        result = torch.zeros_like(x)
        for expert in range(self.num_experts):
            tokens, choices = torch.where(indices == expert)
            own = (x[tokens] @ self.up[expert].T).relu() @ self.down[expert].T
            result.index_add_(0, tokens, self.finish(own, x[tokens], expert) * weights[tokens, choices, None])
        return result


class Routed(nn.Module):
    def __init__(self, finish, kind=Experts):
        super().__init__()
        self.router, self.experts = nn.Linear(HIDDEN, 5), kind(finish)

    def forward(self, x, gain):
        weights, indices = self.router(x.flatten(0, 1)).softmax(-1).topk(2)
        return self.experts(x.flatten(0, 1), indices, weights).view_as(x)


@pytest.mark.parametrize(
    ("finish", "is_divided"),
    [
        (lambda own, x, expert: own, True),
        (lambda own, x, expert: own.clamp(-7, 7), False),
        (lambda own, x, expert: own + x if expert == 4 else own, False),
        (lambda own, x, expert: own + (x - x.detach()), False),
    ],
    ids=["plain", "clamped", "last adds its input", "only the gradient differs"],
)
def test_experts_are_divided_only_if_their_terms_add_up(finish, is_divided):
    notes = "\n".join(trial([Routed(finish)])["notes"])
    assert ("Experts (" not in notes) == is_divided


def test_experts_stay_whole_if_only_their_weights_gradients_do_not_add_up():
    class ClippedExperts(Experts):
        def forward(self, x, indices, weights):
            up, down = ClipGradient.apply(self.up)[indices], self.down[indices]
            hidden = torch.einsum("tw,tkuw->tku", x, up).relu()
            return torch.einsum("tku,tkwu,tk->tw", hidden, down, weights)

    assert "ClippedExperts (" in "\n".join(trial([Routed(None, ClippedExperts)])["notes"])


@pytest.mark.parametrize(("length", "capacity"), [(5, None), (5, 3), (600, None), (600, 400)])
def test_experts_with_a_capacity_get_all_tokens(length, capacity):
    class LimitedExperts(Experts):
        def forward(self, x, indices, weights):
            places = functional.one_hot(indices, 5).sum(1).cumsum(0).gather(1, indices)
            return super().forward(x, indices, weights * (places <= capacity))

    layer = Routed(lambda own, x, expert: own, LimitedExperts if capacity else Experts)
    notes = "\n".join(trial([layer], kind=ContextParallel, length=length)["notes"])
    assert ("Experts" in notes) == bool(capacity)


@pytest.mark.parametrize("kind", [TensorParallel, ContextParallel])
def test_a_closed_module_around_the_blocks_is_named_as_the_cause(kind):
    model = nn.Sequential(Stack(Block(torch.mul), Block(torch.mul)))
    passes = [LeafFusion([Stack]), BlockGrouping(), kind(2), StageAssignment()]
    with pytest.raises(sc.StagecutError, match=r"divides nothing.*cannot be opened.*keeps it whole"):
        sc.compile(model, passes, example=(torch.randn(2, 5, WIDTH),))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorParallel(0), "degree"),
        (lambda: TensorParallel(2, sequence="yes"), "True or False"),
        (lambda: TensorParallel(2, rules={Squash: "..."}), "KernelRule"),
        (lambda: KernelRule({0: "aa"}, "a"), "no pattern"),
        (lambda: KernelRule("...", "..."), "map arguments"),
        (lambda: trial(KERNELS, rules={Squash: KernelRule({0: "c"}, "...c")}), "3 dimensions"),
        (lambda: trial(KERNELS, degree=13), "divides nothing"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(sc.StagecutError, match=message):
        make()
