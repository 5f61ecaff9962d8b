"""Under bf16 the user's code gets the gradients that it has in fp32, as closely as under autocast."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from tests.support import research
from tests.support.oracle import gradients
from tests.support.plain import WIDTH, Stack, rows


def error_in_fp32(self, x, y):
    """Older versions of torch need it."""
    return F.mse_loss(research.prediction(self, x, y).float(), y)


net = functools.partial(research.net, forward=error_in_fp32)


def part(forward, **members):
    module = type("Part", (nn.Module,), {"forward": forward})()
    for name, each in members.items():
        setattr(module, name, each)
    return module


def frozen(values):
    return nn.Parameter(values, requires_grad=False)


def waves(angles):
    return torch.cat([angles.sin(), angles.cos()], -1)


def conditioned_on(steps, module):
    """The module's result for two time steps is added before the blocks."""

    def run(self, x):
        return Stack.run(self, x + self.part(torch.tensor(steps)).to(x.dtype))

    return net(run, part=module)


def fourier_features():
    def forward(self, t):
        return waves(t[:, None] * self.frequencies * 2 * math.pi)

    return conditioned_on([0.737, 0.913], part(forward, frequencies=frozen(torch.linspace(-41.3, 37.7, 4))))


def outer_product_with_frequencies():
    def forward(self, t):
        return waves(torch.einsum("i,j->ij", t.type(self.frequencies.dtype), self.frequencies))

    return conditioned_on([1001.0, 1003.0], part(forward, frequencies=frozen(0.31 ** torch.arange(4))))


def time_step_of_a_module_with_a_gain():
    def forward(self, t):
        return waves(t.float()[:, None] * 0.5 ** torch.arange(4)) * self.gain

    return conditioned_on([777.7, 901.3], part(forward, gain=nn.Parameter(torch.ones(WIDTH))))


def indices_in_floats():
    table = nn.Parameter(torch.arange(1100.0 * WIDTH).sin().view(-1, WIDTH))
    return conditioned_on([777.0, 1001.0], part(lambda self, t: self.table[t.long()], table=table))


def raw_data_with_an_offset():
    def forward(self, x, y):
        return F.mse_loss(self.head(self.run(self.embed(self.centre(x + 1000)))).float(), y)

    centre = part(lambda self, x: (x - x.mean(-1, True)) * self.gain, gain=nn.Parameter(torch.ones(WIDTH)))
    return net(forward=forward, centre=centre)


def angles_beside_a_mixed_product():
    def block(self, x, result):
        angles = torch.tensor([[1001.0], [1003.0]]) @ (0.31 ** torch.arange(4))[None]
        return (result * waves(angles)) @ self.linear.weight

    return net(block=block)


def product_of_activations_with_autocast_off():
    def block(self, x, result):
        with torch.autocast("cpu", enabled=False):
            return F.linear(result.to(x.dtype), self.linear.weight.T)

    return net(block=block, run=lambda self, x: Stack.run(self, x.to(self.head.weight.dtype)))


def layer_that_forward_converts():
    def run(self, x):
        return Stack.run(self, x) * self.router.float()(x.float()).sigmoid().to(x.dtype)

    return net(run, router=nn.Linear(WIDTH, WIDTH))


def masked_linear():
    class Masked(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight * self.mask, self.bias)

    model = net()
    for each in model.blocks:
        each.linear = Masked(WIDTH, WIDTH)
        each.linear.register_buffer("mask", torch.ones(WIDTH, WIDTH).tril())
    return model


def attention_with_an_fp32_table():
    def block(self, x, result):
        turned = (result * torch.linspace(0.5, 1, WIDTH))[None]
        return F.scaled_dot_product_attention(turned, turned, result[None])[0]

    return net(block=block)


def batch_times_a_weight_in_the_glue():
    def forward(self, x, y):
        return F.mse_loss(self.head(self.run(x @ self.embed.weight + self.embed.bias)).float(), y)

    return net(forward=forward)


def parametrized(apply):
    def build():
        apply((model := net()).blocks[2].linear)
        return model

    return pytest.param(build, id=f"{apply.__module__}.{apply.__name__}")


def in_bf16(model):
    passes = [LeafFusion(), BlockGrouping(), StageAssignment(2)]
    return sc.compile(model, passes, example=rows(2), target=sc.Target(precision="bf16"))


