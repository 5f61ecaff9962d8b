"""Lasting tensors that come to be one memory, though they were two when the model was lowered."""

import numpy as np
import pytest
import torch
from torch import nn

import stagecut as sc
from tests.support.plain import WIDTH, Stack
from tests.support.research import Case, matches, net


def with_tasks(run, **attributes):
    """Only the third task is the first of the list."""
    model = net(run, task=1, **attributes)
    return Case(model, edit=lambda step: setattr(model, "task", (step + 1) % 3), lowerings=5)


def centres():
    return [torch.zeros(WIDTH) for _ in range(3)]


def centre_of_the_task_and_of_the_first():
    def run(self, x):
        self.centres[self.task].lerp_(x.detach().mean(0), 0.5)
        return Stack.run(self, x - 0.5 * self.centres[0])

    return with_tasks(run, centres=centres())


def the_same_read_as_numbers():
    def run(self, x):
        self.centres[self.task].add_(1)
        return Stack.run(self, x) / (1 + self.centres[0].tolist()[0])

    return with_tasks(run, centres=centres())


def snapshot_of_statistics_without_a_clone():
    def run(self, x):
        return Stack.run(self, self.norm(x) + 2 * self.snapshot)

    def edit(step):
        if step:
            model.snapshot = model.norm.state_dict()["running_mean"]

    model = net(run, norm=nn.BatchNorm1d(WIDTH, eps=0.1), snapshot=torch.zeros(WIDTH))
    return Case(model, edit=edit)


def view_of_a_frozen_weight():
    def run(self, x):
        with torch.no_grad():
            self.table.weight.lerp_(x.mean(0), 0.5)
        return Stack.run(self, x + 2 * self.row)

    table = nn.Embedding.from_pretrained(torch.ones(2, WIDTH))
    return Case(net(run, table=table, row=table.weight[0]))


def penalty_from_the_first_calls_weights():
    def forward(self, x, y):
        if self.start is None:
            self.start = self.head.weight.detach().clone()
        return Stack.forward(self, x, y) + (self.head.weight - self.start).square().sum()

    return Case(net(forward=forward, start=None), lowerings=4)


@pytest.mark.parametrize(
    "case",
    [
        centre_of_the_task_and_of_the_first,
        snapshot_of_statistics_without_a_clone,
        penalty_from_the_first_calls_weights,
    ],
)
def test_right_on_ranks(case, ranks):
    ranks.run(2, matches, case, 2)


def test_a_view_of_a_written_weight_is_right_in_one_process_and_refused_on_ranks(ranks):
    matches(view_of_a_frozen_weight, 2)
    with pytest.raises(sc.StagecutError, match=r"writes to table\.weight .*Take the view in `forward`"):
        ranks.run(2, matches, view_of_a_frozen_weight, 2)


def attributes_that_are_swapped():
    def run(self, x):
        x = Stack.run(self, x + self.current)
        self.next.copy_(x.detach().mean(0))
        self.current, self.next = self.next, self.current
        return x

    return Case(net(run, current=torch.zeros(WIDTH), next=torch.zeros(WIDTH)), lowerings=4)


def generator_of_the_task_and_of_the_first():
    def run(self, x):
        x = Stack.run(self, x + torch.rand(WIDTH, generator=self.generators[self.task]))
        return x + torch.rand(WIDTH, generator=self.generators[0])

    return with_tasks(run, generators=[torch.Generator().manual_seed(seed) for seed in range(3)])


def attribute_on_an_array_that_is_written_to():
    def run(self, x):
        self.array *= 0.9
        return Stack.run(self, x * self.tensor)

    array = np.ones(WIDTH, np.float32)
    return Case(net(run, array=array, tensor=torch.from_numpy(array)))


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (attributes_that_are_swapped, "current on different sides of a cut"),
        (generator_of_the_task_and_of_the_first, "one generator on different sides of a cut"),
        (attribute_on_an_array_that_is_written_to, "writes to tensor through an array"),
        (the_same_read_as_numbers, "reads a tensor's value"),
    ],
)
def test_right_on_one_stage_and_refused_on_two(case, cause):
    matches(case, 1)
    with pytest.raises(sc.StagecutError, match=rf"{cause} \(.*test_aliases\.py:\d+"):
        matches(case, 2)
