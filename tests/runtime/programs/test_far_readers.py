"""What a leaf returns or leaves may be read beyond a container, in `loss=`, or after a cut."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stagecut as sc
from tests.runtime.programs.test_side_places import is_large, with_leaf
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, matches


def with_buffers(case, **buffers):
    for name, value in buffers.items():
        case.model.leaf.register_buffer(name, value)
    return case


def queue_that_is_read_after_the_cut():
    def forward(self, x):
        start = int(self.pointer)
        self.queue[start : start + 2] = x.detach()
        self.pointer[0] = (start + 2) % 6
        return self.queue

    def run(self, x):
        keys = self.leaf(x)
        return (x := Stack.run(self, x)) + (x @ keys.clone().t()).tanh().mean()

    pointer = torch.zeros(1, dtype=torch.long)
    return with_buffers(with_leaf(forward, run), queue=torch.zeros(6, WIDTH), pointer=pointer)


def buffer_that_a_late_branch_writes():
    def run(self, x):
        scale = self.leaf(x)
        return Stack.run(self, x) / scale

    case = with_leaf(lambda self, x: self.scale.mul_(2) if is_large(x) else self.scale, run)
    return with_buffers(case, scale=torch.ones(()))


def returned_buffer_that_the_glue_writes():
    def run(self, x):
        mean = self.leaf(x)
        x = x + mean
        mean.lerp_(x.detach().mean(0), 0.5)
        return Stack.run(self, x)

    case = with_leaf(lambda self, x: self.mean if x.sum().item() < 1e9 else 0 * self.mean, run)
    return with_buffers(case, mean=torch.ones(WIDTH))


def in_a_sequential(forward, loss):
    torch.manual_seed(0)
    head = type("Head", (nn.Module,), {"forward": forward, "calls": 0})()
    model = nn.Sequential(*(Block() for _ in range(4)), head)
    return Case(model, loss, batch=lambda step: rows(seed=step)[:1])


def warm_up_in_the_output():
    def forward(self, x):
        self.calls += 1
        return {"prediction": x, "factor": self.calls / 6}

    return in_a_sequential(
        forward, lambda out, batch: out["factor"] * F.mse_loss(out["prediction"], batch[0])
    )


def hook_on_an_argument_that_is_then_written():
    def forward(self, x):
        x.register_hook(lambda gradient: 0.6 * gradient)
        return x

    def run(self, x):
        for _ in range(2):
            x = self.leaf(x)
            x[:, ::2] *= 0.5
        return Stack.run(self, x)

    return with_leaf(forward, run)


def view_that_a_leaf_leaves():
    def forward(self, x):
        self.kept = x.tanh().flatten()
        return 2 * x if is_large(x) else x + 1

    return with_leaf(forward, lambda self, x: Stack.run(self, self.leaf(x)) + self.leaf.kept.mean())


def with_a_counter(forward, read):
    """`forward(self, x, is_late)` changes its ways in the second microbatch."""

    def counted(self, x):
        self.calls += 1
        return forward(self, x, self.calls > 1)

    case = with_leaf(counted, lambda self, x: Stack.run(self, self.leaf(x)) + read(self.leaf).square().mean())
    case.model.leaf.calls, case.model.leaf.child, case.lowerings = 0, nn.Tanh(), 4
    return case


def attribute_that_begins_as_a_childs_result():
    def forward(self, x, is_late):
        self.gate = 2 * self.child(x) if is_late else self.child(x)
        return x * self.gate

    return with_a_counter(forward, lambda leaf: leaf.gate)


def shared_place_that_begins_as_the_result():
    shared = types.SimpleNamespace(last=None)

    def forward(self, x, is_late):
        shared.last = result = self.child(x)
        return 0.5 * result if is_late else result

    return with_a_counter(forward, lambda leaf: shared.last)


def shared_place_that_is_left_alone():
    shared = types.SimpleNamespace(last=torch.zeros(2, WIDTH))

    def forward(self, x, is_late):
        result = self.child(x.detach())
        if not is_large(x):
            shared.last = result
        return 2 * x

    return with_a_counter(forward, lambda leaf: shared.last)


def hooks_dict_that_the_loop_replaces():
    case = with_leaf(
        lambda self, x: 2 * self.child(x) if is_large(x) else 3 * self.child(x),
        lambda self, x: Stack.run(self, self.leaf(x)) + self.features["child"],
    )
    model = case.model
    model.features, model.leaf.child = {}, nn.Tanh()
    model.leaf.child.register_forward_hook(lambda _, __, result: model.features.update(child=result))
    case.edit = lambda step: setattr(model, "features", {})
    return case


def attribute_that_is_one_of_two_buffers():
    def forward(self, x, is_late):
        self.prior = self.second if is_late else self.first
        return 2 * x

    case = with_a_counter(forward, lambda leaf: leaf.prior)
    return with_buffers(case, first=nn.Buffer(torch.ones(())), second=nn.Buffer(torch.zeros(())))


def output_in_another_order():
    def forward(self, x):
        items = [("prediction", x.sin()), ("other", x.cos())]
        return dict(items[::-1] if is_large(x) else items)

    return in_a_sequential(forward, lambda out, batch: F.mse_loss(out["prediction"], batch[0]))


def number_beside_a_tensor():
    def forward(self, x):
        self.aux = {"loss": (loss := x.square().mean()), "value": loss.item() + 1}
        return 2 * x

    def run(self, x):
        return Stack.run(self, self.leaf(x)) + self.leaf.aux["loss"] / self.leaf.aux["value"]

    return with_leaf(forward, run)


def entry_that_values_choose():
    def forward(self, x):
        self.means["high" if is_large(x) else "low"] = x.detach().mean()
        return 2 * x

    def run(self, x):
        return Stack.run(self, self.leaf(x)) + self.leaf.means["low"] - self.leaf.means["high"]

    case = with_leaf(forward, run)
    case.model.leaf.means = {"low": torch.zeros(()), "high": torch.zeros(())}
    return case


def loop_over_selected_values():
    def forward(self, x):
        self.kept = x.flatten()[: 1 + is_large(x)].sin()
        return 2 * x

    return with_leaf(forward, lambda self, x: Stack.run(self, self.leaf(x)) + sum(self.leaf.kept))


def dtype_that_is_asked_beyond_a_container():
    def run(self, x):
        gate = self.leaf(x)
        return Stack.run(self, x) + gate * (1 if gate.dtype == torch.float32 else 3)

    case = with_leaf(lambda self, x: x.tanh().half() if is_large(x) else x.tanh(), run)
    case.model.leaf = nn.Sequential(case.model.leaf)
    return case


CASES = [
    queue_that_is_read_after_the_cut,
    buffer_that_a_late_branch_writes,
    returned_buffer_that_the_glue_writes,
    warm_up_in_the_output,
    hooks_dict_that_the_loop_replaces,
    attribute_that_begins_as_a_childs_result,
    view_that_a_leaf_leaves,
    hook_on_an_argument_that_is_then_written,
]


@pytest.mark.parametrize("case", CASES)
def test_right_in_one_process(case):
    matches(case, 2, steps=2)


@pytest.mark.parametrize("case", CASES)
def test_right_on_ranks(case, ranks):
    ranks.run(2, matches, case, 2, 2)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (output_in_another_order, "returned other Python values"),
        (shared_place_that_begins_as_the_result, "left another tensor in"),
        (attribute_that_is_one_of_two_buffers, "left other tensors"),
        (shared_place_that_is_left_alone, "left another tensor in"),
        (number_beside_a_tensor, "keys or Python values"),
        (entry_that_values_choose, "left other tensors|took a branch"),
        (loop_over_selected_values, "left tensors of shapes"),
        (dtype_that_is_asked_beyond_a_container, "returned another dtype"),
    ],
)
def test_refused(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        matches(case, 2, steps=1)
