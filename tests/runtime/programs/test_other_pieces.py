"""Code that no recording shows reaches for what another piece has: its weights, gradients and settings."""

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from tests.support.plain import WIDTH, Stack, rows
from tests.support.research import Case, error, matches, net

HERE = "test_other_pieces.py:"


def with_a_spike(step):
    x, y = rows(seed=step)
    return x * (30 if step == 1 else 1), y


class Alarm(nn.Module):
    """Lowering takes a tensor's truth for True, so `is_guessed` decides whether it sees the branch."""

    def __init__(self, act, is_guessed):
        super().__init__()
        self.act, self.is_guessed = act, is_guessed

    def forward(self, x):
        largest = x.abs().max()
        if largest > 8 if self.is_guessed else not largest <= 8:
            self.act(x)
        return x * 1


def on_a_spike(act, is_guessed=False, run=Stack.run, **attributes):
    model = net(lambda self, x: run(self, self.alarm(x)), **attributes)
    model.alarm = Alarm(lambda x: act(model), is_guessed)
    return Case(model, batch=with_a_spike, lowerings=4)


def then_last(self, x):
    return self.last(Stack.run(self, x))


def guessed_slope():
    return on_a_spike(
        lambda model: setattr(model.last, "negative_slope", 0.5), True, then_last, last=nn.LeakyReLU()
    )


def guessed_mode():
    return on_a_spike(lambda model: model.last.eval(), True, then_last, last=nn.BatchNorm1d(WIDTH))


def guessed_child():
    def act(model):
        model.blocks[3].dropout = nn.Tanh()

    return on_a_spike(act, True)


def guessed_freezing():
    def run(self, x):
        return Stack.run(self, x) * (self.gain if self.gain.requires_grad else 2.0)

    gain = nn.Parameter(torch.ones(WIDTH))
    return on_a_spike(lambda model: model.gain.requires_grad_(False), True, run, gain=gain)


def late_forward():
    def act(model):
        model.blocks[3].dropout.forward = torch.tanh

    return on_a_spike(act)


def late_freezing():
    return on_a_spike(lambda model: model.blocks[3].requires_grad_(False))


def late_hook_on_a_weight():
    return on_a_spike(lambda model: model.head.weight.register_hook(lambda gradient: gradient / 2))


def late_zero_grad():
    return on_a_spike(lambda model: model.zero_grad())


def late_write_to_a_weight():
    return on_a_spike(lambda model: model.head.bias.data.add_(1))


def hook_that_clips_all():
    model = net()

    def clip(weight):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    model.embed.weight.register_post_accumulate_grad_hook(clip)
    return Case(model)


def hook_that_clips_its_closures_weights():
    def run(self, x):
        weights = list(self.parameters())

        def clip(gradient):
            nn.utils.clip_grad_norm_(weights, 0.1)

        x.register_hook(clip)
        return Stack.run(self, x)

    return Case(net(run))


def hook_that_steps_through_data():
    def step(weight):
        weight.data.add_(weight.grad, alpha=-0.1)

    model = net()
    model.blocks[0].linear.weight.register_post_accumulate_grad_hook(step)
    return Case(model)


def hook_that_steps_an_optimizer():
    model = net()
    optimizer = torch.optim.SGD([model.blocks[0].linear.weight], lr=0.1)
    model.blocks[0].linear.weight.register_post_accumulate_grad_hook(lambda weight: optimizer.step())
    return Case(model)


def late_reset_of_statistics():
    def run(self, x):
        self.calls += 1
        if self.calls == 4:
            self.norm.reset_running_stats()
        return Stack.run(self, self.norm(x))

    return Case(net(run, norm=nn.BatchNorm1d(WIDTH), calls=0), lowerings=4)


def late_penalty_under_another_name():
    slope_of, case = torch.autograd.grad, late_gradient_penalty()

    def loss(output, microbatch):
        value = error(output[0], microbatch)
        if value.item() > 20:
            return value + slope_of(value, output[1], create_graph=True, materialize_grads=True)[0].norm()
        return value

    case.loss = loss
    return case


def late_gradient_penalty():
    def forward(self, x, y):
        hidden = self.embed(x)
        return self.head(self.run(hidden)), hidden

    def loss(output, microbatch):
        value = error(output[0], microbatch)
        if value.item() > 20:
            (slope,) = torch.autograd.grad(value, output[1], create_graph=True, materialize_grads=True)
            return value + slope.norm()
        return value

    return Case(net(forward=forward), loss, batch=with_a_spike, lowerings=4)


def with_a_skip(self, x):
    skipped = self.blocks[0](x)
    x = self.blocks[2](self.blocks[1](skipped))
    return self.blocks[3](x + self.tap(skipped))


def late_retained_gradient():
    return Case(net(with_a_skip, tap=Alarm(lambda x: x.retain_grad(), False)), batch=with_a_spike)


def late_attribute_of_a_result():
    def block(self, x, result):
        result = result * getattr(x, "gain", 1.0)
        if result.abs().max().item() > 8:
            result.gain = 0.5
        return result

    return Case(net(block=block), batch=with_a_spike)


