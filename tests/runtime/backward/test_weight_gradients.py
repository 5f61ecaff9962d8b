import copy
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from stagecut.compiler.errors import StagecutError
from tests.support.models import DENSE, MOE, batch_for, tiny
from tests.support.oracle import assert_same, gradients, split
from tests.support.weight_gradients import take_over

both_ways = pytest.mark.parametrize("defer", [False, True], ids=["at_once", "deferred"])


def train(model, losses, defer):
    """Runs each loss's backward under WeightGradients. Returns how many products were put off."""
    grads, queues = take_over(model), []
    with grads.enabled():
        for loss in losses:
            value = loss(model)
            with grads.deferred() if defer else nullcontext() as pending:
                value.backward()
            queues += [pending] if defer else []
        count = sum(map(len, queues))
        for pending in queues:
            pending.run()
    return count


def check(model, loss, defer, products, prepare=lambda model: None):
    """Two backwards match autograd's, and each takes over exactly `products` weight gradients."""
    reference = copy.deepcopy(model)
    prepare(model), prepare(reference)
    loss(reference).backward(), loss(reference).backward()
    assert train(model, [loss, loss], defer) == (2 * products if defer else 0)
    assert_same(dense_gradients(model), dense_gradients(reference))


def dense_gradients(model):
    return {name: None if grad is None else grad.to_dense() for name, grad in gradients(model).items()}


def stack(**embedding_options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 4, **embedding_options), Conv1D(5, 4), nn.Tanh(), nn.Linear(5, 4))


TOKENS = torch.tensor([[1, 2, 2], [0, 6, 2]])


def triple_gradient(weight):
    weight.grad.mul_(3)


def mean_square(model):
    return model(TOKENS).square().mean()


@both_ways
@pytest.mark.parametrize("name", DENSE + MOE)
def test_transformers_models_keep_their_gradients(name, defer):
    microbatches = split(batch_for(name, padded=True), 2)
    losses = [lambda model, each=each: model(**each).loss / 2 for each in microbatches]
    model, reference = tiny(name), tiny(name)
    for loss in losses:
        loss(reference).backward()
    assert bool(train(model, losses, defer)) == defer
    assert_same(gradients(model), gradients(reference))


@given(
    leading=st.lists(st.integers(0, 3), max_size=3),
    widths=st.tuples(st.integers(1, 4), st.sampled_from([1, 3, 40])),
    bias=st.booleans(),
    transposed=st.booleans(),
    strided=st.booleans(),
    defer=st.booleans(),
)
def test_linear_layers_of_any_shape(leading, widths, bias, transposed, strided, defer):
    torch.manual_seed(0)
    model = nn.Module()
    model.layer = Conv1D(*widths[::-1]) if transposed else nn.Linear(*widths, bias=bias)
    model.input = nn.Parameter(torch.randn(*leading, widths[0], 2))

    def loss(model):
        input = model.input[..., 0] if strided else model.input.sum(-1)
        return model.layer(input).sin().sum() / widths[1]

    check(model, loss, defer, products=1)


def test_deferred_weights_wait_while_other_gradients_arrive():
    model = stack()
    grads = take_over(model)
    with grads.enabled():
        with grads.deferred() as pending:
            mean_square(model).backward()
        assert [name for name, grad in gradients(model).items() if grad is not None] == ["1.bias", "3.bias"]
        pending.run()
    assert all(grad is not None for grad in gradients(model).values())


def test_nothing_is_taken_over_outside_a_step():
    model = stack()
    grads = take_over(model)
    with grads.deferred() as outside:
        mean_square(model).backward()
    with grads.enabled(), grads.deferred() as inside:
        mean_square(model).backward()
        assert (len(outside), len(inside)) == (0, 3)
        inside.run()


@both_ways
@pytest.mark.parametrize(
    ("options", "products"),
    [
        ({"padding_idx": 2}, 3),
        ({"padding_idx": 0}, 3),
        ({"padding_idx": -1}, 3),
        ({"max_norm": 0.5}, 2),
        ({"sparse": True}, 2),
        ({"scale_grad_by_freq": True}, 2),
    ],
)
def test_embedding_options(options, products, defer):
    check(stack(**options), mean_square, defer, products)


