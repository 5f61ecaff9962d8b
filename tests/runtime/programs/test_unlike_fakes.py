"""The model's code would go another way on fake tensors, or under lowering, than it does by itself."""

import array
import collections
import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, matches, net

HERE = "test_unlike_fakes.py:"


def after_the_blocks(function, **members):
    return net(lambda self, x: function(self, Stack.run(self, x)), **members)


def ring():
    return (torch.eye(WIDTH) + torch.eye(WIDTH).roll(1, 0)).to_sparse()


def sparse_attribute():
    def spread(self, x):
        return torch.sparse.mm(self.edges, x.T).T if self.edges.is_sparse else x @ self.edges.softmax(0)

    return Case(after_the_blocks(spread, edges=ring()))


def sparse_global_that_decays():
    edges = ring()
    model = after_the_blocks(lambda self, x: torch.sparse.mm(edges.mul_(0.9), x.T).T)
    return Case(model, state=edges.to_dense)


def entries_of_a_sparse_buffer():
    def reweighted(self, x):
        weights = self.edges.values() / len(self.edges.values())
        return x.index_add(1, self.edges.indices()[0], x[:, self.edges.indices()[1]] * weights)

    return Case(net(lambda self, x: Stack.run(self, reweighted(self, x)), edges=ring()))


def attribute_that_becomes_sparse():
    model = after_the_blocks(lambda self, x: x * (1 + self.edges.is_sparse), edges=ring().to_dense())
    return Case(model, edit=lambda step: step == 1 and setattr(model, "edges", ring()), lowerings=3)


def sparse_result_of_activations():
    def spread(self, x):
        edges = (x @ x.T).sigmoid().to_sparse()
        return torch.sparse.mm(edges, x) * edges.detach().values().mean() if edges.is_sparse else x

    return Case(after_the_blocks(spread))


def bound_of_a_slice_that_is_an_array():
    model = after_the_blocks(lambda self, x: x / x[:, : self.bound].shape[1], bound=np.array(2))
    return Case(model, edit=lambda step: model.bound.fill(2 + step), lowerings=4)


def rate_that_reaches_zero():
    model = after_the_blocks(lambda self, x: x * (1 + (F.dropout(x, self.rate) is x)), rate=0.5)
    return Case(model, edit=lambda step: setattr(model, "rate", (0.5, 0.4, 0.0)[step]), lowerings=4)


def index_array_that_each_block_shuffles():
    def block(self, x, result):
        self.order[:] = np.roll(self.order, 1)
        return result[:, self.order]

    model = net(block=block)
    for each in model.blocks:
        each.order = np.arange(WIDTH)
    return Case(model)


def mask_that_a_counter_refreshes_through_data():
    def block(self, x, result):
        self.calls += 1
        if self.calls % 4 == 0:
            self.mask.data.mul_(0.7)
        return result * self.mask

    model = net(block=block)
    for each in model.blocks:
        each.calls = 0
        each.register_buffer("mask", torch.ones(WIDTH))
    return Case(model, lowerings=8)


def constant_that_blocks_change_through_numpy():
    class Decaying(Block):
        def forward(self, x, gains):
            result = super().forward(x) * gains.clone()
            gains.numpy()[:] *= 0.9
            return result

    class Net(Stack):
        def run(self, x):
            gains = torch.ones(WIDTH)
            return functools.reduce(lambda hidden, block: block(hidden, gains), self.blocks, x)

    return Case(Net(block=Decaying))


def workspace_in_a_cache(in_a_block):
    workspaces = {}

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = torch.cos(x, out=workspaces.setdefault(x.shape, torch.empty_like(x)))
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.slope

    if not in_a_block:
        return Case(net(lambda self, x: Stack.run(self, Sine.apply(x))))
    model = net()
    model.blocks[0] = net(block=lambda self, x, result: Sine.apply(result)).blocks[0]
    return Case(model)


def statistics_that_begin_to_be_tracked():
    model = net(block=lambda self, x, result: result + self.batch_norm(torch.cat([x, x.cos()]))[:2] / 9)
    for each in model.blocks:
        each.batch_norm = nn.BatchNorm1d(WIDTH)

    def edit(step):
        for each in model.blocks:
            each.batch_norm.track_running_stats = step > 0

    means = lambda: [each.batch_norm.running_mean for each in model.blocks]  # noqa: E731
    return Case(model, edit=edit, state=means, lowerings=4)


def expanded_buffer():
    model = after_the_blocks(
        lambda self, x: x * (self.gains.sum(0) if self.gains.stride(0) else self.gains[0])
    )
    model.register_buffer("gains", torch.ones(WIDTH).expand(3, WIDTH))
    return Case(model)


