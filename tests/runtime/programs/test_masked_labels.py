"""However `forward` masks its labels, a step has the loss and the gradients of the whole batch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import stagecut as sc
from tests.support.oracle import assert_same, gradients
from tests.support.plain import WIDTH, rows
from tests.support.research import Case, compiled, net

LENGTH = 6


def is_the_whole_batch(mask, steps=2):
    def in_halves(labels, lengths):
        return torch.cat([mask(*each) for each in zip(labels.chunk(2), lengths.chunk(2), strict=True)])

    def forward(self, x, labels, lengths):
        logits = self.head(self.run(self.embed(x)))[:, None] * torch.arange(1, LENGTH + 1)[:, None]
        return F.cross_entropy(logits.flatten(0, 1), self.mask(labels.clone(), lengths).flatten())

    def batch(step):
        labels = (torch.arange(4 * LENGTH).view(4, LENGTH) * 3 + step) % WIDTH
        return rows(seed=step)[0], labels, torch.tensor([0, 1, 4, 3]).roll(2 * step)

    # A mask may treat a microbatch's first row otherwise than its last.
    ours, plain = (net(forward=forward, mask=each) for each in (mask, in_halves))
    pipe = sc.Pipeline(compiled(Case(ours, batch=batch), 2), microbatches=2)
    for step in range(steps):
        (expected := plain(*batch(step))).backward()
        torch.testing.assert_close(pipe.train_step(batch(step)), expected)
        assert_same(pipe.full_gradients(), gradients(plain))


def slices(labels, lengths):
    for row, length in enumerate(lengths):
        labels[row, :length] = -100
    return labels


def views_of_any_length(labels, lengths):
    for row, length in enumerate(lengths):
        labels[row, :length].fill_(-100)
    return labels


def items_at_any_place(labels, lengths):
    for row, length in enumerate(lengths):
        labels[row][length].fill_(-100)
        labels[row, 1].fill_(-100)
    return labels


def rows_of_a_loop(labels, lengths):
    for row, length in zip(labels, lengths, strict=True):
        row[:length] = -100
    return labels


def view_from_before(labels, lengths):
    flat = labels.view(-1)
    labels[torch.arange(LENGTH) < lengths[:, None]] = -100
    return flat


def rows_of_a_mask(labels, lengths):
    mask = torch.zeros(labels.shape, dtype=torch.bool)
    for row, length in enumerate(lengths.tolist()):
        mask[row].to(torch.bool)[:length] = True
    return labels.masked_fill(mask, -100)


def python_lists(labels, lengths):
    pairs = zip(labels.tolist(), lengths.tolist(), strict=True)
    return torch.tensor([[-100] * length + row[length:] for row, length in pairs])


def numpy_copy(labels, lengths):
    array = labels.numpy().copy()
    for row, length in enumerate(lengths.tolist()):
        array[row, :length] = -100
    return torch.from_numpy(array)


@pytest.mark.parametrize(
    "mask",
    [
        slices,
        views_of_any_length,
        items_at_any_place,
        rows_of_a_loop,
        view_from_before,
        rows_of_a_mask,
        python_lists,
        numpy_copy,
    ],
)
def test_targets_are_counted_after_the_mask(mask):
    is_the_whole_batch(mask)


VIEWS = [
    lambda x: x.t(),
    lambda x: x.flip(0),
    lambda x: x.detach(),
    lambda x: x.long(),
    lambda x: x.contiguous(),
    lambda x: x.reshape(1, -1),
    lambda x: x[:, ::2],
    lambda x: x[-1:],
    lambda x: x.chunk(2, 1)[-1],
    lambda x: x.view_as(x).t_(),
    lambda x: x.view_as(x).unsqueeze_(0).squeeze_(0),
]
WRITES = [
    lambda x: x.masked_fill_(x == 3, -100),
    lambda x: x.masked_fill_(x == 4, -100),
    lambda x: x[:1, :1].fill_(-100),
    lambda x: x.copy_(torch.where(x == 0, -100, x)),
    lambda x: x[-1:, -1:].clamp_(min=1),
]


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(VIEWS + WRITES)), min_size=3, max_size=8))
def test_any_order_of_views_and_writes(calls):
    def mask(labels, lengths):
        tensors = [labels]
        for place, call in calls:
            tensors.append(call(tensors[-1 - place % len(tensors)]))
        return labels

    is_the_whole_batch(mask, steps=1)
