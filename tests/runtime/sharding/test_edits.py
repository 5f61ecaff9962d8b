"""The training loop edits a sharded weight as it would the plain one."""

import copy

import torch
from torch import nn
from torch.distributed.tensor.debug import CommDebugMode

import stagecut as sc
from tests.support.oracle import assert_same
from tests.support.plain import WIDTH
from tests.support.research import Case, compiled, matches, net

MASK = torch.arange(WIDTH * WIDTH).view(WIDTH, WIDTH) % 3 > 0


def two_rows_taken_before_either_is_written(weight):
    first, last = weight[0], weight.data[-1]
    first.add_(1)
    last.mul_(3)
    first.mul_(2)


def row_that_is_scaled(weight):
    weight.data[1] *= 2


def each_row(weight):
    for place, row in enumerate(weight):
        row.add_(place)


EDITS = [
    lambda weight: weight[1].zero_(),
    lambda weight: weight.chunk(2)[1].mul_(2),
    lambda weight: torch.chunk(weight.data, 4)[1].neg_(),
    lambda weight: weight.data.view(2, 4, WIDTH)[1].add_(1),
    lambda weight: weight.detach()[0].detach().fill_(0.5),
    lambda weight: weight.T[:, 5].mul_(3),
    lambda weight: torch.mul(weight.data[:2], 3, out=weight.data[:2]),
    lambda weight: weight.data.__setitem__(slice(2), weight[3:5]),
    lambda weight: weight.__setitem__((slice(None), 0), 1),
    lambda weight: weight.__setitem__([1, 6], 0.25),
    lambda weight: weight.__setitem__(weight.abs() < 0.1, 0),
    lambda weight: weight.data.mul_(MASK),
    lambda weight: weight.masked_fill_(~MASK, 0.1),
    lambda weight: setattr(weight, "data", weight.data * MASK[0]),
    lambda weight: setattr(weight, "data", MASK / 8),
    lambda weight: weight.fill_diagonal_(1).tril_(),
    lambda weight: torch.clamp_(weight.data[2:5], max=0.1),
    nn.init.normal_,
    lambda weight: nn.init.uniform_(weight.data[3:]),
    two_rows_taken_before_either_is_written,
    row_that_is_scaled,
    each_row,
]


def every_edit_matches():
    model, reference = net(), net()
    pipe = sc.Pipeline(compiled(Case(model), 1), zero=3)
    for edit in EDITS:
        for each in (model, reference):
            torch.manual_seed(0)
            with torch.no_grad():
                edit(each.head.weight)
        assert_same(pipe.full_state_dict(), reference.state_dict())


def test_every_edit(ranks):
    ranks.run(3, every_edit_matches)


def model_that_is_pruned_and_rewound():
    model = net()
    start = copy.deepcopy(model.state_dict())

    def edit(step):
        if step == 2:
            model.load_state_dict(start)
        model.head.weight.data.mul_(MASK)

    return Case(model, edit=edit)


def steps_see_the_edits():
    for zero in (1, 3):
        matches(model_that_is_pruned_and_rewound, 1, replicas=2, zero=zero)


def test_steps_see_the_edits(ranks):
    ranks.run(2, steps_see_the_edits)


def optimizers_gather_nothing():
    case = Case(net())
    pipe = sc.Pipeline(compiled(case, 1), zero=3)
    pipe.train_step(case.batch(0))
    for kind in (torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.RAdam):
        with CommDebugMode() as communication:
            kind(pipe.parameters(), weight_decay=0.1, foreach=False).step()
            case.model.head.weight.data.lerp_(case.model.embed.weight.data, 0.1).clamp_(-1, 1)
        assert communication.get_total_counts() == 0


def test_elementwise_edits_gather_nothing(ranks):
    ranks.run(2, optimizers_gather_nothing)