@pytest.mark.parametrize(
    "build",
    [
        fourier_features,
        outer_product_with_frequencies,
        time_step_of_a_module_with_a_gain,
        indices_in_floats,
        raw_data_with_an_offset,
        angles_beside_a_mixed_product,
        product_of_activations_with_autocast_off,
        layer_that_forward_converts,
        masked_linear,
        attention_with_an_fp32_table,
        batch_times_a_weight_in_the_glue,
        parametrized(parametrizations.spectral_norm),
        parametrized(parametrizations.orthogonal),
        parametrized(nn.utils.spectral_norm),
    ],
)
def test_each_gradient_is_near_the_plain_one(build):
    def seeded():
        torch.manual_seed(0)
        return build()

    (plain := seeded())(*rows(2)).backward()
    peer = seeded()
    with torch.autocast("cpu"):
        loss = peer(*rows(2))
    loss.backward()
    pipe = sc.Pipeline(in_bf16(seeded()), microbatches=1)
    pipe.train_step(rows(2))
    ours, autocast = pipe.full_gradients(), gradients(peer)
    for name, exact in gradients(plain).items():
        if exact is not None:
            allowed = max(0.05 * exact.norm(), 2 * min((autocast[name] - exact).norm(), 0.1 * exact.norm()))
            assert (ours[name] - exact).norm() <= allowed, name


def test_the_plan_names_both():
    assert "1 weight(s) stay in fp32, as the model needs: part.frequencies" in str(
        in_bf16(fourier_features()).plan
    )
    assert "those products are cast" in str(in_bf16(masked_linear()).plan)


def test_a_norm_or_a_sine_of_activations_stays_in_bf16():
    def block(self, x, result):
        return (
            (result - result.mean(-1, True)) * self.gain + (self.gain * result).sin() + self.gain.exp().pow(2)
        )

    model = net(block=block)
    for each in model.blocks:
        each.gain = nn.Parameter(torch.ones(WIDTH))
    plan = str(in_bf16(model).plan)
    assert "stay in fp32" not in plan
    assert "are cast" not in plan


def test_a_layer_that_is_called_on_fp32_on_purpose_stays_in_it():
    model = net(block=lambda self, x, result: result * self.router(x.float()).sigmoid().to(x.dtype))
    for each in model.blocks:
        each.router = nn.Linear(WIDTH, WIDTH, bias=False)
    assert "4 weight(s) stay in fp32, as the model needs: blocks.0.router" in str(in_bf16(model).plan)


def test_a_layer_that_gets_fp32_with_autocast_off_stays_in_it():
    def block(self, x, result):
        with torch.autocast("cpu", enabled=False):
            gates = self.router(F.layer_norm(x.float(), (WIDTH,)) + 300).sigmoid()
        return result * gates.to(x.dtype)

    model = net(block=block)
    for each in model.blocks:
        each.router = nn.Linear(WIDTH, WIDTH, bias=False)
    assert "4 weight(s) stay in fp32, as the model needs: blocks.0.router" in str(in_bf16(model).plan)


def test_so_does_one_that_the_models_own_forward_calls():
    def run(self, x):
        with torch.autocast("cpu", enabled=False):
            gates = self.router(F.layer_norm(x.float(), (WIDTH,)) + 300).sigmoid()
        return Stack.run(self, x) * gates.to(x.dtype)

    model = net(run, router=nn.Linear(WIDTH, WIDTH, bias=False))
    assert "1 weight(s) stay in fp32, as the model needs: router" in str(in_bf16(model).plan)


def test_autocast_off_around_the_whole_model_leaves_it_in_bf16():
    def forward(self, x, y):
        with torch.autocast("cpu", enabled=False):
            return error_in_fp32(self, x, y)

    assert "stay in fp32" not in str(in_bf16(net(forward=forward)).plan)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x, gates: torch.zeros_like(x).index_add_(0, torch.arange(len(x)), x * gates),
        lambda x, gates: torch.lerp(x, x.sin(), gates),
        lambda x, gates: checkpoint(lambda: x @ (gates.T @ gates), use_reentrant=False),
    ],
)
def test_a_weight_stays_in_bf16_with_a_warning_if_a_call_would_refuse_fp32(mix):
    model = net(block=lambda self, x, result: mix(result, self.router(x.float()).sigmoid()))
    for each in model.blocks:
        each.router = nn.Linear(WIDTH, WIDTH, bias=False)
    with pytest.warns(UserWarning, match=r"blocks\.0\.router\.weight computes in bf16"):
        pipe = sc.Pipeline(in_bf16(model), microbatches=1)
    assert pipe.train_step(rows(2)).isfinite()


def generates():
    model = masked_linear()
    type(model).generate = lambda self, x: self.head(self.run(self.embed(x)))
    expected = model.generate(rows(2)[0])
    assert (sc.Pipeline(in_bf16(model)).generate(rows(2)[0]) - expected).norm() < 0.02 * expected.norm()


def test_generation_has_mixed_products_too(ranks):
    generates()
    ranks.run(2, generates)


def test_a_mixed_product_that_only_evaluation_has():
    def build():
        return net(
            block=lambda self, x, result: result if self.training else result @ torch.eye(WIDTH).flip(0)
        )

    pipe = sc.Pipeline(in_bf16(build()), microbatches=1)
    assert pipe.eval_step(rows(2)).item() == pytest.approx(build().eval()(*rows(2)).item(), rel=0.02)
