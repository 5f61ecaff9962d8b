"""A tensor that the glue keeps in one forward call has the plain model's value in a later one."""

from collections import defaultdict, deque

import pytest
import torch

import stagecut as sc
from tests.support.plain import WIDTH, Block, Stack, rows
from tests.support.research import Case, compiled, error, matches, net, prediction


def running_sum():
    def run(self, x):
        x = Stack.run(self, x)
        self.total += x.detach().mean()
        return x * self.total

    def edit(step):
        if step == 2:
            model.total = 0.0

    model = net(run, total=0.0)
    return Case(model, edit=edit, state=lambda: model.total, lowerings=4)


def average(first):
    def run(self, x):
        mean = x.detach().mean(0)
        self.average = mean if self.average is None else 0.9 * self.average + 0.1 * mean
        return Stack.run(self, x) - self.average

    return Case(net(run, average=first), lowerings=5)


def average_from_none():
    return average(None)


def average_from_zeros():
    return average(torch.zeros(WIDTH))


def queue_of_outputs():
    def run(self, x):
        x = Stack.run(self, x)
        negatives = torch.cat(list(self.queue)).mean(0) if self.queue else 0
        self.queue.append(x.detach())
        return x - negatives

    model = net(run, queue=deque(maxlen=2))
    return Case(model, state=lambda: list(model.queue), lowerings=6)


def memory_of_each_layer():
    class Remembering(Block):
        def forward(self, x, memory):
            return super().forward(x if memory is None else x + 0.5 * memory)

    class Net(Stack):
        memories = (None,) * 4

        def run(self, x):
            inputs = []
            for block, memory in zip(self.blocks, self.memories, strict=True):
                inputs.append(x.detach())
                x = block(x, memory)
            self.memories = inputs
            return x

    return Case(Net(block=Remembering), lowerings=4)


def sums_on_both_stages():
    def run(self, x):
        for index, block in enumerate(self.blocks):
            x = block(x)
            self.norms[index] += x.detach().norm()
        return x

    model = net(run, norms=defaultdict(float))
    return Case(model, state=lambda: model.norms[3], lowerings=4)


def previous_batch():
    def forward(self, x, y):
        mixed, self.previous = x if self.previous is None else 0.7 * x + 0.3 * self.previous, x
        return Stack.forward(self, mixed, y)

    return Case(net(forward=forward, previous=None), lowerings=3)


def previous_value_of_a_buffer():
    def run(self, x):
        x, previous = Stack.run(self, x), self.mean
        self.mean = x.detach().mean(0)
        return x - previous

    model = net(run)
    model.register_buffer("mean", torch.zeros(WIDTH))
    return Case(model)


def buffer_that_a_leaf_replaces():
    class Tracker(torch.nn.Module):
        def forward(self, x):
            self.mean = x.detach().mean(0) * x.max().item()
            return x * 1

    def run(self, x):
        previous = self.tracker.mean
        return self.tracker(Stack.run(self, x)) - previous

    model = net(run, tracker=Tracker())
    model.tracker.register_buffer("mean", torch.zeros(WIDTH))
    return Case(model)


RIGHT = [
    running_sum,
    average_from_none,
    average_from_zeros,
    queue_of_outputs,
    memory_of_each_layer,
    sums_on_both_stages,
    previous_batch,
    previous_value_of_a_buffer,
    buffer_that_a_leaf_replaces,
]


@pytest.mark.parametrize("case", RIGHT)
def test_on_one_process(case):
    matches(case, 2)


def all_match():
    for case in RIGHT:
        matches(case, 2, steps=3)


def test_on_two_ranks(ranks):
    ranks.run(2, all_match)


def recurrence():
    def run(self, x):
        x = Stack.run(self, x if self.last is None else x + self.last)
        self.last = x.detach()
        return x

    return Case(net(run, last=None))


def view_of_a_weight():
    def run(self, x):
        if self.view is None:
            self.view = self.head.weight.detach()
        return Stack.run(self, x) + self.view.sum()

    return Case(net(run, view=None))


def batch_written_through_a_view():
    def forward(self, x, y):
        self.seen = y
        y[:, 0].zero_()
        return Stack.forward(self, x, y)

    return Case(net(forward=forward))


def reading(keep, read=lambda kept: kept.mean()):
    def run(self, x):
        x = Stack.run(self, x)
        result = x if self.kept is None else x + read(self.kept)
        self.kept = keep(x)
        return result

    return Case(net(run, kept=None))


def selected_rows():
    return reading(lambda x: x.detach()[x > 0], lambda kept: kept.sum() / kept.numel())


def written_slice():
    return reading(
        lambda x: (x.detach() * 2)[:, :4], lambda kept: kept.contiguous().mul_(2).sum() - kept.sum()
    )


def new_shape_in_place():
    return reading(lambda x: x.detach().mean(0), lambda kept: kept.unsqueeze_(0) / kept.ndim)


def filled_by_a_hook():
    def keep(x):
        def hook(gradient):
            score.add_(gradient.abs().mean())

        score = x.detach().mean()
        x.register_hook(hook)
        return score

    return reading(keep)


def written_by_the_loss():
    def forward(self, x, y):
        output = prediction(self, x, y) + (0 if self.kept is None else self.kept)
        self.kept = output.detach()
        return output

    return Case(net(forward=forward, kept=None), loss=lambda output, batch: error(output.div_(2), batch))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (selected_rows, "whose shape changes"),
        (written_slice, "which is a slice"),
        (new_shape_in_place, "changes its shape in place"),
        (filled_by_a_hook, "its backward pass writes"),
        (written_by_the_loss, "which loss= writes to"),
        (recurrence, "kept on the other side of a cut"),
        (view_of_a_weight, "an earlier forward call kept"),
        (batch_written_through_a_view, "keeps a tensor of the batch"),
    ],
)
def test_what_cannot_be_cut_is_right_on_one_stage(case, message):
    with pytest.raises(sc.StagecutError, match=message):
        sc.Pipeline(compiled(case(), 2), microbatches=2).train_step(rows())
    matches(case, 1, steps=2)


def test_a_value_that_a_failed_step_did_not_compute_is_not_read():
    def run(self, x):
        if not x.isfinite().all():
            raise FloatingPointError
        x = Stack.run(self, x)
        self.total = self.total + x.detach().mean()
        return x

    model = net(run, total=0.0)
    pipe = sc.Pipeline(compiled(Case(model), 2), microbatches=2)
    with pytest.raises(sc.StagecutError, match="own check"):
        pipe.train_step([each / 0 for each in rows()])
    with pytest.raises(sc.StagecutError, match="Give it its first value again"):
        pipe.train_step(rows())
