"""A plain model with a cross-entropy over rows of unequal length, and its batches."""

import copy

import torch
import torch.nn.functional as F

import stagecut as sc
from tests.support.layouts import passes_for
from tests.support.oracle import split
from tests.support.plain import WIDTH, Stack


class Tagger(Stack):
    def __init__(self, returns=None):
        super().__init__(2)
        self.returns = returns

    def forward(self, x, y=None, num_items_in_batch=None):
        logits = self.head(self.run(self.embed(x)))
        if y is None:
            return logits, None
        if num_items_in_batch is not None:
            total = F.cross_entropy(logits.transpose(1, 2), y, ignore_index=-1, reduction="sum")
            return logits, total / int(num_items_in_batch * 1e6) * 1e6
        loss = F.cross_entropy(logits.transpose(1, 2), y, ignore_index=-1)
        return (logits, loss) if self.returns is None else self.returns(logits, loss)


def tagged(lengths=(0, 0, 3, 1, 5, 5, 2, 0)):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(len(lengths), 5, WIDTH, generator=generator)
    y = torch.randint(WIDTH, (len(lengths), 5), generator=generator)
    return {"x": x, "y": y.masked_fill(torch.arange(5) >= torch.tensor(lengths)[:, None], -1)}


def start(model, batch, stages, extra=(), **options):
    reference = copy.deepcopy(model)
    program = sc.compile(model, passes_for(stages, extra=extra), example=batch, **options)
    return sc.Pipeline(program, microbatches=4), reference


def own_rows(pipe, batch):
    return split(batch, pipe.data_size)[pipe.data_rank]


def with_count(batch, count):
    return batch | {"num_items_in_batch": count}