@both_ways
@pytest.mark.parametrize("sparse", [False, True])
def test_a_weight_that_is_tied_and_also_used_directly(sparse, defer):
    model = stack(sparse=sparse).append(nn.Linear(4, 7))
    model[4].weight = model[0].weight
    check(model, lambda model: mean_square(model) + model[0].weight.sin().mean(), defer, 4 - sparse)


@both_ways
def test_outputs_may_be_edited_in_place(defer):
    check(stack(), lambda m: m[3](m[1](m[0](TOKENS).mul_(2)).relu_()).add_(1).square().mean(), defer, 3)


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, defer):
    def loss(model):
        return checkpoint(model[1:], model[0](TOKENS), use_reentrant=reentrant).square().mean()

    check(stack(), loss, defer, products=3)


@both_ways
@pytest.mark.parametrize(
    "prepare",
    [
        lambda model: model[3].weight.register_hook(lambda grad: grad * 3),
        lambda model: model[0].weight.register_hook(lambda grad: grad * 3),
        lambda model: model[3].weight.register_post_accumulate_grad_hook(triple_gradient),
        lambda model: model[1].weight.requires_grad_(False),
        lambda model: parametrizations.weight_norm(model[3]),
        lambda model: setattr(model[3].weight, "grad_dtype", torch.float64),
        lambda model: setattr(model[1], "forward", lambda x: x @ model[1].weight * 2),
    ],
    ids=["hook", "embedding_hook", "late_hook", "frozen", "parametrized", "grad_dtype", "own_forward"],
)
def test_weights_that_need_autograd_are_left_to_it(prepare, defer):
    check(stack(), mean_square, defer, products=2, prepare=prepare)


@both_ways
def test_subclasses_keep_their_own_forward(defer):
    class Scaled(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens) * 3

    class Squashed(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() + nn.functional.linear(x, self.weight * 2)

    check(nn.Sequential(Scaled(7, 4), Squashed(4, 3)), mean_square, defer, products=2)


@both_ways
def test_autocast(defer):
    def loss(model):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return mean_square(model)

    check(stack(), loss, defer, products=1)


@both_ways
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("of_weights", [False, True])
def test_a_forward_that_takes_gradients_itself(of_weights, create_graph, defer):
    def loss(model):
        hidden = model[0](TOKENS)
        value = model[1:](hidden).square().mean()
        wanted = [model[0].weight, model[3].weight] if of_weights else [hidden]
        slopes = torch.autograd.grad(value, wanted, retain_graph=True, create_graph=create_graph)
        return value + sum(slope.square().sum() for slope in slopes)

    check(stack(), loss, defer, products=3)


def test_a_compiled_model_traces_the_plain_layers():
    def loss(model):
        return torch.compile(model, backend="eager", fullgraph=True)(TOKENS).square().mean()

    check(stack(), loss, defer=True, products=0)


def test_the_gradient_goes_to_the_weight_held_at_the_call():
    model, reference = stack(), stack()
    grads, old = take_over(model), model[3].weight
    model[3].weight = nn.Parameter(old.detach().clone())
    with grads.enabled():
        mean_square(model).backward()
    mean_square(reference).backward()
    assert old.grad is None
    assert_same(gradients(model), gradients(reference))


def test_bf16_is_as_close_to_the_truth_as_autograd():
    tokens = torch.randint(3, (2, 300), generator=torch.Generator().manual_seed(0))
    losses = [lambda model: model(tokens).square().mean()] * 4
    ours, plain = stack().bfloat16(), stack().bfloat16()
    exact = copy.deepcopy(plain).double()
    for loss in losses:
        loss(plain).backward(), loss(exact).backward()
    train(ours, losses, defer=False)
    for mine, theirs, truth in zip(ours.parameters(), plain.parameters(), exact.parameters(), strict=True):
        rounding = torch.finfo(torch.bfloat16).eps * truth.grad.norm()
        assert (mine.grad - truth.grad).norm() <= (theirs.grad - truth.grad).norm() + rounding


def test_an_operand_changed_before_its_product_is_refused():
    layer, input = nn.Linear(2, 2), torch.ones(1, 2)
    grads = take_over(layer)
    with grads.enabled():
        with grads.deferred() as pending:
            layer(input).sum().backward()
        input.zero_()
        with pytest.raises(StagecutError, match="changed in place"):
            pending.run()


def test_products_that_never_ran_are_reported():
    model = stack()
    grads = take_over(model)
    with pytest.raises(StagecutError, match="3 weight gradients"), grads.enabled(), grads.deferred():
        mean_square(model).backward()