def call_that_only_tests():
    def run(self, x):
        x = Stack.run(self, x)
        try:
            torch.linalg.cholesky(torch.eye(2) * (8 - x.detach().abs().max()))
        except RuntimeError:
            return x / 10
        return x

    return Case(net(run), batch=with_a_spike)


def variable_of_a_caller():
    def block(self, x, result):
        frame = sys._getframe()
        while frame and "gain_of_blocks" not in frame.f_locals:
            frame = frame.f_back
        return result * (frame.f_locals["gain_of_blocks"] if frame else 1.0)

    def run(self, x, gain_of_blocks=0.5):
        return Stack.run(self, x)

    return Case(net(run, block))


def weight_that_a_block_returns():
    def run(self, x):
        for each in self.blocks:
            x, weight = each(x)
            x = x / 2 if weight is each.norm.weight else x
        return x

    return Case(net(run, lambda self, x, result: (result, self.norm.weight)))


REFUSED_WHEN_CUT = [
    (weight_that_a_block_returns, f"a call returns blocks.0.norm.weight .*{HERE}"),
    (guessed_slope, f"sets negative_slope of last .*{HERE}"),
    (guessed_mode, f"sets training of last .*{HERE}"),
    (guessed_child, f"sets dropout of blocks.3 .*{HERE}"),
    (guessed_freezing, f"reads requires_grad, which a branch on values decides .*{HERE}"),
    (late_forward, f"another module's forward .*{HERE}"),
    (late_freezing, f"freezes blocks.3.* .*{HERE}"),
    (late_hook_on_a_weight, f"head.weight or sets a hook on it .*{HERE}"),
    (late_zero_grad, "begun to read a weight's gradient"),
    (late_write_to_a_weight, "The step changed head.bias"),
    (hook_that_clips_all, f"uses the gradient of .*{HERE}"),
    (hook_that_clips_its_closures_weights, f"uses the gradient of .*{HERE}"),
    (hook_that_steps_through_data, f"The step changed blocks.0.linear.weight .*{HERE}"),
    (hook_that_steps_an_optimizer, "written to in place before the backward pass"),
    (late_reset_of_statistics, "written to in place before the backward pass"),
    (late_gradient_penalty, "would end at a cut"),
    (late_penalty_under_another_name, "would end at a cut"),
    (late_retained_gradient, "retain the gradient of an argument"),
    (late_attribute_of_a_result, "has the attribute gain"),
    (call_that_only_tests, f"No `except` got this.*{HERE}"),
    (variable_of_a_caller, f"reads its callers' variables .*{HERE}"),
]


@pytest.mark.parametrize(("case", "message"), REFUSED_WHEN_CUT)
def test_right_on_one_stage_and_refused_on_two(case, message):
    matches(case, 1, steps=2)
    with pytest.raises(sc.StagecutError, match=message):
        matches(case, 2, steps=2)


def test_a_retained_gradient_has_the_parts_of_both_sides_of_a_cut():
    def case():
        kept = []

        def keep(module, arguments):
            arguments[0].retain_grad()
            kept.append(arguments[0])

        model = net(with_a_skip)
        model.tap = nn.Linear(WIDTH, WIDTH)
        model.tap.register_forward_pre_hook(keep)
        return Case(model, state=lambda: [each.grad for each in kept])

    matches(case, 2, steps=2)


def test_a_tensors_method_as_a_hook_is_audited():
    def case():
        model = net(lambda self, x: Stack.run(self, x * (1 + self.total)))
        model.register_buffer("total", torch.zeros(WIDTH))
        model.head.bias.register_hook(model.total.add_)
        return Case(model)

    with pytest.raises(sc.StagecutError, match="The step changed total"):
        matches(case, 1, steps=2)


def test_weights_that_are_converted_between_steps_are_refused():
    def case():
        model = net()
        return Case(model, edit=lambda step: step and model.double())

    with pytest.raises(sc.StagecutError, match=r"embed\.weight was converted to torch\.float64"):
        matches(case, 1, steps=2)


def feedback_alignment():
    def run(self, x):
        x.register_hook(lambda gradient: gradient @ self.head.weight)
        return Stack.run(self, x)

    return Case(net(run))


class Halved(torch.Tensor):
    pass


def results_of_a_subclass():
    def block(self, x, result):
        return (result / 2 if isinstance(x, Halved) else result).as_subclass(Halved)

    def forward(self, x, y):
        return F.mse_loss(self.head(self.run(self.embed(x)).as_subclass(torch.Tensor)), y)

    return Case(net(block=block, forward=forward))


@pytest.mark.parametrize(
    ("case", "message"),
    [(feedback_alignment, f"uses head.weight .*{HERE}"), (results_of_a_subclass, "is a Halved")],
)
def test_right_on_one_rank_and_refused_on_two(ranks, case, message):
    matches(case, 2, steps=2)
    with pytest.raises(sc.StagecutError, match=message):
        ranks.run(2, matches, case, 2, 2)
