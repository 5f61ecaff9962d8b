"""What has no place in the loss still happens for each microbatch, and no two share a tensor."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import stagecut as sc
from stagecut.passes import BlockGrouping, LeafFusion, StageAssignment
from tests.support.plain import WIDTH, Stack, rows
from tests.support.research import Case, compiled, matches, net


def small(forward, **attributes):
    return type("Small", (nn.Module,), {"forward": forward, **attributes})()


def scratch_that_a_leaf_begins_to_fill():
    def forward(self, x, total):
        if x.abs().sum().item() > 1:
            total += x.detach().mean(0)
        return x + total

    return Case(net(lambda self, x: self.leaf(Stack.run(self, x), torch.zeros(WIDTH)), leaf=small(forward)))


def function_without_a_result():
    class Tap(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(float(x.sum()))

    def run(self, x):
        Tap.apply(x := Stack.run(self, x))
        return x

    seen = []
    return Case(net(run), state=lambda: seen)


def table_that_prints():
    def forward(self, size):
        print("table", file=text)
        return torch.arange(size) / size

    text = io.StringIO()
    model = net(lambda self, x: Stack.run(self, x) + self.table(WIDTH), table=small(forward))
    return Case(model, state=lambda: text.getvalue().count("table"))


def with_buffers(run, edit):
    model = net(run)
    model.register_buffer("first", torch.ones(WIDTH))
    model.register_buffer("second", torch.ones(WIDTH))
    return Case(model, edit=lambda step: step == 1 and edit(model), lowerings=3)


def buffers_that_become_one():
    def run(self, x):
        x = Stack.run(self, x)
        self.first.add_(0.1)
        return x * (self.second * 1)

    return with_buffers(run, lambda model: setattr(model, "second", model.first))


def buffer_that_begins_to_train():
    case = with_buffers(
        lambda self, x: Stack.run(self, x) * self.first.exp(), lambda it: it.first.requires_grad_()
    )
    case.state = lambda: case.model.first.grad
    return case


def autocast_without_its_cache():
    def run(self, x):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            return Stack.run(self, x).float()

    return Case(net(run, lambda self, x, result: result + self.linear(result) + self.linear(result * 0.3)))


def tag_on_one_weight():
    def run(self, x):
        for block in self.blocks:
            result = block(x)
            x = x + result / (10 if result.requires_grad else 20)
        return x

    model = net(
        run, lambda self, x, result: result.detach() if hasattr(self.norm.bias, "_is_off") else result
    )
    model.blocks[2].norm.bias._is_off = True
    return Case(model)


@pytest.mark.parametrize(
    "case",
    [
        scratch_that_a_leaf_begins_to_fill,
        function_without_a_result,
        table_that_prints,
        buffers_that_become_one,
        buffer_that_begins_to_train,
        autocast_without_its_cache,
        tag_on_one_weight,
    ],
)
def test_right(case):
    matches(case, 2, steps=2)


def table_that_prints_on_one_rank():
    def forward(self, size):
        if torch.distributed.get_rank() == 0:
            print("table")
        return torch.arange(size) / size

    def run(self, x):
        table = self.table(WIDTH)
        return Stack.run(self, x + table) + table

    matches(lambda: Case(net(run, table=small(forward))), 2, steps=1)


def test_ranks_cut_alike_though_only_one_prints(ranks):
    ranks.run(2, table_that_prints_on_one_rank)


def test_a_deep_copy_passes_no_gradient_back():
    def build():
        model = net(lambda self, x: Stack.run(self, x * copy.deepcopy(self.gain)))
        model.gain = torch.ones(WIDTH, requires_grad=True)
        return Case(model, state=lambda: model.gain.grad is None)

    matches(build, 1, steps=1)


def test_a_draw_that_goes_unused_moves_the_generator_on():
    def run(self, x):
        F.dropout(x, 0.5)
        return F.dropout(Stack.run(self, x), 0.3)

    matches(lambda: Case(net(run)), 1, steps=1)


def rank_from_values():
    return Case(net(lambda self, x: Stack.run(self, x) / x[x[:, 0] > 0].squeeze(0).dim()))


def error_from_a_size():
    def run(self, x):
        try:
            x = x + x[x > 0].reshape(-1, 3).prod(1).mean()
        except RuntimeError:
            x = x / 2
        return Stack.run(self, x)

    return Case(net(run))


def flop_counter():
    def run(self, x):
        with FlopCounterMode(display=False) as counter:
            x = Stack.run(self, x)
        self.flops = counter.get_total_flops()
        return x

    model = net(run)
    return Case(model, state=lambda: model.flops)


@pytest.mark.parametrize(
    ("case", "message"),
    [(rank_from_values, "reads a size"), (error_from_a_size, "fails on a size"), (flop_counter, "FLOPs")],
)
def test_what_cannot_be_cut_is_right_on_one_stage(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        compiled(case(), 2)
    matches(case, 1, steps=2)


def test_a_late_write_through_a_view_of_the_targets_is_refused():
    def clamp(self, x, targets):
        if x.abs().sum().item() > 1:
            targets.clamp_(-0.5, 0.5)
        return x * 1

    model = net(
        forward=lambda self, x, y: Stack.forward(self, self.leaf(self.embed(x), y[:, :4]), y),
        leaf=small(clamp),
    )
    with pytest.raises(sc.StagecutError, match="changed one of its arguments"):
        sc.Pipeline(compiled(Case(model), 2), microbatches=2).train_step(rows())


def test_a_batch_that_is_a_written_buffer_is_refused():
    model = net(lambda self, x: Stack.run(self, x) + self.bank.mul_(0.9).mean())
    model.register_buffer("bank", torch.ones(4, WIDTH))
    with pytest.raises(sc.StagecutError, match="shares its memory with bank"):
        sc.Pipeline(compiled(Case(model), 2), microbatches=2).train_step((rows()[0], model.bank))


def doubling_its_input(columns):
    def batch(step):
        table = torch.cat(rows(seed=step), 1)
        return table[:, :WIDTH], table[:, columns : columns + WIDTH]

    return Case(net(forward=lambda self, x, y: Stack.forward(self, x.mul_(2), y)), batch=batch)


@pytest.mark.parametrize("shift", [0, 1, WIDTH - 1])
def test_a_write_to_an_input_that_overlaps_another_is_refused(shift):
    with pytest.raises(sc.StagecutError, match="shares its memory with another tensor of the batch"):
        matches(lambda: doubling_its_input(shift), 2, steps=1)


def test_a_write_to_other_columns_of_one_table_is_right():
    matches(lambda: doubling_its_input(WIDTH), 2, steps=1)


def test_backward_passes_that_leave_a_shared_list_as_they_found_it_are_refused():
    class Feedback(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_top):
            ctx.is_top = is_top
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if ctx.is_top:
                box.append(gradient)
                return gradient, None
            return gradient + box.pop(), None

    box, model = [], net(lambda self, x: Feedback.apply(Stack.run(self, Feedback.apply(x, False)), True))
    passes = [LeafFusion(), BlockGrouping(), StageAssignment(2, chunks=2)]
    program = sc.compile(model, passes, example=rows(2), target=sc.Target(schedule="zbv"))
    with pytest.raises(sc.StagecutError, match="changed box"):
        sc.Pipeline(program, microbatches=2).train_step(rows())


def scaled_by(factor, edit=lambda step: None, **attributes):
    return Case(
        net(lambda self, x: Stack.run(self, x) * factor(self, x), **attributes), edit=edit, lowerings=4
    )


def refilled_scalar_array():
    progress = np.array(0.0)
    return scaled_by(lambda self, x: 0.5 if torch.tensor(progress).item() else 1.0, progress.fill)


def resized_array():
    gains = np.ones(1, "f")
    return scaled_by(
        lambda self, x: 1 / torch.tensor(gains).numel(), lambda step: gains.resize(step + 1, refcheck=False)
    )


def frozen_parameter_made_in_forward():
    return scaled_by(lambda self, x: torch.nn.Parameter(torch.arange(8.0) / 8, requires_grad=False))


def deep_copy_of_two_tensors():
    return scaled_by(lambda self, x: sum(copy.deepcopy([x.detach() + 1, x.detach().tanh()])))


def sections_of_selected_rows():
    return scaled_by(lambda self, x: x[x[:, 0] >= x[:, 0].mean()].tensor_split(2, dim=1)[1].mean())


def settings_that_lead_back_to_their_parent():
    settings = {"model": {"gain": 0.5}}
    settings["model"]["parent"] = settings
    model = net(block=lambda self, x, result: result * self.settings["gain"])
    for block in model.blocks:
        block.settings = settings["model"]
    return Case(model)


@pytest.mark.parametrize(
    "case",
    [
        refilled_scalar_array,
        resized_array,
        frozen_parameter_made_in_forward,
        deep_copy_of_two_tensors,
        sections_of_selected_rows,
        settings_that_lead_back_to_their_parent,
    ],
)
def test_right_when_cut(case):
    matches(case, 2, steps=2)


def test_a_weight_that_is_resized_between_steps_is_refused():
    def build():
        case = scaled_by(lambda self, x: self.gains.mean(0), gains=torch.nn.Parameter(torch.ones(2, 8)))
        case.edit = lambda step: setattr(case.model.gains, "data", case.model.gains.data[: 2 - step])
        return case

    with pytest.raises(sc.StagecutError, match="gains was resized"):
        matches(build, 2, steps=2)


def test_a_read_through_a_format_string_is_seen():
    def block(self, x, result):
        if not result.abs().max() < 1e3:
            self.gain = 2.0
        return result

    def run(self, x):
        return Stack.run(self, x) * float("{first.gain}".format_map({"first": self.blocks[0]}))

    model = net(run, block)
    for each in model.blocks:
        each.gain = 1.0
    pipe = sc.Pipeline(compiled(Case(model), 2), microbatches=2)
    with pytest.raises(sc.StagecutError, match="changed gain during the step"):
        pipe.train_step(tuple(each * 1e4 for each in rows()))


def test_a_dict_with_weights_for_keys_is_refused_by_name():
    case = scaled_by(lambda self, x: importance[self.head.bias])
    importance = {case.model.head.bias: 0.5}
    with pytest.raises(sc.StagecutError, match=r"looks head\.bias up in a dict"):
        compiled(case, 1)