def index_that_rotates(kind):
    def permuted(self, x):
        self.order.append(self.order[0])
        del self.order[0]
        return x[:, self.order]

    return lambda: Case(after_the_blocks(permuted, order=kind(range(WIDTH))), lowerings=8)


def size_from_a_counter():
    def scaled(self, x):
        self.calls += 1
        return x * (1 + len((torch.tensor([self.calls]) > 3).nonzero()))

    return Case(after_the_blocks(scaled, calls=0), lowerings=8)


def frozen_encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)
    return nn.TransformerEncoder(layer, 2).requires_grad_(False).eval()


def padded(encoder, x):
    padding = torch.arange(3) >= torch.tensor([[3], [1]])
    return encoder(x[:, None].repeat(1, 3, 1), src_key_padding_mask=padding).mean(1)


def padded_places_of_a_frozen_encoder():
    torch.manual_seed(0)
    forward = lambda self, x, y: Stack.forward(self, padded(self.encoder, x), y)  # noqa: E731
    return Case(net(forward=forward, encoder=frozen_encoder()))


@pytest.mark.parametrize(
    "build",
    [
        sparse_attribute,
        sparse_global_that_decays,
        entries_of_a_sparse_buffer,
        attribute_that_becomes_sparse,
        sparse_result_of_activations,
        constant_that_blocks_change_through_numpy,
        bound_of_a_slice_that_is_an_array,
        rate_that_reaches_zero,
        expanded_buffer,
        pytest.param(index_that_rotates(collections.deque), id="deque"),
        pytest.param(index_that_rotates(lambda items: array.array("l", items)), id="array"),
        size_from_a_counter,
        padded_places_of_a_frozen_encoder,
    ],
)
def test_right(build):
    matches(build, 2, steps=3)


def on_two_ranks():
    for build in (index_array_that_each_block_shuffles, mask_that_a_counter_refreshes_through_data):
        matches(build, 2, steps=3)
    for in_a_block in (False, True):
        matches(functools.partial(workspace_in_a_cache, in_a_block), 2, steps=2)
    matches(statistics_that_begin_to_be_tracked, 2, steps=2)


def test_a_backward_pass_sees_the_memory_that_its_forward_pass_saved(ranks):
    ranks.run(2, on_two_ranks)


def test_a_write_to_a_constant_that_microbatches_share_is_refused():
    class Watched(Block):
        def forward(self, x, largest):
            return LargestGradient.apply(super().forward(x), largest)

    class Net(Stack):
        def run(self, x):
            return self.blocks[1](self.blocks[0](x, torch.ones(())), torch.ones(()))

    model = Net(2, block=Watched)
    with pytest.raises(sc.StagecutError, match="All microbatches share it"):
        sc.Pipeline(compiled(Case(model), 1), microbatches=2).train_step(rows(4))


def test_an_evaluation_that_goes_without_the_fast_path_warns():
    case = padded_places_of_a_frozen_encoder()
    case.model.encoder.requires_grad_().train()
    with pytest.warns(UserWarning, match="encoder may lack zeros at padded places"):
        sc.Pipeline(compiled(case, 2), microbatches=2).eval_step(rows(4))


def takes_from_a_generator(self, x):
    with contextlib.suppress(Exception):
        return x * next(self.gains)
    return x


def calls_backward(self, x):
    with contextlib.suppress(BaseException):
        self.head(x.detach()).sum().backward()
    return x


def branches_with_cond(self, x):
    return torch.cond(x.mean() > 0, lambda each: each.sin(), lambda each: each / 2, (x,))


class LargestGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, largest):
        ctx.largest = largest
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.largest.copy_(gradient.abs().max())
        return gradient, None


def asks_for_overrides(self, x):
    return x * 2 if torch.overrides.has_torch_function((x,)) else x


def scales_by_what_the_backward_pass_wrote(self, x):
    x = LargestGradient.apply(x * self.scale, self.largest)
    self.scale = 1 / self.largest
    return x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (takes_from_a_generator, "takes items from"),
        (calls_backward, "calls backward itself"),
        (asks_for_overrides, "asks for torch function overrides,"),
        (branches_with_cond, "calls torch's cond"),
        (scales_by_what_the_backward_pass_wrote, "an earlier forward call kept"),
    ],
)
def test_refused_on_two_stages(function, cause):
    model = after_the_blocks(function, gains=(each for each in range(9)), scale=torch.ones(()))
    model.register_buffer("largest", torch.ones(()))
    with pytest.raises(sc.StagecutError, match=f"{cause} .*{HERE}"):
        sc.Pipeline(compiled(Case(model), 2), microbatches=2).train_step(rows(4))
